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
    """What the action must build for, or None for the host platform. Only the action knows where it runs."""
    platforms = ctx.fragments.platform
    if platforms.platform == platforms.host_platform:
        return None
    return {kind: constraint_of(ctx, kind) for kind in _CONSTRAINTS} | {"name": str(platforms.platform).lstrip("@")}
