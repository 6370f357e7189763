"""`modelkiln_cc_library`."""

load("@modelkiln_host//:cc.bzl", "cc")
load(":action.bzl", "ARTIFACT_ATTRS", "ModelkilnInfo", "output_groups", "place_of", "run_modelkiln")
load(":platform.bzl", "may_cross_compile")
load(":tinygrad.bzl", "COMPILER_ATTRS", "MODEL_ATTRS", "MODEL_CONVERTERS", "compile_requirements", "compiler_flags", "cpu_facts", "model_arguments")
load(":toolchain.bzl", "TOOLCHAINS")
load(":values.bzl", "spelled")

def _may_store_calls(ctx):
    return ctx.attr.verify and may_cross_compile(ctx)

def _cc_info(ctx, archive, header):
    """The archive is finished and position-independent, so this needs no C++ toolchain."""
    library = cc.common.create_library_to_link(actions = ctx.actions, static_library = archive, pic_static_library = archive)
    linker_input = cc.common.create_linker_input(owner = ctx.label, libraries = depset([library]), user_link_flags = depset(["-lm", "-pthread"]))
    repository_folder = "/".join([part for part in [ctx.bin_dir.path, ctx.label.workspace_root] if part])
    return cc.Info(
        compilation_context = cc.common.create_compilation_context(headers = depset([header]), quote_includes = depset([repository_folder])),
        linking_context = cc.common.create_linking_context(linker_inputs = depset([linker_input])),
    )

def _modelkiln_cc_library_impl(ctx):
    folder, slash, stem = (ctx.attr.out or ctx.label.name).rpartition("/")
    archive_name, header_name = folder + slash + "lib" + stem + ".a", folder + slash + stem + ".h"
    names = [name + suffix for name in [archive_name, header_name] for suffix in ["", ".receipt.json"]]
    files = [ctx.actions.declare_file(name) for name in names + ([archive_name + ".calls.npz"] if _may_store_calls(ctx) else [])]
    archive, receipt, header = files[:3]
    words, inputs = model_arguments(ctx, "library", place_of(archive))
    run_modelkiln(
        ctx,
        "ModelLibrary",
        words + compiler_flags(ctx),
        place_of(archive),
        inputs = inputs + ctx.files.data,
        outputs = files,
        facts = ["software"] + cpu_facts(ctx),
        tree = ctx.files.compiler_tree,
        requirements = compile_requirements(ctx, _may_store_calls(ctx)),
    )
    info = ModelkilnInfo(artifact = archive, receipt = receipt, folder = None, files = depset(files), runfiles_path = archive.short_path)

    # No runfiles: a program that links the library holds the weights already.
    return [info, _cc_info(ctx, archive, header), output_groups(info, inputs + ctx.files.data), DefaultInfo(files = info.files)]

# A linker reads neither chunks nor a folder.
_LIBRARY_ATTRS = {name: value for name, value in ARTIFACT_ATTRS.items() if name not in ["chunks", "in_folder"]} | COMPILER_ATTRS | {
    "out": attr.string(doc = "The NAME of `NAME.h`, `libNAME.a` and the functions. The default is the target's."),
}

_modelkiln_cc_library = rule(
    implementation = _modelkiln_cc_library_impl,
    fragments = ["platform"],
    toolchains = TOOLCHAINS,
    attrs = _LIBRARY_ATTRS | MODEL_ATTRS,
    provides = [ModelkilnInfo, cc.Info],
)

def modelkiln_cc_library(name, **attributes):
    """Compiles an ONNX model into a C header and a static library, and checks them against onnxruntime."""
    _modelkiln_cc_library(name = name, **spelled(attributes, MODEL_CONVERTERS))
