"""Runs one `modelkiln` command as an action. The rules translate attributes and decide nothing."""

load(":platform.bzl", "EXECUTOR_ATTRS", "PLATFORM_ATTRS", "wanted_platform")
load(":toolchain.bzl", "ModelkilnToolchainInfo", "TOOLCHAIN_TYPE", "site_packages", "toolchain_of")

ModelkilnInfo = provider(
    doc = "A checked artifact.",
    fields = {
        "artifact": "File: the pickle, plan or static library. None if it is in `folder`.",
        "files": "depset of File: the artifact, its receipt, and anything else published beside it.",
        "folder": "File: the directory that holds a chunked or `in_folder` artifact, or None.",
        "receipt": "File: what the artifact was made from and how it was checked. None if it is in `folder`.",
        "runfiles_path": "str: what to give `modelkiln.load` in a binary's or a test's working directory.",
    },
)

# What `run_modelkiln` needs of a rule.
RUNNING_ATTRS = PLATFORM_ATTRS | EXECUTOR_ATTRS | {
    "toolchain": attr.label(
        doc = "A `modelkiln_toolchain`. The default is the flag of this name, else a registered one, else this host's.",
        default = Label("//tools/bazel:toolchain"),
        providers = [ModelkilnToolchainInfo],
    ),
    "_personal": attr.label(default = Label("@modelkiln_host//:personal/anchor"), allow_single_file = True),
    "_sources": attr.label(default = Label("//site_scons:sources")),
}

ACTION_ATTRS = RUNNING_ATTRS | {
    "chunks": attr.string(doc = "True for 45 MiB chunks, or their size."),
    "out": attr.string(doc = "The file's name. The default is the target's, with the usual extension."),
    "require": attr.string(doc = "`verified`, `bounded` or both: fail if that check was weak or not run."),
}

CHECK_ATTRS = {
    "atol": attr.string(doc = "The check's absolute tolerance."),
    "metric": attr.string_list(doc = "Thresholds of accuracy on the samples. A function's file goes in `data`."),
    "reference": attr.label(doc = "The original model, against which accuracy is measured.", allow_single_file = True),
    "rtol": attr.string(doc = "The check's relative tolerance."),
    "sample": attr.label(doc = "Real inputs for the check: an .npz file, or a filegroup of them.", allow_files = True),
}

ARTIFACT_ATTRS = ACTION_ATTRS | {
    "budget": attr.string_dict(doc = "Limits by name. An artifact that is over one fails the build."),
    "data": attr.label_list(doc = "Other files that it reads, such as external weights.", allow_files = True),
    "in_folder": attr.bool(doc = "Put its files in the directory `<out>.files`. Chunks always are."),
}

# For an action whose outputs may hold the user's samples.
PRIVATE = {"no-remote-cache-upload": "1"}

# Settings that change no byte, taken from --action_env=NAME=VALUE.
_SESSION_VARIABLES = ["MODELKILN_" + name for name in ["DEBUG", "MEMORY", "TIMEOUT", "WORKERS"]]

# What Bazel sets aside for a local action, in megabytes. Its own default is 250, whatever the action.
def _for_a_model(_os, _inputs):
    return {"cpu": 1, "memory": 2000}

def _for_a_plan(_os, _inputs):
    return {"cpu": 1, "memory": 4000}

def _for_a_warp(_os, _inputs):
    return {"cpu": 1, "memory": 500}

def _for_a_bundle(_os, _inputs):
    return {"cpu": 1, "memory": 100}

_RESOURCES = {"ReleaseBundle": _for_a_bundle, "TensorRTPlan": _for_a_plan, "TinygradWarp": _for_a_warp}

def place_of(file):
    """Where a command finds a file: at its path in the workspace, be it generated or not."""
    return "./external/" + file.short_path[3:] if file.short_path.startswith("../") else "./" + file.short_path

def folder_of(paths, marker, what):
    """The folder that holds `marker`, a relative path."""
    found = [path[:-len(marker)] for path in paths if ("/" + path).endswith("/" + marker)]
    if not found:
        fail("{} has no {}. Give a filegroup of the whole folder.".format(what, marker))
    return min(found, key = len).rstrip("/") or "."

def flags(**options):
    """Command-line flags for the options that are set. A list or a dict repeats its flag."""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if type(value) == "bool":
            words += [flag] if value else []
        elif type(value) == "dict":
            words += ["{}={}={}".format(flag, _word(key), item) for key, item in value.items()]
        elif value != None and value != "":
            words += ["{}={}".format(flag, _word(item)) for item in (value if type(value) == "list" else [value])]
    return words

def _word(value):
    return place_of(value) if type(value) == "File" else value

def attribute_flags(ctx, *names):
    """The flags of attributes that are named like them."""
    values = {name: getattr(ctx.file, name, getattr(ctx.attr, name)) for name in names}
    lists = {name: list(ctx.files.sample if name == "sample" else ctx.attr.metric) for name in names if name in ["metric", "sample"]}
    return flags(**(values | lists))

def chunk_flags(ctx):
    size = ctx.attr.chunks
    return ["--chunks"] if size == "True" else flags(chunk_size = size if size not in ["False", "0"] else "")

def declare_artifact(ctx, extension, companions = [], in_folder = False):
    """Declares an artifact's files. Returns its provider, and the path that its command must write."""
    name = ctx.attr.out or ctx.label.name + ("" if ctx.label.name.endswith(extension) else extension)
    if in_folder or ctx.attr.in_folder or chunk_flags(ctx):
        folder = ctx.actions.declare_directory(name + ".files")
        inside = folder.short_path + "/" + name.rpartition("/")[2]
        info = ModelkilnInfo(artifact = None, receipt = None, folder = folder, files = depset([folder]), runfiles_path = inside)
        return info, place_of(folder).removesuffix(".files")
    files = [ctx.actions.declare_file(name + suffix) for suffix in ["", ".receipt.json"] + companions]
    info = ModelkilnInfo(artifact = files[0], receipt = files[1], folder = None, files = depset(files), runfiles_path = files[0].short_path)
    return info, place_of(files[0])

ArgumentsInfo = provider(
    doc = "What `modelkiln verify` needs to run a script again. Receipts hold only its hash.",
    fields = {"json": "str: the script's arguments."},
)

def output_groups(info, sources, plugins = []):
    """`sources` is what `modelkiln verify` needs, and `plugins` what a loader does."""
    return OutputGroupInfo(
        artifact = depset([info.artifact or info.folder]),
        plugins = depset(plugins),
        receipt = depset([info.receipt or info.folder]),
        sources = depset([file for file in sources if file]),
    )

def providers(ctx, info, sources, plugins = []):
    """What the rule of an artifact that is loaded at run time returns."""
    runfiles = ctx.runfiles(plugins, transitive_files = info.files)
    return [info, output_groups(info, sources, plugins), DefaultInfo(files = info.files, runfiles = runfiles)]

def run_modelkiln(ctx, mnemonic, words, product, inputs, outputs, facts = [], copies = [], tree = [], requirements = {}, last = []):
    """Declares the action.

    Args:
      ctx: the rule's context.
      mnemonic: the name that `--strategy` knows the action by.
      words: the command line after `modelkiln`.
      product: the path that the command writes.
      inputs: the files that the command may read. None stands for an attribute that is not set.
      outputs: the files written, the product or its folder first.
      facts: the groups of facts about the machine that the result depends on.
      copies: inputs that must not be links.
      tree: the compiler tree. A worker keeps it loaded, so it is a tool: Bazel restarts the worker when it changes.
      requirements: more execution requirements.
      last: a script and its own arguments, which end the command line.
    """
    toolchain = toolchain_of(ctx)
    inputs = [file for file in inputs if file]
    tree_files = [file.path for file in tree]
    request = ctx.actions.args().use_param_file("@%s", use_always = True).set_param_file_format("multiline")
    request.add(json.encode({
        "copies": {place_of(file): file.path for file in copies},
        "facts": {group: toolchain.facts[group] for group in facts if group in toolchain.facts},
        "last": last,
        "links": {place_of(file): file.path for file in inputs},
        "output_folder": outputs[0].path if outputs[0].is_directory else None,
        "outputs": {place_of(file): file.path for file in outputs},
        "personal": ctx.file._personal.path,
        "platform": wanted_platform(ctx),
        "product": product,
        "tree": folder_of(tree_files, "tinygrad/__init__.py", "compiler_tree") if tree else None,
        "tree_files": tree_files,
        "words": words + flags(require = getattr(ctx.attr, "require", "")),
    }))
    sources = folder_of([file.path for file in ctx.files._sources], "modelkiln/__init__.py", "modelkiln")
    given = ctx.configuration.default_shell_env
    env = toolchain.env | {name: given[name] for name in _SESSION_VARIABLES if name in given}
    python_path = [sources] + [site_packages(file.path) for file in toolchain.libraries] + [env.get("PYTHONPATH")]
    ctx.actions.run(
        executable = toolchain.executable,
        toolchain = TOOLCHAIN_TYPE,
        arguments = ["-P", "-B", "-X", "utf8", "-m", "modelkiln.frontends.bazel.worker", request],
        env = env | {"PYTHONPATH": ":".join([path for path in python_path if path])},
        inputs = inputs + copies + [ctx.file._personal],
        tools = depset(ctx.files._sources + tree, transitive = [toolchain.files]),
        outputs = outputs,
        mnemonic = mnemonic,
        resource_set = _RESOURCES.get(mnemonic, _for_a_model),
        progress_message = "Building %{output}",
        execution_requirements = {"requires-worker-protocol": "json", "supports-workers": "1"} | requirements,
    )
