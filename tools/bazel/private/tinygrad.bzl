"""`tinygrad_model`, `expected_outputs`, `tinygrad_warp` and `tinygrad_script`."""

load(":action.bzl", "ACTION_ATTRS", "ARTIFACT_ATTRS", "ArgumentsInfo", "CHECK_ATTRS", "ModelkilnInfo", "PRIVATE", "RUNNING_ATTRS", "attribute_flags", "chunk_flags", "declare_artifact", "flags", "folder_of", "place_of", "providers", "run_modelkiln")
load(":platform.bzl", "constraint_of", "may_cross_compile")
load(":toolchain.bzl", "TOOLCHAINS", "TargetInfo", "toolchain_of")
load(":values.bzl", "each_item", "each_value", "several_sizes", "sizes", "spelled", "text")

COMPILER_ATTRS = {
    "compiler_tree": attr.label(
        doc = "A filegroup of the folder that holds `tinygrad/`. The default is the flag of this name.",
        default = Label("//tools/bazel:compiler_tree"),
    ),
    "cpu": attr.string(doc = "The instruction set of CPU kernels, such as `x86-64-v2`."),
    "settings": attr.string_dict(doc = "More tinygrad settings."),
}
_ATTRS = ARTIFACT_ATTRS | COMPILER_ATTRS | {
    "bounded_wait": attr.string(doc = "Seconds after which a host program that waits for the device exits 73."),
    "driver": attr.string(doc = "`builtin`, or `scripts` for the tree's own compile scripts."),
    "loader": attr.string(doc = "`FILE:FUNCTION`, with which the check loads it. The file is in `data`, and named from the workspace's top."),
    "package": attr.label(doc = "For a QCOM target: the archive or filegroup to import from.", allow_files = True),
    "target": attr.string(doc = "The device to build for. The default is the flag of this name, else the platform's, else the toolchain's."),
    "trusted_keys": attr.label(doc = "Refuse a package that none of these keys signed.", allow_single_file = True),
    "_target": attr.label(default = Label("//tools/bazel:target")),
}
_PICKLE_ATTRS = {
    "abi": attr.string(doc = "`dict`, or `jit` for a bare TinyJit."),
    "retargetable": attr.bool(doc = "Store CPU programs as source, for the loader to compile."),
}
_VERIFY_ATTR = attr.bool(doc = "False publishes unchecked, and says so in the receipt.", default = True)
_EXPECTED_ATTR = attr.label_list(doc = "Recorded outputs of the ONNX files that the script runs.", allow_files = True)
_CONVERTERS = {"bounded_wait": text, "budget": each_value(text), "chunks": text, "settings": each_value(lambda value: str(int(value) if type(value) == "bool" else value))}

def _target(ctx):
    return (ctx.attr.target or ctx.attr._target[TargetInfo].name or constraint_of(ctx, "device") or toolchain_of(ctx).target).lower()

def _hardware(ctx):
    """The groups of facts about the machine's hardware that reach the artifact."""
    if ctx.attr.package or _target(ctx) == "qcom-ir3":
        return []
    return cpu_facts(ctx) if _target(ctx).startswith("cpu") else ["gpu"]

def cpu_facts(ctx):
    """Those groups, for an artifact that runs on the CPU."""
    if "DEV" in ctx.attr.settings:
        return ["native", "gpu"]
    return {"": ["cpu"], "native": ["native"]}.get(ctx.attr.cpu.lower(), [])

def compiler_flags(ctx):
    """The flags for `budget`, `cpu` and `settings`. It fails if there is no compiler."""
    if not ctx.files.compiler_tree:
        python = toolchain_of(ctx).python
        fail("there is no tinygrad. Give a compiler_tree, install it for {}, or use --repo_env=MODELKILN_PYTHON=...".format(python))
    return attribute_flags(ctx, "budget", "cpu") + flags(flags = " ".join(["=".join(setting) for setting in ctx.attr.settings.items()]))

def compile_requirements(ctx, stores_calls):
    """The execution requirements of a compile. All share their workers, and stored calls may hold private samples."""
    may_have_samples = getattr(ctx.attr, "sample", None) or getattr(ctx.attr, "expected", None)
    return {"worker-key-mnemonic": "Tinygrad"} | (PRIVATE if stores_calls and may_have_samples else {})

def _build(ctx, mnemonic, info, product, words, inputs, copies = [], last = []):
    package = [place_of(file) for file in ctx.files.package]
    words = words + compiler_flags(ctx) + attribute_flags(ctx, "bounded_wait", "driver", "loader", "trusted_keys") + chunk_flags(ctx) + flags(
        target = _target(ctx),
        package = package if len(package) == 1 or not ctx.attr.package else folder_of(package, "manifest.json", "package"),
    )
    run_modelkiln(
        ctx,
        mnemonic,
        words,
        product,
        inputs = [file for file in inputs + ctx.files.data + ctx.files.trusted_keys if file not in copies],
        outputs = info.files.to_list(),
        facts = ["software"] + _hardware(ctx),
        copies = ctx.files.package + copies,
        tree = ctx.files.compiler_tree,
        requirements = compile_requirements(ctx, stores_calls = info.folder or may_cross_compile(ctx)),
        last = last,
    )
    return providers(ctx, info, inputs + ctx.files.data)

_INTERFACE_ATTRS = {
    "constants": attr.string_dict(doc = "Inputs that are frozen at a number or a list."),
    "outputs": attr.string_list(doc = "The outputs to keep. The default is all."),
    "preprocess": attr.string_dict(doc = "For an input, its camera's steps: `1280x720 yuyv fit=letterbox`. A `camera_info=` file is in `data`, and named from the workspace's top."),
    "random_inputs": attr.bool(doc = "Take the numbers that random operators draw as inputs."),
    "reshape": attr.bool(doc = "Let `shapes` replace the sizes that the file declares."),
    "shapes": attr.string_dict(doc = "Shapes by input, or sizes by dimension name."),
    "src": attr.label(doc = "The ONNX file, or its chunk manifest.", allow_single_file = True, mandatory = True),
    "state": attr.string_dict(doc = "For an input, the output that holds its next value."),
    "variants": attr.string_dict(doc = "Several sizes by dimension name, or shapes by input, in one file."),
}
MODEL_ATTRS = _INTERFACE_ATTRS | CHECK_ATTRS | {
    "expected": attr.label(doc = "Recorded outputs to check against, with no oracle.", allow_single_file = True),
    "frontend": attr.string(doc = "`builtin`, or `tinygrad` for the compiler tree's own OnnxRunner."),
    "precision": attr.string(doc = "`fp32`, `tf32`, `fp16`, or `int8`, which needs `sample`."),
    "tuning": attr.label(doc = "A tuning file to replay.", allow_single_file = True),
    "verify": _VERIFY_ATTR,
}
_INTERFACE_CONVERTERS = {"constants": each_value(text), "outputs": each_item(str), "shapes": each_value(sizes), "variants": each_value(several_sizes)}
MODEL_CONVERTERS = _CONVERTERS | _INTERFACE_CONVERTERS | {"atol": text, "rtol": text}

def _interface_flags(ctx):
    for name, steps in ctx.attr.preprocess.items():
        if "camera_info=" in steps and not [file for file in ctx.files.data if place_of(file)[2:] in steps]:
            fail('the camera_info of "{}" is not in data. List it there, and name it from the workspace\'s top.'.format(name))
    return attribute_flags(ctx, "preprocess", "random_inputs", "reshape", "state") + flags(output_name = list(ctx.attr.outputs), variant = ctx.attr.variants)

def model_arguments(ctx, command, product):
    """The command line for `MODEL_ATTRS`, and the files that it names."""
    words = [command, place_of(ctx.file.src).removesuffix(".chunkmanifest"), product] + _interface_flags(ctx)
    words += attribute_flags(ctx, "atol", "expected", "frontend", "precision", "metric", "reference", "rtol", "sample", "tuning")
    words += flags(constant = ctx.attr.constants, no_verify = not ctx.attr.verify, shape = ctx.attr.shapes)
    return words, [ctx.file.src, ctx.file.reference, ctx.file.tuning, ctx.file.expected] + ctx.files.sample

def _with_other_outputs(ctx, info, names):
    """Declares more files of the same action, each with its receipt. Returns the provider, and their paths."""
    files = [ctx.actions.declare_file(name + suffix) for name in names for suffix in ["", ".receipt.json"]]
    fields = {field: getattr(info, field) for field in ["artifact", "folder", "receipt", "runfiles_path"]}
    return ModelkilnInfo(files = depset(info.files.to_list() + files), **fields), [place_of(file) for file in files[::2]]

def _tinygrad_model_impl(ctx):
    # A model that was built without its device comes with the calls that will check it there.
    calls = [".calls.npz"] if ctx.attr.verify and _target(ctx).startswith("cpu") and may_cross_compile(ctx) else []
    info, product = declare_artifact(ctx, ".pkl", calls, in_folder = _target(ctx) == "qcom-ir3")
    if ctx.attr.abi.lower() == "jit":
        name = ctx.attr.out or ctx.label.name.removesuffix(".pkl") + ".pkl"
        stem = name.rpartition(".")[0] if "." in name.rpartition("/")[2] else name
        info, _ = _with_other_outputs(ctx, info, [stem.removesuffix("_tinygrad") + "_metadata.pkl"])
    words, inputs = model_arguments(ctx, "model", product)
    return _build(ctx, "TinygradModel", info, product, words + attribute_flags(ctx, "abi", "container", "retargetable"), inputs)

_tinygrad_model = rule(
    implementation = _tinygrad_model_impl,
    fragments = ["platform"],
    toolchains = TOOLCHAINS,
    attrs = _ATTRS | _PICKLE_ATTRS | MODEL_ATTRS | {
        "container": attr.string(doc = "`plain`, `frames` or `arena`."),
    },
    provides = [ModelkilnInfo],
)

def tinygrad_model(name, **attributes):
    """Compiles an ONNX model into a tinygrad pickle, and checks it against onnxruntime."""
    _tinygrad_model(name = name, **spelled(attributes, MODEL_CONVERTERS))

def _expected_outputs_impl(ctx):
    name = ctx.attr.out or ctx.label.name + ("" if ctx.label.name.endswith(".npz") else ".npz")
    file, receipt = [ctx.actions.declare_file(name + suffix) for suffix in ["", ".receipt.json"]]
    words = ["expect", place_of(ctx.file.src).removesuffix(".chunkmanifest"), place_of(file)] + _interface_flags(ctx)
    words += flags(constant = ctx.attr.constants, shape = ctx.attr.shapes) + attribute_flags(ctx, "reference", "sample")
    inputs = [ctx.file.src, ctx.file.reference] + ctx.files.sample + ctx.files.data
    run_modelkiln(ctx, "ExpectedOutputs", words, place_of(file), inputs, [file, receipt], facts = ["software"], requirements = PRIVATE if ctx.files.sample else {})

    # The file alone, so that the target can be a model's `expected`.
    return [DefaultInfo(files = depset([file]), runfiles = ctx.runfiles([file]))]

_expected_outputs = rule(
    implementation = _expected_outputs_impl,
    fragments = ["platform"],
    toolchains = TOOLCHAINS,
    attrs = RUNNING_ATTRS | _INTERFACE_ATTRS | {"data": ARTIFACT_ATTRS["data"], "reference": CHECK_ATTRS["reference"], "sample": CHECK_ATTRS["sample"]} |
            {"out": ACTION_ATTRS["out"]},
)

def expected_outputs(name, **attributes):
    """Records onnxruntime's calls on a model, for checks where there is no onnxruntime."""
    _expected_outputs(name = name, **spelled(attributes, _INTERFACE_CONVERTERS))

def _tinygrad_warp_impl(ctx):
    info, product = declare_artifact(ctx, ".pkl")
    words = ["warp"] + flags(output = product, warp_to = ctx.attr.warp_to)
    words += attribute_flags(ctx, "abi", "retargetable", "border_fill", "frame", "frames", "layout", "transform_device")
    return _build(ctx, "TinygradWarp", info, product, words, [])

_tinygrad_warp = rule(
    implementation = _tinygrad_warp_impl,
    fragments = ["platform"],
    toolchains = TOOLCHAINS,
    attrs = _ATTRS | _PICKLE_ATTRS | {
        "border_fill": attr.string(doc = "The value outside the picture. The default is its edge."),
        "frame": attr.string(doc = "A camera's (width, height), or the six numbers of an NV12 buffer.", mandatory = True),
        "frames": attr.string(doc = "How many frames one call warps."),
        "layout": attr.string(doc = "`luma` or `yuv420`."),
        "transform_device": attr.string(doc = "Where callers keep the matrix, such as `NPY`."),
        "warp_to": attr.string(doc = "The macro's `size`: the output's (width, height).", mandatory = True),
    },
    provides = [ModelkilnInfo],
)

def tinygrad_warp(name, frame, size, **attributes):
    """Compiles a camera warp into a tinygrad pickle, and checks it against numpy."""
    converters = {"border_fill": text, "frames": text}
    _tinygrad_warp(name = name, frame = sizes(frame, ","), warp_to = sizes(size), **spelled(attributes, _CONVERTERS | converters))

def _tinygrad_script_impl(ctx):
    info, product = declare_artifact(ctx, ".pkl")
    info, others = _with_other_outputs(ctx, info, ctx.attr.other_outs)
    if bool(ctx.file.src) == bool(ctx.attr.module):
        fail("give either src or module")
    words = ["script"] + flags(output = [product] + others, source = ctx.files.srcs, check = ctx.attr.check)
    words += attribute_flags(ctx, "atol", "rtol") + flags(expected = ctx.files.expected, no_verify = not ctx.attr.verify)
    inputs = ctx.files.srcs + ctx.files.src + ctx.files.expected
    program = ["-m", ctx.attr.module] if ctx.attr.module else [place_of(ctx.file.src)]

    # Copies, as a script that resolves its own path would follow a link out of the action.
    code = {file: None for file in inputs + ctx.files.data if file.extension == "py"}.keys()
    return _build(ctx, "TinygradScript", info, product, words, inputs, code, program + ctx.attr.arguments) + [ArgumentsInfo(json = json.encode(ctx.attr.arguments))]

_tinygrad_script = rule(
    implementation = _tinygrad_script_impl,
    fragments = ["platform"],
    toolchains = TOOLCHAINS,
    attrs = _ATTRS | {
        "arguments": attr.string_list(doc = "The macro's `args`."),
        "atol": CHECK_ATTRS["atol"],
        "check": attr.string(doc = "`FILE:FUNCTION` or an ONNX file, in `data` or `srcs` and named from the workspace's top."),
        "expected": _EXPECTED_ATTR,
        "module": attr.string(doc = "A module to run as `python -m` does, in place of `src`. Its files go in `data`."),
        "other_outs": attr.string_list(doc = "The files that it writes besides `out`."),
        "rtol": CHECK_ATTRS["rtol"],
        "src": attr.label(doc = "The script.", allow_single_file = True),
        "srcs": attr.label_list(doc = "The rest of `${SOURCES}`.", allow_files = True),
        "verify": _VERIFY_ATTR,
    },
    provides = [ModelkilnInfo],
)

def tinygrad_script(name, args = [], **attributes):
    """Runs any compile script under the target's settings, and publishes what it writes."""
    _tinygrad_script(name = name, arguments = args, **spelled(attributes, _CONVERTERS | {"atol": text, "rtol": text}))

def _tinygrad_capture_impl(ctx):
    info, product = declare_artifact(ctx, ".pkl")
    files = {name: target[DefaultInfo].files.to_list() for name, target in ctx.attr.files.items()}
    for name, found in files.items():
        if len(found) != 1:
            fail('files["{}"] must be one file'.format(name))
    words = ["capture", place_of(ctx.file.src), product] + attribute_flags(ctx, "arguments", "container", "function", "retargetable")
    words += flags(file = {name: place_of(found[0]) for name, found in files.items()}, import_path = list(ctx.attr.import_paths), expected = ctx.files.expected)
    inputs = [ctx.file.src] + ctx.files.expected + [found[0] for found in files.values()]
    code = {file: None for file in inputs + ctx.files.data if file.extension == "py"}.keys()
    return _build(ctx, "TinygradCapture", info, product, words, inputs, code) + [ArgumentsInfo(json = ctx.attr.arguments)]

_tinygrad_capture = rule(
    implementation = _tinygrad_capture_impl,
    fragments = ["platform"],
    toolchains = TOOLCHAINS,
    attrs = _ATTRS | {
        "arguments": attr.string(doc = "The function's other keyword arguments, as a dict or as JSON."),
        "container": attr.string(doc = "`plain`, `frames` or `arena`."),
        "expected": _EXPECTED_ATTR,
        "files": attr.string_keyed_label_dict(doc = "Files, by the function's keyword.", allow_files = True),
        "function": attr.string(doc = "The function that describes the file. The default is `build`."),
        "import_paths": attr.string_list(doc = "More folders to import from, named from the workspace's top."),
        "retargetable": _PICKLE_ATTRS["retargetable"],
        "src": attr.label(doc = "The script. What it imports goes in `data`.", allow_single_file = True, mandatory = True),
    },
    provides = [ModelkilnInfo],
)

def tinygrad_capture(name, **attributes):
    """Compiles the captures that a script describes."""
    converters = {"arguments": lambda value: json.encode(value) if type(value) == "dict" else value}
    _tinygrad_capture(name = name, **spelled(attributes, _CONVERTERS | converters))
