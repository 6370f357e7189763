"""`modelkiln_test`, and the command for `bazel run`."""

load(":action.bzl", "ACTION_ATTRS", "ArgumentsInfo", "ModelkilnInfo", "flags", "folder_of", "place_of")
load(":platform.bzl", "PLATFORM_ATTRS")
load(":toolchain.bzl", "ModelkilnToolchainInfo", "on_the_target", "runtime_of", "site_packages")

_LAUNCHER = """\
#!/bin/sh
set -e
root=$(cd "${{RUNFILES_DIR:-$0.runfiles}}"/{workspace} && pwd)
cd "${{BUILD_WORKING_DIRECTORY:-.}}"
exec env {variables} {python} -P -B -X utf8 -m {arguments}
"""

_LAUNCHER_ATTRS = PLATFORM_ATTRS | {
    "compiler_tree": attr.label(doc = "As for a model.", default = Label("//tools/bazel:compiler_tree")),
    "toolchain": attr.label(doc = "As for a model.", default = Label("//tools/bazel:toolchain"), providers = [ModelkilnToolchainInfo], cfg = on_the_target),
    "_resolved": attr.label(default = Label("//tools/bazel/private:resolved_toolchain"), cfg = on_the_target),
    "_sources": ACTION_ATTRS["_sources"],
}

def _quoted(text):
    return "'{}'".format(text.replace("'", "'\\''"))

def _runfile(short_path):
    return '"$root"/' + _quoted(short_path)

def _tree(ctx):
    paths = [file.short_path for file in ctx.files.compiler_tree]
    return folder_of(paths, "tinygrad/__init__.py", "compiler_tree") if paths else None

def _launcher(ctx, arguments, files):
    toolchain, script = runtime_of(ctx), ctx.actions.declare_file(ctx.label.name + ".sh")
    path = [_runfile(folder_of([file.short_path for file in ctx.files._sources], "modelkiln/__init__.py", "modelkiln"))]
    path += [_runfile(site_packages(file.short_path)) for file in toolchain.libraries]
    path += [_quoted(toolchain.env["PYTHONPATH"])] if "PYTHONPATH" in toolchain.env else []
    variables = {name: _quoted(value) for name, value in toolchain.env.items()} | {"PYTHONPATH": ":".join(path)}
    variables |= {"MODELKILN_COMPILER_TREE": _runfile(_tree(ctx))} if _tree(ctx) else {}
    ctx.actions.write(script, is_executable = True, content = _LAUNCHER.format(
        arguments = arguments,
        python = _runfile(toolchain.interpreter.short_path) if toolchain.interpreter else _quoted(toolchain.python),
        variables = " ".join(["{}={}".format(_quoted(name), value) for name, value in variables.items()]),
        workspace = _quoted(ctx.workspace_name),
    ))
    runfiles = ctx.runfiles(files + ctx.files._sources + ctx.files.compiler_tree, transitive_files = toolchain.files)
    return [DefaultInfo(executable = script, runfiles = runfiles)]

def _modelkiln_command_impl(ctx):
    return _launcher(ctx, 'modelkiln "$@"', [])

modelkiln_command = rule(
    implementation = _modelkiln_command_impl,
    attrs = _LAUNCHER_ATTRS,
    executable = True,
)

def _modelkiln_test_impl(ctx):
    infos = [artifact[ModelkilnInfo] for artifact in ctx.attr.artifacts]
    bundles = [file for file in ctx.files.releases if not file.is_directory]
    if not infos and not bundles:
        fail("give artifacts or releases")
    commands = [
        ["verify", place_of(info.artifact or info.folder).removesuffix(".files")] +
        flags(arguments = artifact[ArgumentsInfo].json if ArgumentsInfo in artifact else "")
        for artifact, info in zip(ctx.attr.artifacts, infos)
    ]
    options = flags(gpu = list(ctx.attr.gpus), target = list(ctx.attr.targets), trusted_keys = ctx.file.trusted_keys)
    commands += [["release", "check", place_of(bundle)] + options for bundle in bundles]
    built = depset(transitive = [info.files for info in infos]).to_list()
    copies = [file for file in built if file.path.endswith(".receipt.json")]
    sources = depset(transitive = [artifact[OutputGroupInfo].sources for artifact in ctx.attr.artifacts]).to_list()
    links = [file for file in built + sources + bundles + ctx.files.trusted_keys if file not in copies]
    request = ctx.actions.declare_file(ctx.label.name + ".request.json")
    ctx.actions.write(request, json.encode({
        "commands": commands,
        "copies": {place_of(file): file.short_path for file in copies},
        "links": {place_of(file): file.short_path for file in links},
        "tree": _tree(ctx),
    }))
    return _launcher(ctx, "modelkiln.frontends.bazel.test " + _runfile(request.short_path), [request] + copies + links)

modelkiln_test = rule(
    implementation = _modelkiln_test_impl,
    doc = "Runs `modelkiln verify` on artifacts, and `modelkiln release check` on bundles.",
    attrs = _LAUNCHER_ATTRS | {
        "artifacts": attr.label_list(doc = "Each must pass every check on the test's machine.", providers = [ModelkilnInfo]),
        "gpus": attr.string_list(doc = "As `targets`, for NVIDIA's compute capabilities."),
        "releases": attr.label_list(doc = "Bundles to check against the compiler tree.", allow_files = True),
        "targets": attr.string_list(doc = "If any, a bundle's artifacts for other devices are faults."),
        "trusted_keys": attr.label(doc = "One of these keys must have signed each bundle.", allow_single_file = True),
    },
    test = True,
)
