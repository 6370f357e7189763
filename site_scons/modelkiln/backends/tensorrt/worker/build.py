"""Parse, configure and build one plan."""

import contextlib
import importlib.util
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from modelkiln.backends.tensorrt.recipes import jobs
from modelkiln.backends.tensorrt.recipes.profiles import read_profiles
from modelkiln.backends.tensorrt.recipes.settings import Settings
from modelkiln.backends.tensorrt.runtime.api import Api
from modelkiln.backends.tensorrt.runtime.cuda import present_gpu
from modelkiln.backends.tensorrt.runtime.plugin_loading import load_plugins
from modelkiln.backends.tensorrt.worker.binding import bind
from modelkiln.backends.tensorrt.worker.configure import add_profiles, configure, is_strongly_typed, uses_fp16_flag
from modelkiln.backends.tensorrt.worker.hooks import call
from modelkiln.backends.tensorrt.worker.network import Network, parsable_path, unbuildable
from modelkiln.backends.tensorrt.worker.timing import TimingCache
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.job import Json
from modelkiln.core.receipt import Check
from modelkiln.onnx.graph import Model
from modelkiln.onnx.interface import Interface
from modelkiln.onnx.preflight import scan
from modelkiln.workers.process import context

_MOST_WARNINGS = 20


def build_plan(task: jobs.BuildPlan) -> jobs.BuiltPlan:
    spec = task.spec
    assert spec.onnx is not None
    api = Api(spec.package)
    if task.log:
        api.keep_log(open(task.log[0], "w", encoding="utf-8"), task.log[1])  # noqa: SIM115
    gpu, no_gpu = present_gpu()
    api.link_plain_names(spec.links)
    creators = load_plugins(api, spec.plugins)
    settings, onnx = spec.settings, spec.onnx
    model = scan(onnx, display_path(onnx), Interface(spec.outputs))
    try:
        builder = api.trt.Builder(api.logger)
    except TypeError:  # how the bindings say that the library returned no builder
        raise KilnError(f"{api} cannot start its builder: {api.cause()}") from None
    config = configure(api, builder, settings, gpu)
    # tensorrt-rtx times no kernels while it builds, and its timing cache does nothing.
    timings = TimingCache(api, config, gpu, context.blob_cache) if gpu and not api.is_rtx else None

    by_flag, strongly_typed = uses_fp16_flag(api, settings), is_strongly_typed(api, settings)
    converts = settings.precision == "fp16" and not by_flag
    quantized: Json = {}
    try:
        if spec.quantized:
            path, quantized = spec.quantized, {"quantized": _quantize(model, spec)}
        else:
            path = _converted(api, model, onnx, settings) if converts else parsable_path(model, onnx)
        network = Network(api, builder, scan(path) if quantized else model, path, strongly_typed)
        network.set_formats(api, settings, strongly_typed)
        profiles = bind(read_profiles(task.profiles), network.inputs)
        add_profiles(api, builder, config, profiles, network.inputs)
        if task.config_hook:
            call("config_hook", task.config_hook, builder, network.definition, config)
        details: Json = {**network.describe(), "profiles": [_named_points(profile) for profile in profiles]}
        if task.expected:
            from modelkiln.backends.tensorrt.worker.recorded import take_recording

            details |= take_recording(model, task, details)
        checks = _check_conversion(model, path, spec, details) if converts and task.checked else []
        checks += _check_quantization(model, spec, details) if quantized and task.checked else []
    except KilnError as error:
        raise error.about(onnx) from None

    config.progress_monitor = monitor = _progress_monitor(api)
    started = time.monotonic()
    plan = builder.build_serialized_network(network.definition, config)
    del monitor  # held until here, as TensorRT keeps no reference of its own
    if not spec.sample:
        _refuse_impossible_shapes(api)
    if plan is None:
        cause = api.cause()
        raise KilnError(f"{api} cannot build it: {cause}.{unbuildable(model, cause) or _advice(cause, settings, gpu)}")
    cost = {"builder_seconds": round(time.monotonic() - started, 2), "timings_reused": bool(timings and timings.reused)}
    with open(spec.artifact, "wb") as file:
        file.write(plan)
    if timings:
        timings.save()
    usual = "int8 by quantization" if quantized else "ONNX types"
    details |= {
        **quantized,
        "gpu": gpu,
        "no_gpu": no_gpu,
        "precision": "fp16 by builder flag" if by_flag else "fp16 by conversion" if converts else usual,
        "warnings": list(dict.fromkeys(api.warnings))[:_MOST_WARNINGS],
        "checks": checks,
    }
    return jobs.BuiltPlan(details, cost, creators)


def _named_points(profile: Any) -> Json:
    return {name: span._asdict() for name, span in profile.items()}


def _converted(api: Api, model: Model, onnx: Path, settings: Settings) -> Path:
    if settings.strip_weights or settings.refit:
        raise KilnError(
            f"{api} gets fp16 from a converted graph, whose weights could not be refitted from this file",
            "Export the model in fp16, and drop the precision option",
        )
    try:
        from modelkiln.backends.tensorrt.worker.half import convert
    except ImportError as error:
        raise KilnError(
            f"{api} gets fp16 from a converted graph, and this interpreter lacks {error.name} to convert it",
            "Install onnx and onnxruntime there, or export the model in fp16",
        ) from None
    context.progress("converting to fp16")
    path = Path(tempfile.mkdtemp(), "fp16.onnx")
    convert(model, onnx.parent, settings.keep_fp32, path)
    return path


def _quantize(model: Model, spec: jobs.PlanSpec) -> dict[str, int]:
    assert spec.onnx is not None and spec.quantized is not None
    if missing := [name for name in ("numpy", "onnx", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise KilnError(
            f"this interpreter lacks {' and '.join(missing)}, to quantize it",
            "Install onnx and onnxruntime there, or give a quantized model",
        )
    from modelkiln.oracles.samples import load_samples
    from modelkiln.oracles.to_int8 import TENSORRT, quantize

    context.progress("quantizing to int8")
    return quantize(model, spec.onnx, load_samples(spec.sample, model), spec.quantized, TENSORRT)


def _check_quantization(model: Model, spec: jobs.PlanSpec, details: Json) -> list[Check]:
    from modelkiln.backends.tensorrt.worker.compare import Comparison

    check = Comparison(model, spec, details).of_quantized()
    if check.status == "failed":
        raise KilnError(f"in int8, {check.note}", "Build at a higher precision, or give a looser metric")
    return [check]


class _Found(Exception):
    """Ends a comparison that was run only for its inputs."""


def _check_conversion(model: Model, converted: Path, spec: jobs.PlanSpec, details: Json) -> list[Check]:
    from modelkiln.backends.tensorrt.worker.compare import Comparison
    from modelkiln.backends.tensorrt.worker.half import first_overflow, force_rounding

    comparison = Comparison(model, spec, details)
    check = comparison.of_converted(converted, force_rounding)
    if check.status == "failed":
        overflows: list[str | None] = []

        def look(inputs: Any) -> Any:
            overflows.append(first_overflow(converted, inputs))
            raise _Found

        with contextlib.suppress(_Found):
            comparison.at(comparison.points[-1] if spec.sample else comparison.usual_point, look, "")
        if node := next(filter(None, overflows), None):
            raise KilnError(
                f"in fp16, {node} overflows, and {check.note}",
                "Name it in keep_fp32, with the nodes that read its value",
            )
        raise KilnError(f"in fp16, {check.note}", "Name the sensitive nodes or operators in keep_fp32, or widen rtol")
    return [check]


def _refuse_impossible_shapes(api: Api) -> None:
    """Refuse a profile at which the model cannot run. TensorRT only warns about it."""
    for warning in api.warnings:
        if found := re.search(r"Profile k(\w+) values are not self-consistent\.?\s*(.*)", warning):
            raise KilnError(
                f"the model cannot run at a profile's {found[1].lower()}: {found[2]}",
                "Narrow the range, or give a sample if the inputs never reach that end together",
            )


def _advice(cause: str, settings: Settings, gpu: Json | None) -> str:
    if "IOptimizationProfile" in cause:
        return " Give that dimension the same range in every input."
    if gpu is None and (settings.refit or settings.strip_weights):
        return " A refittable or stripped plan needs a GPU to build."
    return ""


def _progress_monitor(api: Api) -> Any:
    steps: dict[str, int] = {}

    class Monitor(api.trt.IProgressMonitor):  # type: ignore[misc, name-defined]
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            steps[phase_name] = num_steps
            context.progress(phase_name)

        def step_complete(self, phase_name: str, step: int) -> bool:
            context.progress(f"{phase_name}, step {step + 1} of {steps.get(phase_name)}")
            return True  # on Ctrl-C the build ends this process, which need not wait for a step

        def phase_finish(self, phase_name: str) -> None:
            steps.pop(phase_name, None)

    return Monitor()
