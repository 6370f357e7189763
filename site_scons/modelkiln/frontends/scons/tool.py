"""`generate` and `exists`, as SCons asks of a tool."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from SCons.Errors import UserError

from modelkiln.base.errors import KilnError

# Each is a module here, and a function in it that takes the environment first. Imported when first called.
BUILDERS = {
    "TinygradModel": ("builders", "tinygrad_model"),
    "ModelLibrary": ("builders", "model_library"),
    "ExpectedOutputs": ("builders", "expected_outputs"),
    "OnnxFiles": ("onnx_files", "onnx_files"),
    "TinygradWarp": ("builders", "tinygrad_warp"),
    "TinygradCapture": ("builders", "tinygrad_capture"),
    "TinygradScript": ("script", "tinygrad_script"),
    "TinygradTarget": ("environment", "tinygrad_target"),
    "TensorRTPlan": ("builders", "tensorrt_plan"),
    "TensorRTReport": ("plan_report", "tensorrt_report"),
    "HubFiles": ("hub", "hub_files"),
    "ArtifactCheck": ("artifact_check", "artifact_check"),
    "ArtifactPackage": ("package", "artifact_package"),
    "ReleaseBundle": ("release", "release_bundle"),
    "ReleaseIndex": ("release", "release_index"),
}


def generate(env: Any, **variables: Any) -> None:
    env.Replace(**variables)
    for name, (module, function) in BUILDERS.items():
        env.AddMethod(_method(name, module, function), name)


def exists(env: Any) -> bool:
    return True


def _method(name: str, module: str, function_name: str) -> Callable[..., Any]:
    def method(env: Any, *arguments: Any, **keywords: Any) -> Any:
        function = getattr(importlib.import_module(f"modelkiln.frontends.scons.{module}"), function_name)
        # As with any builder, an upper-case keyword overrides a construction variable for this target.
        overrides = {key: keywords.pop(key) for key in list(keywords) if key.isupper()}
        if (required := keywords.pop("require", None)) is not None:
            overrides["MODELKILN_REQUIRE"] = required or "none"
        try:
            return function(env.Override(overrides), *arguments, **keywords)
        except KilnError as error:
            raise UserError(str(error)) from None
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
                raise
            raise UserError(_usage(name, function, error)) from None

    return method


def _usage(name: str, function: Callable[..., Any], error: TypeError) -> str:
    code = function.__code__
    parameters = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    rest = ", then its options by keyword" if code.co_flags & inspect.CO_VARKEYWORDS else ""
    return f"{name}{str(error).removeprefix(function.__name__)}. Its arguments are: {', '.join(parameters)}{rest}."
