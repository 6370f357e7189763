"""Applies settings to a builder configuration. TensorRT ignores some in silence, so each is read back."""

from collections.abc import Sequence
from typing import Any

from modelkiln.backends.tensorrt.recipes.profiles import Profile
from modelkiln.backends.tensorrt.recipes.settings import Settings
from modelkiln.backends.tensorrt.runtime.api import Api
from modelkiln.backends.tensorrt.worker.binding import NetworkInput
from modelkiln.base.errors import KilnError


def uses_fp16_flag(api: Api, settings: Settings) -> bool:
    """Whether fp16 comes from the builder flag. With keep_fp32, the graph is converted instead."""
    return settings.precision == "fp16" and not settings.keep_fp32 and hasattr(api.trt.BuilderFlag, "FP16")


def is_strongly_typed(api: Api, settings: Settings) -> bool:
    if settings.weak_typing and not hasattr(api.trt.BuilderFlag, "FP16"):
        raise KilnError(f"{api} has no weak typing", "Drop weak_typing, or use tensorrt 10")
    return not (settings.weak_typing or uses_fp16_flag(api, settings))


def configure(api: Api, builder: Any, settings: Settings, gpu: dict[str, Any] | None) -> Any:
    trt, config = api.trt, builder.create_builder_config()
    if api.is_rtx and (settings.version_compatible or settings.hardware_compatibility):
        raise KilnError(
            f"{api} has no version or hardware compatibility",
            "Drop the option and list compute_capabilities, or build with tensorrt",
        )
    flags = {
        "TF32": settings.tf32,
        "VERSION_COMPATIBLE": settings.version_compatible,
        "STRIP_PLAN": settings.strip_weights,
        "REFIT": settings.refit,
        "SPARSE_WEIGHTS": settings.sparsity,
        "GPU_FALLBACK": settings.gpu_fallback,
        "REFIT_IDENTICAL": settings.strip_weights and not settings.refit,
    }
    if uses_fp16_flag(api, settings):
        flags["FP16"] = True
    for name, wanted in flags.items():
        flag = getattr(trt.BuilderFlag, name)
        if config.get_flag(flag) != wanted:
            (config.set_flag if wanted else config.clear_flag)(flag)
            _confirm(api, f"the flag {name}", config.get_flag(flag) == wanted)

    if settings.workspace is not None:
        pool = trt.MemoryPoolType.WORKSPACE
        config.set_memory_pool_limit(pool, settings.workspace)
        _confirm(api, "workspace", config.get_memory_pool_limit(pool) == settings.workspace)
    attributes = {"max_aux_streams": settings.aux_streams, "builder_optimization_level": settings.optimization_level}
    if level := settings.hardware_compatibility:
        _confirm(api, f"hardware_compatibility {level}", hasattr(trt.HardwareCompatibilityLevel, level.upper()))
        attributes["hardware_compatibility_level"] = getattr(trt.HardwareCompatibilityLevel, level.upper())
    if settings.dla_core is not None:
        if settings.dla_core >= (cores := 0 if api.is_rtx else builder.num_DLA_cores):
            raise KilnError(f"dla_core is {settings.dla_core}, but {api} finds {cores} here", "Build on the Jetson")
        attributes |= {"default_device_type": trt.DeviceType.DLA, "DLA_core": settings.dla_core}
    if settings.tactic_sources:
        added, removed = (
            api.mask("TacticSource", [word[1:] for word in settings.tactic_sources if word[0] == sign]) for sign in "+-"
        )
        sources = config.get_tactic_sources() & ~removed | added
        _confirm(api, "tactic_sources", config.set_tactic_sources(sources) and config.get_tactic_sources() == sources)
    for attribute, value in attributes.items():
        if value is not None:
            setattr(config, attribute, value)
            _confirm(api, attribute, getattr(config, attribute) == value)
    _set_capabilities(api, config, settings.compute_capabilities, gpu)
    return config


def add_profiles(api: Api, builder: Any, config: Any, profiles: list[Profile], inputs: list[NetworkInput]) -> None:
    shape_inputs = {each.name for each in inputs if each.is_shape}
    for number, ranges in enumerate(profiles):
        profile = builder.create_optimization_profile()
        for name, span in ranges.items():
            try:
                (profile.set_shape_input if name in shape_inputs else profile.set_shape)(name, *span)
            except (ValueError, RuntimeError, TypeError):
                raise KilnError(f'{api} refuses the range {span} of input "{name}": {api.cause()}') from None
        api.require(config.add_optimization_profile(profile) >= 0, f"refuses profile {number}")


def _confirm(api: Api, what: str, taken: bool) -> None:
    if not taken:
        raise KilnError(f"{api} does not accept {what}", "Drop that option, or use another version")


def _set_capabilities(api: Api, config: Any, capabilities: Sequence[str], gpu: dict[str, Any] | None) -> None:
    if not api.is_rtx:
        if gpu and (others := set(capabilities) - {"current", gpu["capability"]}):
            raise KilnError(
                f"{api} builds only for the GPU that is present ({gpu['name']}, {gpu['capability']}), not for compute "
                f"capability {min(others)}",
                "Build on such a GPU, or with tensorrt-rtx",
            )
        return
    members = api.trt.ComputeCapability.__members__
    known = {f"{name[2:-1]}.{name[-1]}": members[name] for name in members if name.startswith("SM")}
    if gpu:
        known["current"] = members["CURRENT"]
    if capabilities:
        config.num_compute_capabilities = len(capabilities)
    for index, capability in enumerate(capabilities):
        if capability not in known:
            raise KilnError(
                f"{api} cannot build for compute capability {capability}", f"Choose from: {', '.join(known)}"
            )
        api.require(config.set_compute_capability(known[capability], index), f"refuses capability {capability}")
