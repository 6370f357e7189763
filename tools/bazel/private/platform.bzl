"""What `--platforms` asks for."""

_CONSTRAINTS = {
    "cpu": {"arm64": "@platforms//cpu:aarch64", "x86_64": "@platforms//cpu:x86_64"},
    "device": {name: "//tools/bazel/device:" + name for name in ["cpu", "cuda", "metal", "opencl", "qcom"]},
    "os": {"darwin": "@platforms//os:macos", "linux": "@platforms//os:linux"},
}

PLATFORM_ATTRS = {
    "_{}_{}".format(kind, name): attr.label(default = Label(label))
    for kind, labels in _CONSTRAINTS.items()
    for name, label in labels.items()
}

def constraint_of(ctx, kind):
    """The target platform's "cpu", "os" or "device", or "" if it has none that we know."""
    for name in _CONSTRAINTS[kind]:
        if ctx.target_platform_has_constraint(getattr(ctx.attr, "_{}_{}".format(kind, name))[platform_common.ConstraintValueInfo]):
            return name
    return ""

def wanted_platform(ctx):
    """What the action must build for. Even the default platform is sent, as an executor may be another machine."""
    platforms = ctx.fragments.platform
    about = {"is_default": platforms.platform == platforms.host_platform, "name": str(platforms.platform).lstrip("@")}
    return {kind: constraint_of(ctx, kind) for kind in _CONSTRAINTS} | about

def may_cross_compile(ctx):
    """Whether this may be an Arm cross build. Only the action knows which machine runs it."""
    cpu = ctx.attr.cpu.lower()
    return constraint_of(ctx, "cpu") == "arm64" or bool(cpu and not cpu.startswith(("native", "x86-64")))

MachineInfo = provider(doc = "A platform's processor and system.", fields = {"name": "str: such as `arm64 linux`."})

def machine_of(ctx):
    return "{} {}".format(constraint_of(ctx, "cpu"), constraint_of(ctx, "os")).strip()

def _machine_impl(ctx):
    return [MachineInfo(name = machine_of(ctx))]

machine = rule(implementation = _machine_impl, attrs = PLATFORM_ATTRS)

# Bazel tells a rule its execution platform only by building a dependency for it.
EXECUTOR_ATTRS = {"_executor": attr.label(default = Label("//tools/bazel/private:machine"), cfg = "exec")}

def executor_of(ctx):
    return ctx.attr._executor[MachineInfo].name
