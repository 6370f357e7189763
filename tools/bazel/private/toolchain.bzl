"""What runs a compile: an interpreter, its environment, and whatever identifies them."""

load(":platform.bzl", "EXECUTOR_ATTRS", "executor_of", "machine_of")

ModelkilnToolchainInfo = provider(
    doc = "What runs a compile.",
    fields = {
        "env": "dict: the environment of an action.",
        "executable": "FilesToRunProvider, File or str: what an action runs.",
        "facts": "dict: by group, what an action must find on its machine.",
        "files": "depset of File: tools of every action, so a change to one starts a new worker and misses every cache.",
        "interpreter": "File: the interpreter, if Bazel supplies it. Otherwise None.",
        "libraries": "list of File: one from each site-packages folder that Bazel supplies.",
        "machine": "str: the processor and system that it is for, or empty if it may serve on any.",
        "python": "str: the interpreter's path.",
        "target": "str: the target of rules that name none.",
    },
)

TargetInfo = provider(doc = "The value of the `target` flag.", fields = ["name"])

TOOLCHAIN_TYPE = Label("//tools/bazel:toolchain_type")

# Optional, since this host's toolchain serves where none is registered.
TOOLCHAINS = [config_common.toolchain_type(TOOLCHAIN_TYPE, mandatory = False)]

def _chosen(named, resolved, machine, advice):
    """The toolchain that the attribute or the flag names, else the one that Bazel resolves, else this host's."""
    toolchain = resolved if resolved and named.facts else named  # only the host's has facts
    if "problem" in toolchain.facts:
        fail(toolchain.facts["problem"])
    if toolchain.machine and toolchain.machine != machine:
        fail("this runs on {}, but its modelkiln toolchain is for {}. {}".format(machine, toolchain.machine, advice))
    return toolchain

def _resolved(ctx):
    return ctx.toolchains[TOOLCHAIN_TYPE] and ctx.toolchains[TOOLCHAIN_TYPE].modelkiln

def toolchain_of(ctx):
    """The toolchain of a rule's actions."""
    advice = "Give the rule and the toolchain the same exec_compatible_with, or register the toolchain."
    return _chosen(ctx.attr.toolchain[ModelkilnToolchainInfo], _resolved(ctx), executor_of(ctx), advice)

def _on_the_target_impl(settings, _attr):
    platforms = settings["//command_line_option:platforms"] or [settings["//command_line_option:host_platform"]]
    return {"//command_line_option:extra_execution_platforms": [str(platform) for platform in platforms]}

# A test or a binary runs on the target platform. So its toolchain is chosen as if that were the executor.
on_the_target = transition(
    implementation = _on_the_target_impl,
    inputs = ["//command_line_option:host_platform", "//command_line_option:platforms"],
    outputs = ["//command_line_option:extra_execution_platforms"],
)

def _resolved_toolchain_impl(ctx):
    return [_resolved(ctx)] if _resolved(ctx) else []

resolved_toolchain = rule(implementation = _resolved_toolchain_impl, toolchains = TOOLCHAINS)

def runtime_of(ctx):
    """The toolchain of a test or a binary. One that is registered only for other machines is passed over."""
    found, machine = ctx.attr._resolved[0], machine_of(ctx)
    resolved = found[ModelkilnToolchainInfo] if ModelkilnToolchainInfo in found else None
    resolved = resolved if resolved and resolved.machine in ["", machine] else None
    return _chosen(ctx.attr.toolchain[0][ModelkilnToolchainInfo], resolved, machine, "Name one for the target platform.")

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
        machine = executor_of(ctx) if interpreter or ctx.attr.libraries or ctx.attr.exec_compatible_with else "",
        python = interpreter.path if interpreter else executable,
        target = ctx.attr.target,
    )
    return [info, platform_common.ToolchainInfo(modelkiln = info)]

modelkiln_toolchain = rule(
    implementation = _modelkiln_toolchain_impl,
    doc = "A Python with modelkiln's requirements. Register it with Bazel's `toolchain`, or name it in a rule.",
    attrs = EXECUTOR_ATTRS | {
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
