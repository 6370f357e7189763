"""What runs a compile: an interpreter, its environment, and whatever identifies them."""

ModelkilnToolchainInfo = provider(
    doc = "What runs a compile.",
    fields = {
        "env": "dict: the environment of an action.",
        "executable": "FilesToRunProvider, File or str: what an action runs.",
        "facts": "dict: by group, what an action must find on its machine.",
        "files": "depset of File: tools of every action, so a change to one starts a new worker and misses every cache.",
        "interpreter": "File: the interpreter, if Bazel supplies it. Otherwise None.",
        "libraries": "list of File: one from each site-packages folder that Bazel supplies.",
        "python": "str: the interpreter's path.",
        "target": "str: the target of rules that name none.",
    },
)

TargetInfo = provider(doc = "The value of the `target` flag.", fields = ["name"])

TOOLCHAIN_TYPE = Label("//tools/bazel:toolchain_type")

# Optional, since this host's toolchain serves where none is registered.
TOOLCHAINS = [config_common.toolchain_type(TOOLCHAIN_TYPE, mandatory = False)]

def toolchain_of(ctx):
    """The toolchain that the attribute or the flag names, else the one that Bazel resolves, else this host's."""
    named, resolved = ctx.attr.toolchain[ModelkilnToolchainInfo], ctx.toolchains[TOOLCHAIN_TYPE]
    toolchain = resolved.modelkiln if resolved and named.facts else named  # only the host's has facts
    if "problem" in toolchain.facts:
        fail(toolchain.facts["problem"])
    return toolchain

def site_packages(path):
    """The site-packages folder that holds a file, or ""."""
    return "".join(path.partition("/site-packages/")[:2]).rstrip("/") if "/site-packages/" in path else ""

def _all_files(target):
    runfiles = target[DefaultInfo].default_runfiles
    return depset(transitive = [target[DefaultInfo].files] + ([runfiles.files] if runfiles else []))

def _interpreter(ctx):
    """The interpreter's file if it has one, and what an action runs."""
    target = ctx.attr.interpreter
    if bool(target) == bool(ctx.attr.python):
        fail("give either python, an absolute path, or interpreter, a label")
    if not target:
        return None, ctx.attr.python
    if platform_common.ToolchainInfo in target:
        runtime = target[platform_common.ToolchainInfo].py3_runtime
        return runtime.interpreter, runtime.interpreter or runtime.interpreter_path
    run = target[DefaultInfo].files_to_run
    if not run or not run.executable:
        fail("interpreter: {} is no program and no Python toolchain".format(target.label))
    return run.executable, run

def _modelkiln_toolchain_impl(ctx):
    interpreter, executable = _interpreter(ctx)
    if not interpreter and not ctx.attr.identity:
        fail("identity is needed, as Bazel cannot see when {} changes".format(executable))
    libraries = depset(transitive = [_all_files(library) for library in ctx.attr.libraries])
    own = [_all_files(ctx.attr.interpreter)] if ctx.attr.interpreter else []
    info = ModelkilnToolchainInfo(
        env = ctx.attr.env,
        executable = executable,
        facts = json.decode(ctx.attr.facts),
        files = depset(ctx.files.identity, transitive = own + [libraries]),
        interpreter = interpreter,
        libraries = {site_packages(file.path): file for file in libraries.to_list() if site_packages(file.path)}.values(),
        python = interpreter.path if interpreter else executable,
        target = ctx.attr.target,
    )
    return [info, platform_common.ToolchainInfo(modelkiln = info)]

modelkiln_toolchain = rule(
    implementation = _modelkiln_toolchain_impl,
    doc = "A Python with modelkiln's requirements. Register it with Bazel's `toolchain`, or name it in a rule.",
    attrs = {
        "env": attr.string_dict(doc = "The environment of each action.", default = {"PATH": "/usr/bin:/bin"}),
        "facts": attr.string(doc = "Set by `modelkiln_host`: JSON that each action checks.", default = "{}"),
        "identity": attr.label_list(
            doc = "Files that change whenever the installation does, such as a lock file or an image digest.",
            allow_files = True,
        ),
        "interpreter": attr.label(doc = "A program, or `@rules_python//python:current_py_toolchain`.", allow_files = True, cfg = "exec"),
        "libraries": attr.label_list(doc = "Targets with `site-packages` folders, such as pip's.", allow_files = True, cfg = "exec"),
        "python": attr.string(doc = "The interpreter's absolute path on the executor."),
        "target": attr.string(doc = "The target of rules that name none.", default = "cpu"),
    },
    provides = [ModelkilnToolchainInfo],
)

def _target_flag_impl(ctx):
    return [TargetInfo(name = ctx.build_setting_value)]

target_flag = rule(implementation = _target_flag_impl, build_setting = config.string(flag = True))
