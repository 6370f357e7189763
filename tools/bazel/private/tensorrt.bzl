"""`tensorrt_plan`."""

load(":action.bzl", "ARTIFACT_ATTRS", "CHECK_ATTRS", "ModelkilnInfo", "PRIVATE", "attribute_flags", "chunk_flags", "declare_artifact", "flags", "place_of", "providers", "run_modelkiln")
load(":toolchain.bzl", "TOOLCHAINS")
load(":values.bzl", "each_item", "each_value", "is_sequence", "sizes", "spelled", "text")

# Each of these is passed as the flag of its name.
_SAME_AS_FLAG = CHECK_ATTRS | {
    "aux_streams": attr.string(doc = "The most auxiliary streams."),
    "checkpoint": attr.label(doc = "What the ONNX file was exported from.", allow_single_file = True),
    "checkpoint_sha256": attr.string(doc = "The checkpoint's pin."),
    "config_hook": attr.string(doc = "`FILE:FUNCTION`, which edits the builder's config. The file is in `data`."),
    "dla_core": attr.string(doc = "The DLA core of a Jetson to run on."),
    "expected": attr.label(doc = "Recorded outputs to check against, with no oracle.", allow_single_file = True),
    "export_manifest": attr.label(doc = "A file that is copied beside the plan.", allow_single_file = True),
    "export_manifest_sha256": attr.string(doc = "The export manifest's pin."),
    "gpu_fallback": attr.bool(doc = "Run on the GPU what the DLA cannot."),
    "hardware_compatibility": attr.string(doc = "`ampere_plus` or `same_compute_capability`."),
    "keep_fp32": attr.string_list(doc = "Operators or nodes that stay in fp32."),
    "library_overlay": attr.string_list(doc = "Folders of libraries under the toolchain's site-packages."),
    "loader": attr.string(doc = "`FILE:FUNCTION`, with which a check loads it. The file is in `data`."),
    "log_level": attr.string(doc = "Keep TensorRT's log beside the plan, down to this severity."),
    "min_gpu_memory": attr.string(doc = "The least memory that the GPU must have."),
    "onnx_sha256": attr.string(doc = "The ONNX file's pin."),
    "optimization_level": attr.string(doc = "0 to 5."),
    "precision": attr.string(doc = "`onnx`, `fp16`, or with `sample`, `int8`."),
    "refit": attr.bool(doc = "Allow other weights to be refitted."),
    "sparsity": attr.bool(doc = "Use kernels for 2:4 sparse weights."),
    "strip_weights": attr.bool(doc = "Leave the weights out, to be refitted from the ONNX file."),
    "tactic_sources": attr.string_list(doc = "`+NAME` or `-NAME`."),
    "tensorrt_package": attr.string(doc = "`tensorrt` or `tensorrt-rtx`. The default is the first that is installed."),
    "tensorrt_version": attr.string(doc = "The version that must be installed."),
    "tf32": attr.bool(doc = "Allow TF32 arithmetic."),
    "tf32_override": attr.string(doc = "NVIDIA_TF32_OVERRIDE at the build, which loaders then need."),
    "version_compatible": attr.bool(doc = "Load with later TensorRT versions too."),
    "weak_typing": attr.bool(doc = "Let TensorRT 10 choose the layers' types."),
    "workspace": attr.string(doc = "The most scratch memory, such as `4GiB`."),
}

def _profile_flags(profile):
    """The macro turns a dict into JSON. Text, which is all that a select() can hold, comes as it was written."""
    if profile.startswith("[\""):
        return json.decode(profile)
    return [word for word in profile.split(" ") if word] if profile.strip().startswith("--") else ["--profile=" + profile]

def _tensorrt_plan_impl(ctx):
    manifest = ctx.file.export_manifest
    companions = [".export-manifest" + (".json" if manifest.extension.lower() == "json" else "")] if manifest else []
    companions += [".int8.onnx"] if ctx.attr.precision.strip().lower() == "int8" else []
    companions += [".expected.npz"] if ctx.file.expected else []
    info, product = declare_artifact(ctx, ".plan", companions + ([".log"] if ctx.attr.log_level else []))
    pins = {file: digest for target, digest in ctx.attr.pins.items() for file in target[DefaultInfo].files.to_list()}
    words = ["plan", place_of(ctx.file.src).removesuffix(".chunkmanifest"), product]
    words += attribute_flags(ctx, "budget", *_SAME_AS_FLAG.keys()) + chunk_flags(ctx) + flags(
        compute_capability = list(ctx.attr.compute_capabilities),
        io_format = ctx.attr.io_formats,
        no_verify = not ctx.attr.verify,
        output_name = list(ctx.attr.outputs),
        pin = pins,
        plugin = ctx.files.plugins,
        preflight_command = list(ctx.attr.preflight_commands),
        preflight_library = list(ctx.attr.preflight_libraries),
    )
    for profile in ctx.attr.profiles:
        words += _profile_flags(profile) + ["--next-profile"]
    inputs = [ctx.file.src, ctx.file.reference, ctx.file.expected, ctx.file.checkpoint, manifest] + ctx.files.sample + ctx.files.data + ctx.files.plugins + pins.keys()
    run_modelkiln(ctx, "TensorRTPlan", words, product, inputs, info.files.to_list(), ["software", "tensorrt"], requirements = PRIVATE if ctx.file.expected else {})

    # Bazel cannot tell which of `data` a Python plugin reads.
    imported = ctx.files.data if any([file.extension == "py" for file in ctx.files.plugins]) else []
    return providers(ctx, info, inputs, ctx.files.plugins + imported)

_tensorrt_plan = rule(
    implementation = _tensorrt_plan_impl,
    fragments = ["platform"],
    toolchains = TOOLCHAINS,
    attrs = ARTIFACT_ATTRS | _SAME_AS_FLAG | {
        "compute_capabilities": attr.string_list(doc = "Such as `8.9`, or `current`."),
        "io_formats": attr.string_dict(doc = "`TYPE:FORMAT` by tensor name."),
        "outputs": attr.string_list(doc = "The outputs to keep. The default is all."),
        "pins": attr.label_keyed_string_dict(doc = "Any other file and its SHA-256.", allow_files = True),
        "plugins": attr.label_list(doc = "Python files or shared libraries.", allow_files = True),
        "preflight_commands": attr.string_list(doc = "Commands that must succeed first."),
        "preflight_libraries": attr.string_list(doc = "Libraries that must load first."),
        "profiles": attr.string_list(doc = "Optimization profiles: ranges by input, or trtexec's flags as text."),
        "src": attr.label(doc = "The ONNX file, or its chunk manifest.", allow_single_file = True, mandatory = True),
        "verify": attr.bool(doc = "False publishes unchecked, and says so in the receipt.", default = True),
    },
    provides = [ModelkilnInfo],
)

def _range(value):
    if type(value) == "dict":
        value = [value.get(point) for point in ["min", "opt", "max"]]
    if is_sequence(value) and any([type(point) != "int" for point in value]):
        return ":".join([sizes(point) or "scalar" for point in value])
    return sizes(value) or "scalar"

def _profile(profile):
    if type(profile) == "dict":
        return json.encode(flags(profile = {name: _range(value) for name, value in profile.items()}))
    return str(profile)

def _command(words):
    return " ".join(["'{}'".format(word.replace("'", "'\\''")) for word in words]) if is_sequence(words) else words

_CONVERTERS = {name: text for name in ["atol", "aux_streams", "chunks", "dla_core", "min_gpu_memory", "optimization_level", "rtol", "tf32_override", "workspace"]} | {
    "budget": each_value(text),
    "compute_capabilities": each_item(str),
    "keep_fp32": each_item(str),
    "library_overlay": each_item(str),
    "outputs": each_item(str),
    "preflight_commands": each_item(_command),
    "preflight_libraries": each_item(_command),
    "profiles": each_item(_profile),
    "tactic_sources": each_item(str),
}

def tensorrt_plan(name, **attributes):
    """Builds a TensorRT plan from an ONNX model."""
    _tensorrt_plan(name = name, **spelled(attributes, _CONVERTERS))
