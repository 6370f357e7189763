"""A TensorRT plan as a recipe."""

import dataclasses
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from modelkiln.backends.tensorrt.recipes import jobs
from modelkiln.backends.tensorrt.recipes.check_files import with_files_as_built
from modelkiln.backends.tensorrt.recipes.host import Host
from modelkiln.backends.tensorrt.recipes.pins import Pins
from modelkiln.backends.tensorrt.recipes.points import LOADER, check_names
from modelkiln.backends.tensorrt.recipes.preflight import OVERLAY, Preflight
from modelkiln.backends.tensorrt.recipes.profiles import Profile, read_profiles
from modelkiln.backends.tensorrt.recipes.settings import LOG_LEVELS, Hook, Settings, choice, listed, switch
from modelkiln.backends.tensorrt.runtime import deployed
from modelkiln.backends.tensorrt.runtime.packages import PACKAGES, RTX
from modelkiln.backends.tensorrt.runtime.plugins import Plugin, plugin_folders, plugin_kind, plugin_name
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path, is_inside, without_home
from modelkiln.base.quantities import checked_tolerance
from modelkiln.core import freshness
from modelkiln.core.job import MEGABYTE, Job, Json, Result, Task
from modelkiln.core.key import option_facts
from modelkiln.core.memo import Watch
from modelkiln.core.pipeline import summary
from modelkiln.core.receipt import NEEDS_HARDWARE, WAIVED, Check, Receipt
from modelkiln.core.recipe import Recipe, Resolved
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace
from modelkiln.onnx.accuracy import (
    Metrics,
    Samples,
    check_sources,
    checked_metrics,
    metric_fact,
    metric_roots,
    sample_bytes,
)
from modelkiln.onnx.interface import checked_outputs

MANIFEST_SUFFIX, INT8_SUFFIX, RECORDED_SUFFIX = ".export-manifest", ".int8.onnx", ".expected.npz"
LOG_SUFFIX, FAILED_LOG_SUFFIX = ".log", ".failed.log"
_GPU = "CUDA"


@dataclass(frozen=True, kw_only=True)
class PlanResolved(Resolved):
    host: Host
    tensorrt: jobs.Installation


@dataclass(frozen=True, kw_only=True)
class PlanRecipe(Recipe[PlanResolved]):
    kind = "plan"
    backend = "tensorrt"

    onnx: Path
    profiles: Sequence[Profile] = ()
    settings: Settings = field(default_factory=Settings)
    plugins: Sequence[Plugin] = ()
    pins: Pins = field(default_factory=Pins)
    strict: bool = False
    package: str | None = None
    python: Path | str | None = None
    library_overlay: Sequence[str] = ()
    preflight: Sequence[Preflight] = ()
    sample: Samples = None
    reference: Path | None = None
    metric: Metrics = ()
    # An expected-outputs file, which takes the oracle's place.
    expected: Path | None = None
    rtol: float | None = None
    atol: float | None = None
    outputs: Sequence[str] = ()
    checked: bool = True
    config_hook: Hook | None = None
    loader: Hook | None = None
    log_level: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        normalized = {
            "profiles": tuple(read_profiles(self.profiles or ())),
            "metric": checked_metrics(self.metric, self.reference, bool(self.sample or self.expected)),
            "outputs": checked_outputs(self.outputs),
            "plugins": tuple(dict.fromkeys(self.plugins)),
            "strict": switch("strict", self.strict),
            "checked": switch("verify", self.checked),
            "log_level": choice("log_level", self.log_level, LOG_LEVELS),
            "package": choice("tensorrt_package", self.package, PACKAGES),
            "library_overlay": tuple(str(PurePosixPath(folder)) for folder in listed(self.library_overlay)),
        }
        for name, value in normalized.items():
            object.__setattr__(self, name, value)
        if self.expected and self.settings.precision == "int8":
            fix = "Leave out expected= (--expected), or record it for a model that is already quantized"
            raise KilnError("int8 quantizes with onnxruntime, so it cannot go with expected=", fix)
        if self.expected == Path(f"{self.output}{RECORDED_SUFFIX}"):
            raise KilnError("has the name of the plan's own copy, which a build may delete", "Rename it", self.expected)
        if self.expected and (self.sample or self.reference):
            raise KilnError("with expected=, no oracle runs a sample or a reference", "Give them when you record it")
        if self.settings.precision == "int8" and not self.sample:
            raise KilnError("int8 needs real inputs, to find each layer's range", "Give them with sample= (--sample)")
        for plugin in self.plugins:
            plugin_kind(plugin)
        for folder in self.library_overlay:
            if not (is_inside(folder) or os.path.isabs(folder)):
                raise KilnError(
                    f'the overlay folder "{folder}" is not under site-packages',
                    'Write "nvidia/cudnn/lib", or an absolute path',
                )
        for name in ("rtol", "atol"):
            checked_tolerance(name, getattr(self, name))

    @property
    def device(self) -> str | None:
        return _GPU if self.package == "tensorrt" else None

    def resolve(self, session: Session) -> PlanResolved:
        sources = self._sources(session)
        self.pins.check_files(self.onnx, session)
        host = Host(self.python, self.library_overlay, self.settings.tf32_override, session)
        host.check_overlay()
        tensorrt = host.tensorrt(self.package)
        package, version = tensorrt.package, tensorrt.version
        self.pins.check_version(package, version)
        facts = {
            **self._option_facts(),
            **host.interpreter.facts("numpy", "onnx", "onnxruntime"),
            **host.overlay_facts(),
            **{f"library plugin {name}": host.module_sha256(name) for name in self.plugins if isinstance(name, str)},
            f"toolchain {package}": version,
            **{f"toolchain {Path(path).name}": f"{size} bytes" for path, size in tensorrt.libraries.items()},
        }
        # tensorrt-rtx builds the same plan on any machine, unless told to build for this one.
        if package != RTX or "current" in self.settings.compute_capabilities:
            if (gpu := host.gpu()["gpu"]) is None:
                raise KilnError(
                    f"{package} {version} builds for the GPU that is present, and {host.gpu()['reason']}",
                    "Build on the GPU that will run the plan, or with tensorrt-rtx for named compute capabilities",
                )
            facts["hardware GPU"] = f"{gpu['name']} {gpu['capability']}"
        if self.pins.min_gpu_memory:
            self.pins.check_gpu(host.gpu()["gpu"])
        return PlanResolved(facts, sources, self._import_roots(), host=host, tensorrt=tensorrt)

    def before_obtaining(self, resolved: PlanResolved, work: Workspace) -> None:
        if self.strict and chunks.exists(self.output):
            reasons = summary(tuple(freshness.assess(self, work.session).reasons))
            raise KilnError(
                f"exists with no matching receipt ({reasons}), and strict mode overwrites nothing", "Move or delete it"
            )
        if self.preflight:
            checks = [self._with_overlay(check, work.session) for check in self.preflight]
            work.run(Job(resolved.host.runtime(), jobs.RunPreflight(checks), memory=0))

    def _with_overlay(self, check: Preflight, session: Session) -> Preflight:
        environment = dict(check.environment)
        if (folders := environment.pop(OVERLAY, None)) is not None:
            host = Host(self.python, list(filter(None, folders.split(os.pathsep))), None, session)
            host.check_overlay()
            environment.setdefault("LD_LIBRARY_PATH", host.runtime().environment.get("LD_LIBRARY_PATH", ""))
        return dataclasses.replace(check, environment=environment)

    def compile(self, resolved: PlanResolved, work: Workspace) -> Json:
        package, hashes = (
            resolved.tensorrt.package,
            {role: work.session.sha256(p) for role, p in resolved.sources.items()},
        )
        log, failed_log = work.companion(LOG_SUFFIX), Path(f"{self.output}{FAILED_LOG_SUFFIX}")
        logging = (log, self.log_level) if self.log_level else None
        spec = self._spec(package, work)
        task = jobs.BuildPlan(spec, self.profiles, self.config_hook, self.checked, logging, self.expected)
        try:
            built = work.run(
                dataclasses.replace(self._job(resolved.host, work, task), device=None if package == RTX else _GPU)
            )
        except KilnError:
            if log.exists() and not work.interrupted:
                shutil.move(log, failed_log)
                work.session.report(f"{display_path(self.output)}: TensorRT's log is in {display_path(failed_log)}")
            raise
        failed_log.unlink(missing_ok=True)
        if log.exists():  # it is shipped with the plan
            log.write_text(without_home(log.read_text(errors="replace")))
        work.cost.update(built.cost)
        for warning in built.details["warnings"]:
            work.session.report(f"{display_path(self.output)}: {package} warns: {warning}")
        compared_roles = self.pins.compared_with_manifest(self.onnx)
        if manifest := self.pins.export_manifest:
            copy = work.companion(MANIFEST_SUFFIX + ".json" * (manifest.suffix.lower() == ".json"))
            chunks.joined_sha256(manifest, copy_to=copy)
            if not compared_roles:
                work.session.report(f"{display_path(manifest)}: copied but not compared, as it gives no onnx_sha256")
        plugins = [
            {
                "name": plugin_name(plugin),
                "kind": plugin_kind(plugin),
                "sha256": hashes.get(f"plugin {number}") or resolved.facts[f"library plugin {plugin}"],
                "creators": creators,
            }
            for number, (plugin, creators) in enumerate(zip(self.plugins, built.creators, strict=True))
        ]
        return {
            "package": package,
            "version": resolved.tensorrt.version,
            "settings": dataclasses.asdict(self.settings),
            "environment": resolved.host.environment,
            "sha256": hashes,
            "compared_with_manifest": compared_roles,
            "plugins": plugins,
            **built.details,
            "warnings": without_home(built.details["warnings"]),
        }

    def verify(self, resolved: PlanResolved, work: Workspace, details: Json) -> Sequence[Check]:
        earlier, no_gpu = details.pop("checks"), details.pop("no_gpu")
        if not self.checked or (no_gpu and not self.plugins):  # a new process could check nothing
            names = [*check_names(details, bool(self.sample)), *[LOADER] * bool(self.loader)]
            note, gap = (no_gpu, NEEDS_HARDWARE) if self.checked else ("verify=False", WAIVED)
            return [*earlier, *(Check(name, "not run", note, gap=gap) for name in names)]
        checks = self._checks(resolved.host, work, self._spec(resolved.tensorrt.package, work), details)
        if failed := [check for check in checks if check.status == "failed"]:
            raise KilnError(
                f"at {failed[0].name}, {failed[0].note}", "Build at a higher precision, or widen rtol and atol"
            )
        return [*earlier, *checks]

    def recheck(self, receipt: Receipt, work: Workspace) -> Sequence[Check]:
        """Check a deployed plan. Outputs are compared only if its recording or the ONNX file is there too."""
        here, host, spec, no_onnx = self.deployed(receipt, work)
        if self.expected and RECORDED_SUFFIX not in receipt.companions:  # It holds samples, and so was not shipped.
            copy = deployed.Built(receipt, self.output, work.session.sha256).find("expected", self.expected)
            spec = dataclasses.replace(spec, recorded=copy)
        checks = here._checks(host, work, spec, receipt.details, no_onnx)
        if self.loader and not here.loader:
            checks.append(Check(LOADER, "not run", f"{self.loader[0].name} is not here as it was at the build"))
        return checks

    def bench(self, receipt: Receipt, work: Workspace, seconds: float, sample: Path | None) -> Json:
        here, host, spec, no_onnx = self.deployed(receipt, work)
        task = jobs.MeasurePlan(dataclasses.replace(spec, sample=sample), receipt.details, no_onnx, seconds)
        report = work.run(dataclasses.replace(here._job(host, work, task), is_timing=True))
        return {"host": host.interpreter.facts(), **report}

    def deployed(self, receipt: Receipt, work: Workspace) -> tuple["PlanRecipe", Host, jobs.PlanSpec, str]:
        """Refuse a machine that cannot load the plan. Return the recipe with its files as they lie here, the
        machine, what a worker needs, and why there is no ONNX file if there is none."""
        if isinstance(self.python, Path) and not self.python.exists():
            raise KilnError(f"there is no Python at {display_path(self.python)}", "Name this machine's with --python")
        built = deployed.Built(receipt, self.output, work.session.sha256)
        host = Host(self.python, self.library_overlay, built.tf32_override, work.session)
        tensorrt = host.tensorrt(built.package, loads_only=True)
        built.check_tensorrt(tensorrt.package, tensorrt.version)
        if gpu := host.gpu()["gpu"]:
            built.check_gpu(gpu)
            self.pins.check_gpu(gpu)
        onnx, no_onnx = built.find_onnx(self.onnx)
        loader = self.loader and built.find(LOADER, self.loader[0])
        here = dataclasses.replace(
            self,
            plugins=built.find_plugins(self.plugins, host.module_sha256),
            config_hook=None,
            loader=(loader, self.loader[1]) if loader and self.loader else None,
        )
        spec = dataclasses.replace(here._spec(built.package, work), onnx=onnx)
        return here, host, with_files_as_built(spec, built, receipt, self.output.parent, work.session), no_onnx

    def _checks(
        self, host: Host, work: Workspace, spec: jobs.PlanSpec, details: Json, no_onnx: str = ""
    ) -> list[Check]:
        checks = work.run(self._job(host, work, jobs.CheckPlan(spec, details, no_onnx, self.sample is not None)))
        if self.loader:
            checks.append(work.run(self._job(host, work, jobs.CheckLoader(spec, details, no_onnx, self.loader))))
        return checks

    def _spec(self, package: str, work: Workspace) -> jobs.PlanSpec:
        plugins, links = [(plugin_kind(plugin), str(plugin)) for plugin in self.plugins], work.scratch / "links"
        checking = (self.sample, self.rtol, self.atol, self.outputs, self.reference, self.metric)
        quantized = work.companion(INT8_SUFFIX) if self.settings.precision == "int8" else None
        beside = quantized, work.companion(RECORDED_SUFFIX) if self.expected else None
        return jobs.PlanSpec(package, work.artifact, self.onnx, self.settings, plugins, links, *checking, *beside)

    def _job(self, host: Host, work: Workspace, task: Task[Result]) -> Job[Result]:
        (links := work.scratch / "links").mkdir(exist_ok=True)
        copies = 12 if self.settings.precision == "int8" else 6
        memory = 600 * MEGABYTE + copies * _weight_bytes(self.onnx, work) + 2 * sample_bytes(self.sample)
        return Job(host.runtime(links), task, memory, _GPU, self._import_roots())

    def _import_roots(self) -> Mapping[str, Path]:
        """The folders of Python plugins and hooks. What those import or read goes in the key."""
        roots = {f"plugins{number or ''}": folder for number, folder in enumerate(plugin_folders(self.plugins))}
        for name, (path, _) in self._hooks().items():
            if path.parent not in roots.values():
                roots[name] = path.parent
        return roots | {tag: root for tag, root in metric_roots(self.metric).items() if root not in roots.values()}

    def _hooks(self) -> dict[str, Hook]:
        return {name: hook for name, hook in (("config_hook", self.config_hook), (LOADER, self.loader)) if hook}

    def _option_facts(self) -> dict[str, str]:
        options = {**dataclasses.asdict(self.settings), "rtol": self.rtol, "atol": self.atol, "outputs": self.outputs}
        options["metric"] = metric_fact(self.metric)
        options |= {"log_level": self.log_level, "verify": None if self.checked else "false"}
        options |= {name: f"{path.name}:{function}" for name, (path, function) in self._hooks().items()}
        options["io_formats"] = tuple(self.settings.io_formats.items())  # the order of patterns counts
        options |= {
            f"profile {number} {name}": str(span)
            for number, profile in enumerate(self.profiles)
            for name, span in profile.items()
        }
        options |= {f"plugin {number}": plugin_name(plugin) for number, plugin in enumerate(self.plugins)}
        return option_facts({name: value for name, value in options.items() if value is not False and value != ()})

    def _sources(self, session: Session) -> dict[str, Path]:
        return {
            **{role: path for role, (path, _) in self.pins.pinned_files(self.onnx).items()},
            **{f"data {name}": self.onnx.parent / name for name in survey(self.onnx, session)["external_files"]},
            **{f"plugin {number}": plugin for number, plugin in enumerate(self.plugins) if isinstance(plugin, Path)},
            **{name: path for name, (path, _) in self._hooks().items()},
            **({"expected": self.expected} if self.expected else {}),
            **check_sources(self.sample, self.reference, self.metric, session),
        }


def _weight_bytes(onnx: Path, work: Workspace) -> int:
    if work.artifact.exists():
        return work.artifact.stat().st_size
    return int(survey(onnx, work.session)["weight_bytes"])


def survey(onnx: Path, session: Session) -> Json:
    def compute(watch: Watch) -> Json:
        from modelkiln.onnx.preflight import scan

        for part in chunks.parts(onnx):
            watch(part)
        model = scan(onnx, display_path(onnx))
        for name in model.external_files:
            for part in chunks.parts(onnx.parent / name):
                watch(part)
        return {"external_files": model.external_files, "weight_bytes": model.weight_bytes}

    return session.remember(f"plan survey {chunks.parts(onnx)}", compute)
