"""In a worker that never makes a builder: load a plan as its users will, and compare it with the oracle."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from modelkiln.backends.tensorrt.recipes import jobs
from modelkiln.backends.tensorrt.recipes.points import LOADER, check_names
from modelkiln.backends.tensorrt.runtime.api import Api
from modelkiln.backends.tensorrt.runtime.cuda import Gpu, NoGpuError
from modelkiln.backends.tensorrt.runtime.engine import CannotRunError, deserialize, refit
from modelkiln.backends.tensorrt.runtime.plugin_loading import load_plugins, require_creators
from modelkiln.backends.tensorrt.worker.hooks import call
from modelkiln.backends.tensorrt.worker.network import parsable_path
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.receipt import NEEDS_HARDWARE, NO_ORACLE, Check
from modelkiln.onnx.interface import Interface
from modelkiln.onnx.preflight import scan
from modelkiln.workers.process import context


class _NoOracleError(CannotRunError):
    """The plan runs here, but nothing can give the right outputs."""


def check_plan(task: jobs.CheckPlan) -> list[Check]:
    names = check_names(task.details, task.has_sample)
    checks: list[Check] = []
    reason, gap = "the sample is not on this machine as it was at the build", ""
    try:
        for check in _checks(task):
            checks.append(check)
    except (CannotRunError, NoGpuError) as error:
        reason, gap = error.problem, _gap(error)
    done = {check.name for check in checks}
    checks += [Check(name, "not run", reason, gap=gap) for name in names if name not in done]
    return checks


def check_loader(task: jobs.CheckLoader) -> Check:
    """Load the plan with the application's own function, and nothing else: it must load the plugins itself."""
    try:
        (gpu := Gpu()).start()
        engine = call("loader", task.loader, str(task.spec.artifact))
        if not hasattr(engine, "create_execution_context"):
            raise KilnError(f"the loader returns {type(engine).__name__}", "Return TensorRT's engine")
        api = Api(task.spec.package, loads_only=True)
        where = f"through {task.loader[0].name}:{task.loader[1]}"
        first = next(_comparisons(task, api, gpu, engine, new_context(api, engine), where))
    except (CannotRunError, NoGpuError) as error:
        return Check(LOADER, "not run", error.problem, gap=_gap(error))
    return replace(first, name=LOADER)


def _gap(error: KilnError) -> str:
    return NO_ORACLE if isinstance(error, _NoOracleError) else NEEDS_HARDWARE


def with_plugins(spec: jobs.PlanSpec) -> Api:
    api = Api(spec.package, loads_only=True)
    api.link_plain_names(spec.links)
    load_plugins(api, spec.plugins)
    return api


def add_weights(api: Api, engine: Any, task: jobs.UsePlan[Any]) -> None:
    if task.spec.settings.strip_weights:
        if (onnx := task.spec.onnx) is None:
            raise CannotRunError(f"a stripped plan needs its weights, and {task.no_onnx}")
        refit(api, engine, parsable_path(scan(onnx, display_path(onnx), Interface(task.spec.outputs)), onnx))


def new_context(api: Api, engine: Any) -> Any:
    return api.require(engine.create_execution_context(), "cannot create an execution context")


def _checks(task: jobs.CheckPlan) -> Iterator[Check]:
    spec = task.spec
    if not spec.plugins:
        Gpu()  # with none, nothing can be checked, so TensorRT need not be loaded
    api = with_plugins(spec)
    if spec.plugins:
        yield Check("plugins", "passed", ", ".join(require_creators(api, task.details["plugins"])))

    gpu = Gpu()
    where = f"on {gpu.describe()['name']} with {api}"
    gpu.start()
    engine = deserialize(api, spec.artifact.read_bytes(), task.details["settings"], where)
    yield Check("deserialize", "passed", where)
    add_weights(api, engine, task)
    execution = new_context(api, engine)
    yield Check("context", "passed", where)
    yield from _comparisons(task, api, gpu, engine, execution, where)


def _comparisons(
    task: jobs.UsePlan[Any], api: Api, gpu: Gpu, engine: Any, execution: Any, where: str
) -> Iterator[Check]:
    spec, is_recorded = task.spec, "recorded" in task.details
    if is_recorded and spec.recorded is None:
        raise CannotRunError("its recorded outputs hold samples, and were not shipped; ship them with --share-samples")
    if not is_recorded and spec.onnx is None:
        raise CannotRunError(task.no_onnx)
    try:
        from modelkiln.backends.tensorrt.worker.compare import Comparison
        from modelkiln.backends.tensorrt.worker.execute import Executor
        from modelkiln.backends.tensorrt.worker.recorded import RecordedComparison
    except ImportError as error:
        raise _NoOracleError(f"this interpreter lacks {error.name}") from None
    comparison: Comparison | RecordedComparison
    if spec.onnx and not is_recorded:
        comparison = Comparison(scan(spec.onnx, display_path(spec.onnx), Interface(spec.outputs)), spec, task.details)
    else:
        comparison = RecordedComparison(spec, task.details)
    executor = Executor(api, gpu, engine, execution, spec.settings)
    for point in comparison.points:
        context.progress(point.name)
        executor.select(point.profile)
        yield comparison.at(point, executor.run, where)
    yield from comparison.accuracy
