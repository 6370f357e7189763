"""Turn a plan's bytes into an engine. This has run only against a fake that is held to NVIDIA's bindings."""

from pathlib import Path
from typing import Any

from modelkiln.backends.tensorrt.runtime.api import Api
from modelkiln.backends.tensorrt.runtime.packages import LEAN
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json

_DIAGNOSES = {
    "VERSION_MISMATCH": "it was built by another version",
    "UNSUPPORTED_CC": "it was not built for this compute capability",
    "OLD_CUDA_DRIVER": "the CUDA driver is too old",
    "OLD_CUDA_RUNTIME": "the CUDA runtime is too old",
    "INSUFFICIENT_GPU_MEMORY": "the GPU has too little memory",
    "MALFORMED_ENGINE": "its header is malformed",
    "CUDA_ERROR": "CUDA is not installed correctly",
}

# An engine uses its runtime and its logger for as long as it lives, and Python cannot tell when that ends.
_in_use: list[Any] = []


class CannotRunError(KilnError):
    """This machine lacks something that the plan needs. It says nothing against the plan."""


def deserialize(api: Api, plan: bytes, settings: Json, where: str) -> Any:
    """`settings` are those in the receipt's details."""
    runtime = api.trt.Runtime(api.logger)
    if api.is_rtx:
        _check_header(api, runtime, plan, where)
    if settings["version_compatible"]:
        runtime.engine_host_code_allowed = True  # such a plan carries its own runtime
    if settings.get("dla_core") is not None:
        runtime.DLA_core = settings["dla_core"]
    _in_use.append((runtime, api))
    return api.require(runtime.deserialize_cuda_engine(plan), "cannot deserialize it")


def _check_header(api: Api, runtime: Any, plan: bytes, where: str) -> None:
    """Ask tensorrt-rtx whether the plan covers this GPU."""
    validity, bits = runtime.get_engine_validity(plan)
    if validity == api.trt.EngineValidity.INVALID:
        flags = api.trt.EngineInvalidityDiagnostics.__members__
        found = [name for name, flag in flags.items() if int(bits) & int(flag)]
        cause = " and ".join(_DIAGNOSES.get(name, name) for name in found) or api.cause()
        raise (KilnError if "MALFORMED_ENGINE" in found else CannotRunError)(f"it will not load {where}: {cause}")


def refit(api: Api, engine: Any, onnx: Path) -> None:
    """Give a stripped plan its weights."""
    if api.package == LEAN:
        raise CannotRunError(f"{LEAN} has no ONNX parser, which a stripped plan needs", "Install tensorrt")
    refitter = api.trt.Refitter(engine, api.logger)
    parser = api.trt.OnnxParserRefitter(refitter, api.logger)
    api.require(parser.refit_from_file(str(onnx)), "cannot read the weights to refit it")
    api.require(refitter.refit_cuda_engine(), "cannot refit it")
