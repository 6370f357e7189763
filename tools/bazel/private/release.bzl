"""`release_bundle`."""

load(":action.bzl", "ACTION_ATTRS", "ModelkilnInfo", "chunk_flags", "flags", "place_of", "run_modelkiln")
load(":toolchain.bzl", "TOOLCHAINS")
load(":values.bzl", "each_item", "spelled", "text")

def _top_of_a_lone_model(ctx):
    """The root for a Triton model at the workspace's top. The default, its parent, would be the action's temporary folder."""
    return "." if "./config.pbtxt" in [place_of(file) for file in ctx.files.files] else ""

def _release_bundle_impl(ctx):
    stem = ctx.label.name.removesuffix(".tar")
    bundle = ctx.actions.declare_file(ctx.attr.out or stem + ".tar")
    hub_folder = ctx.actions.declare_directory(ctx.attr.hub_folder) if ctx.attr.hub_folder else None
    infos = [artifact[ModelkilnInfo] for artifact in ctx.attr.artifacts]
    paths = [place_of(info.artifact) if info.artifact else place_of(info.folder).removesuffix(".files") for info in infos]
    receipts = [place_of(file) for info in infos for file in info.files.to_list() if file.path.endswith(".receipt.json")]
    paths = {path: None for path in paths + [path.removesuffix(".receipt.json") for path in receipts]}.keys()

    # Bazel has just brought the artifacts up to date, and their sources are not here.
    words = ["release", "build", place_of(bundle)] + paths + ["--assume-fresh"] + chunk_flags(ctx)
    words += flags(file = ctx.files.files, hub_folder = hub_folder, sign = ctx.file.signing_key, target = list(ctx.attr.targets))
    words += flags(require_file = list(ctx.attr.require_files), require_files_from = ctx.files.require_files_from)
    words += flags(gpu = list(ctx.attr.gpus), name = ctx.attr.release_name, version = ctx.attr.version)
    words += flags(root = "./" + ctx.attr.root if ctx.attr.root else _top_of_a_lone_model(ctx))
    words += ["--share-samples"] if ctx.attr.share_samples else []
    plugins = [artifact[OutputGroupInfo].plugins for artifact in ctx.attr.artifacts if OutputGroupInfo in artifact and "plugins" in artifact[OutputGroupInfo]]
    outputs = [file for file in [bundle, hub_folder] if file]
    run_modelkiln(
        ctx,
        "ReleaseBundle",
        words,
        place_of(bundle),
        inputs = depset(transitive = [info.files for info in infos] + plugins).to_list() + [ctx.file.signing_key] + ctx.files.files + ctx.files.require_files_from,
        outputs = outputs,
        requirements = {"no-remote": "1"} if ctx.file.signing_key else {},  # the key stays on this machine
    )
    return [DefaultInfo(files = depset(outputs), runfiles = ctx.runfiles(outputs))]

_release_bundle = rule(
    implementation = _release_bundle_impl,
    fragments = ["platform"],
    toolchains = TOOLCHAINS,
    attrs = ACTION_ATTRS | {
        "artifacts": attr.label_list(doc = "What it holds.", providers = [ModelkilnInfo], mandatory = True, allow_empty = False),
        "files": attr.label_list(doc = "Other files to hold.", allow_files = True),
        "gpus": attr.string_list(doc = "Compute capabilities. If any, artifacts for other NVIDIA GPUs are refused."),
        "hub_folder": attr.string(doc = "The name of a directory to write as well, ready for the Hub."),
        "release_name": attr.string(doc = "Its name in a catalog. The default is the file's."),
        "require_files": attr.string_list(doc = "Names that the bundle must hold."),
        "require_files_from": attr.label_list(doc = "Files that list more of them, one a line.", allow_files = True),
        "root": attr.string(doc = "The folder at which names start, from the workspace's top."),
        "share_samples": attr.bool(doc = "Also ship stored calls that hold your samples."),
        "signing_key": attr.label(doc = "A private key. The action then never runs remotely.", allow_single_file = True),
        "targets": attr.string_list(doc = "If any, artifacts for other devices are refused."),
        "version": attr.string(doc = "The release's version."),
    },
)

def release_bundle(name, **attributes):
    """Bundles artifacts, their receipts and a manifest in a reproducible tar file."""
    _release_bundle(name = name, **spelled(attributes, {"chunks": text, "gpus": each_item(str), "targets": each_item(str)}))
