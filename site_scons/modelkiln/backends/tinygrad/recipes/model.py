"""The recipe of a model."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.constants import HAS_SAMPLES
from modelkiln.backends.tinygrad.internals.contract import CAPTURE
from modelkiln.backends.tinygrad.recipes import footprint, jobs, model_options
from modelkiln.backends.tinygrad.recipes.bare import first_output_only, metadata_path
from modelkiln.backends.tinygrad.recipes.common import TinygradResolved
from modelkiln.backends.tinygrad.recipes.tree_scripts import ScriptableRecipe
from modelkiln.backends.tinygrad.recipes.tuning import Tuning, checked_budget, checked_precision
from modelkiln.backends.tinygrad.recipes.variants import merged_checks, variant_shapes
from modelkiln.base import chunks
from modelkiln.base.errors import CheckFailed, KilnError, about
from modelkiln.base.files import sha256_bytes, sha256_file
from modelkiln.base.paths import display_path
from modelkiln.base.quantities import checked_tolerance
from modelkiln.core.freshness import base_key
from modelkiln.core.job import Job, Json
from modelkiln.core.memo import Watch
from modelkiln.core.receipt import NO_ORACLE, WAIVED, Check, Receipt
from modelkiln.core.samples import RECORDED_SAMPLES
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
from modelkiln.onnx.interface import Interface

FRONTENDS = ("builtin", "tinygrad")
_LONGEST_SPELLED_CONSTANTS = 200
_QUANTIZED_FILE = "int8.onnx"
# onnxruntime's tools hold about this many more copies of the weights than a compile does.
_QUANTIZER_COPIES = 4


@dataclass(frozen=True, kw_only=True)
class ModelRecipe(ScriptableRecipe, model_options.InterfaceOptions):
    kind = "model"
    # onnx defines some operators; onnxruntime decides whether the artifact may exist.
    libraries = ("numpy", "onnx", "onnxruntime")

    source: Path
    shapes: Mapping[str, model_options.Shape] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    sample: Samples = None
    reference: Path | None = None
    metric: Metrics = ()
    # An expected-outputs file, which takes the oracle's place.
    expected: Path | None = None
    rtol: float | None = None
    atol: float | None = None
    checked: bool = True
    precision: str = "fp32"
    # The file of kernel choices to replay, and the seconds that a search for them may take.
    tuning: Path | None = None
    tune: int | None = None
    # "tinygrad" computes the graph with the compiler tree's own OnnxRunner.
    frontend: str = "builtin"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "shapes", model_options.checked_shapes(self.shapes))
        object.__setattr__(self, "constants", model_options.checked_constants(self.constants))
        self.check_interface(self.shapes, self.constants)
        has_calls = bool(self.sample or self.expected)
        object.__setattr__(self, "metric", checked_metrics(self.metric, self.reference, has_calls))
        if self.reference and self.expected:
            raise KilnError("with expected=, no oracle runs the reference", "Give it when you record that file.")
        for name in ("rtol", "atol"):
            object.__setattr__(self, name, checked_tolerance(name, getattr(self, name)))
        if not isinstance(self.checked, bool):
            raise KilnError(f"verify is {self.checked!r}", "Give True or False.")
        object.__setattr__(self, "precision", checked_precision(self.precision, self.target))
        object.__setattr__(self, "tune", checked_budget(self.tune))
        self._check_frontend()
        if self.tune and self.tuning is None:
            object.__setattr__(self, "tuning", self.output.with_suffix(".tuning"))
        if self.tuning in (self.output, self.source):
            raise KilnError("the tuning file is also the model or the output", "Give it a name of its own.")
        ours = {"shapes": self.shapes, "constants": self.constants, **self.interface_options(), "tuning": self.tuning}
        self._refuse_with_scripts({**ours, "precision": self.precision != "fp32"})
        if self.precision == "int8":
            self._check_int8()
        if self.variants and (self.tuning or self.abi == "jit"):
            other = "tuning" if self.tuning else 'abi="jit"'
            raise KilnError(f"variants cannot go with {other}", "Build one file for each shape, or leave that out.")

    def _check_int8(self) -> None:
        if self.expected:
            raise KilnError(
                "int8 quantizes with onnxruntime, so it cannot go with expected=",
                "Leave out expected= (--expected), or record it for a model that is already quantized.",
            )
        if self.random_inputs:
            raise KilnError("int8 cannot go with random_inputs", "Give a model that is already quantized.")
        if not self.sample:
            raise KilnError(
                "int8 needs samples of the model's inputs, to find each layer's range",
                "Give a folder of them with sample= (--sample).",
            )

    def _check_frontend(self) -> None:
        object.__setattr__(self, "frontend", str(self.frontend).strip().lower())
        if self.frontend not in FRONTENDS:
            raise KilnError(f'there is no frontend "{self.frontend:.40}"', f"Choose from {', '.join(FRONTENDS)}.")
        ours = {"reshape": self.reshape, "random_inputs": self.random_inputs, "fp16": self.precision == "fp16"}
        ours["preprocess"] = bool(self.preprocess)
        if self.frontend == "tinygrad" and (given := [name for name, is_given in ours.items() if is_given]):
            raise KilnError(f"tinygrad's OnnxRunner takes no {given[0]} option", 'Use frontend="builtin".')

    @property
    def other_outputs(self) -> tuple[Path, ...]:
        return (metadata_path(self.output),) if self.abi == "jit" else ()

    def options(self) -> Mapping[str, Any]:
        return {
            "shapes": self.shapes or None,
            "constants": constants_fact(self.constants) if self.constants else None,
            **self.interface_options(),
            "metric": metric_fact(self.metric),
            "rtol": self.rtol,
            "atol": self.atol,
            "precision": None if self.precision == "fp32" else self.precision,
            "frontend": None if self.frontend == "builtin" else self.frontend,
            "verify": None if self.checked else False,
        }

    def sources(self, session: Session) -> Mapping[str, Path]:
        external = {f"external {name}": self.source.parent / name for name in self._survey(session)["external"]}
        tuning = None if self.tune and self.tuning and not self.tuning.exists() else self.tuning
        optional = {"expected": self.expected, "tuning": tuning}
        external |= check_sources(self.sample, self.reference, self.metric, session) | self.camera_sources()
        return {"onnx": self.source, **external, **{role: path for role, path in optional.items() if path}}

    def check_roots(self) -> Mapping[str, Path]:
        return {**super().check_roots(), **metric_roots(self.metric)}

    def resolve(self, session: Session) -> TinygradResolved:
        resolved = super().resolve(session)
        file = None if CAPTURE in resolved.host.off else self.tuning
        tuning = Tuning.find(file, self.tune, self.target, resolved.facts) if file else None
        unfinished = f"its search of {self.tune} s is not finished" if tuning and tuning.is_unfinished else ""
        unused = ("library onnxruntime",) if self.expected else ()
        facts = {name: value for name, value in resolved.facts.items() if not name.startswith(unused)}
        return replace(resolved, facts=facts, tuning=tuning, unfinished=unfinished)

    def spec(self, session: Session) -> jobs.ModelSpec:
        is_exact = self.target.all_settings.get("FLOAT16", "0") == "0" and self.precision in ("fp32", "int8")
        interface = self.interface(self.each_shapes(self.shapes)[0])
        return jobs.ModelSpec(
            self.source,
            display_path(self.source),
            self.shapes,
            self.constants,
            self.sample,
            self.expected,
            self.rtol,
            self.atol,
            precision="float32" if is_exact else "float16",
            arithmetic=self.precision,
            reference=self.reference,
            metric=self.metric,
            frontend=self.frontend,
            preprocess=self.preprocess,
            memory_ceiling=footprint.memory_ceiling(session.variables),
            interface=first_output_only(interface, self.source, session) if self.abi == "jit" else interface,
            variants=variant_shapes(self.shapes, self.variants),
        ).each_variant()[0]

    def memory(self, session: Session) -> int:
        survey = self._survey(session)
        return footprint.memory_needed(survey["weight_bytes"], survey["input_bytes"], self._held_bytes(survey))

    def _held_bytes(self, survey: Json) -> int:
        return footprint.held_bytes(survey, sample_bytes(self.sample))

    def script_command(self, output: str, source: str) -> list[str]:
        container = [] if self.container == "plain" else ["--out-of-band"]
        container += ["--retargetable"] if self.retargetable else []
        return ["compile_onnx.py", source, output, *container, "--benchmark-runs", "1"]

    def update_sources(self, resolved: TinygradResolved, work: Workspace) -> bool:
        """Search for faster kernels. The artifact is then built from the tuning file, as in any other checkout."""
        tuning, cpu = resolved.tuning, resolved.host.cross_cpu
        if not tuning or not tuning.budget or (cpu and not tuning.is_unfinished):
            return False
        if cpu:
            raise KilnError(f"tune= times kernels, and this machine cannot run {cpu} code", "Tune on the device.")
        self._refuse_early(resolved, work)
        task = jobs.Search(_spec_of(self._quantized(resolved, work)), self._kernel_scope(resolved.host), tuning)
        job = self._job(resolved, task, self._compile_warm_up(resolved, work.session), work.session)
        if summary := work.run(
            replace(job, device=self.target.device, timeout=2 * tuning.budget + 3600, is_timing=True)
        ):
            work.session.report(f"{display_path(tuning.file)}: written; {summary}")
        return True

    def compile(self, resolved: TinygradResolved, work: Workspace) -> Json:
        self._refuse_early(resolved, work)
        file, is_int8 = work.scratch / _QUANTIZED_FILE, self.precision == "int8"
        details = work.run(self._quantizing(resolved, file, work.session)) if is_int8 else {}
        details |= super().compile(self._quantized(resolved, work), work)
        for remark in resolved.tuning.remarks(details["tuning"]) if resolved.tuning else ():
            work.session.report(f"{display_path(self.output)}: {remark}.")
        return details

    def _quantized(self, resolved: TinygradResolved, work: Workspace) -> TinygradResolved:
        """With int8, the quantized file takes the source's place, and the source becomes its reference."""
        if self.precision != "int8":
            return resolved
        if not (file := work.scratch / _QUANTIZED_FILE).exists():
            work.run(self._quantizing(resolved, file, work.session))
        return _with_spec(resolved, source=file, reference=self.reference or self.source)

    def _quantizing(self, resolved: TinygradResolved, file: Path, session: Session) -> Job[Json]:
        runtime = replace(resolved.host.runtime, preload=jobs.WarmUp("onnxruntime"))
        memory = resolved.memory + _QUANTIZER_COPIES * self._survey(session)["weight_bytes"]
        return Job(runtime, jobs.Quantize(_spec_of(resolved), file), memory)

    def _refuse_early(self, resolved: TinygradResolved, work: Workspace) -> None:
        """Refuse a model that is too large, or a wrong `expected` file, before any time is spent."""
        survey, ceiling = self._survey(work.session), footprint.memory_ceiling(work.session.variables)
        with about(self.source):
            copies = 2 if self.chunk_size else 1
            footprint.require_room(
                survey["weight_bytes"], survey["input_bytes"], ceiling, work.folder, copies, self._held_bytes(survey)
            )
        if self.expected and self.checked:
            self._take_expected(resolved, work)

    def passes(self, session: Session) -> str:
        """The model's graph after each of the compiler's passes, as text."""
        if self.target.runs_scripts or self.frontend != "builtin":
            raise KilnError("only our own compiler has passes", "Leave out --driver and --frontend.")
        import tempfile

        resolved = self.resolve(session)
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
            if self.precision == "int8":
                session.run(self._quantizing(resolved, file := Path(folder, _QUANTIZED_FILE), session))
                resolved = _with_spec(resolved, source=file)
            task = jobs.PrintPasses(_spec_of(resolved), self.target.is_stand_in)
            return session.run(self._job(resolved, task, self._compile_warm_up(resolved, session), session))

    def verify(self, resolved: TinygradResolved, work: Workspace, details: Json) -> Sequence[Check]:
        if not self.checked:
            return [Check("outputs", "not run", "the check was turned off", gap=WAIVED)]
        can_quantize = "library onnx" in resolved.facts and any("library onnxruntime" in f for f in resolved.facts)
        if self.precision == "int8" and not can_quantize:
            return [Check("outputs", "not run", "quantizing it again needs onnx and onnxruntime", gap=NO_ORACLE)]
        resolved, twin, checks = self._quantized(resolved, work), None, dict[str, Sequence[Check]]()
        for spec in _spec_of(resolved).each_variant():
            own, holdable = replace(resolved, spec=spec), self._prepare_oracle(resolved, spec, work, details)
            if holdable and self._can_have_twin(own):
                # Only the first variant's kernels are listed, and so can be compared with the twin's.
                twin = (
                    replace(twin, runs_the_same_kernels=False)
                    if twin
                    else self.compile_twin(own, work, details, holdable)
                )
                own = _with_spec(own, twin=twin)
            checks[spec.variant] = super().verify(own, work, details)
        return merged_checks(checks) if self.variants else checks[""]

    def _prepare_oracle(
        self, resolved: TinygradResolved, spec: jobs.ModelSpec, work: Workspace, details: Json
    ) -> Sequence[str]:
        """Leave the expected outputs for the check. Returns the quantizers that a twin can expose."""
        if self.expected:
            self._take_expected(resolved, work)
            details |= {RECORDED_SAMPLES: True} if (work.scratch / HAS_SAMPLES).exists() else {}
            return ()
        # The oracle has a process of its own, so that the weights are never in memory twice.
        own, ports = replace(resolved, spec=spec), details["variants"][spec.variant] if self.variants else details
        asked = self._ask_oracle(own, work, ports, onnxruntime_only=True)
        return (asked if asked.has_outputs else self._ask_oracle(own, work, ports, onnxruntime_only=False)).holdable

    def _can_have_twin(self, resolved: TinygradResolved) -> bool:
        """Only our compiler returns values from inside a graph, and a search by timing would run all over again."""
        settings = self.target.all_settings
        is_searched = any(settings.get(name, "0") != "0" for name in ("BEAM", "JITBEAM"))
        return self.frontend == "builtin" and not (self.target.runs_scripts or is_searched or resolved.on_device)

    def compile_twin(
        self, resolved: TinygradResolved, work: Workspace, details: Json, names: Sequence[str]
    ) -> jobs.Twin | None:
        """Compile the model again, so that it also returns the named integers. `details` are the artifact's."""
        file = work.scratch / "twin" / "twin.pkl"
        task = self._compile_task(_with_spec(resolved, exposed=names), file)
        task = replace(task, base_key=f"twin of {base_key(self, resolved, work.session).digest}")
        warm_up = self._compile_warm_up(resolved, work.session)
        try:
            twin = work.run(self._job(resolved, jobs.CompileTwin(task), warm_up, work.session)).details
        except KilnError as error:
            if work.interrupted:
                raise
            work.session.report(f"{display_path(self.output)}: cannot be checked layer by layer: {error.cause}.")
            return None
        was_compiled_here = "kernels" in work.cost  # not so in `modelkiln verify`
        is_same = was_compiled_here and not self._is_timed and shares_its_kernels(details, twin)
        return jobs.Twin(file, bool(resolved.host.cross_cpu), is_same)

    def recheck(self, receipt: Receipt, work: Workspace) -> Sequence[Check]:
        if not self.checked:
            return replace(self, checked=True).recheck(receipt, work)
        try:
            return super().recheck(receipt, work)
        except CheckFailed:
            file = work.scratch / _QUANTIZED_FILE
            if not file.exists() or sha256_file(file) == receipt.details["quantized_sha256"]:
                raise
        return [Check("outputs", "not run", "this machine quantizes the model differently from the one that built it")]

    def _take_expected(self, resolved: TinygradResolved, work: Workspace) -> None:
        for spec in self.spec(work.session).each_variant():
            if not (work.scratch / spec.expectation_file).exists():
                work.run(Job(resolved.host.runtime, jobs.AskOracle(spec, {}, {})))

    def _ask_oracle(
        self, resolved: TinygradResolved, work: Workspace, details: Json, onnxruntime_only: bool
    ) -> jobs.Asked:
        inputs, outputs = ({port["name"]: port["shape"] for port in details[side]} for side in ("inputs", "outputs"))
        outputs = {name: shape for name, shape in outputs.items() if name not in details.get("counts_of", ())}
        task = jobs.AskOracle(_spec_of(resolved), inputs, outputs, onnxruntime_only)
        warm_up = jobs.WarmUp("onnxruntime" if onnxruntime_only else "any oracle")
        return work.run(Job(replace(resolved.host.runtime, preload=warm_up), task, resolved.memory))

    def _compile_warm_up(self, resolved: TinygradResolved, session: Session) -> jobs.WarmUp:
        needs_onnx = self._survey(session)["expands"] and "library onnx" in resolved.facts
        return jobs.WarmUp("tinygrad and onnx" if needs_onnx else "tinygrad")

    def _survey(self, session: Session) -> Json:
        return largest_survey(
            self, self.source, self.shapes, self.constants, not self.target.runs_scripts, session, self.frontend
        )


def largest_survey(
    options: model_options.InterfaceOptions,
    source: Path,
    shapes: Mapping[str, Any],
    constants: Mapping[str, Any],
    is_ours: bool,
    session: Session,
    frontend: str = "builtin",
) -> Json:
    """Survey each variant, and return the survey with the largest inputs."""
    surveys = (
        cached_survey(source, own, constants, is_ours, session, options.interface(own), frontend)
        for own in options.each_shapes(shapes)
    )
    return options.with_frames(max(surveys, key=lambda survey: survey["input_bytes"]))


def _spec_of(resolved: TinygradResolved) -> jobs.ModelSpec:
    assert isinstance(resolved.spec, jobs.ModelSpec)
    return resolved.spec


def _with_spec(resolved: TinygradResolved, **changes: Any) -> TinygradResolved:
    return replace(resolved, spec=replace(_spec_of(resolved), **changes))


def cached_survey(
    source: Path,
    shapes: Mapping[str, model_options.Shape],
    constants: Mapping[str, Any],
    is_ours: bool,
    session: Session,
    interface: Interface,
    frontend: str = "builtin",
) -> Json:
    """The preflight, which a build with nothing to do does not repeat. `is_ours` is False if a script compiles."""

    def compute(watch: Watch) -> Json:
        from modelkiln.backends.tinygrad.recipes.admission import survey

        for path in (source, chunks.manifest_path(source), *chunks.parts(source)):
            watch(path)
        return survey(source, shapes, constants, is_ours, watch, interface, frontend != "builtin")

    asked = json.dumps([shapes, sorted(constants), vars(interface), is_ours, frontend], sort_keys=True)
    return session.remember(f"model survey 2 {source} {asked}", compute)


def constants_fact(constants: Mapping[str, Any]) -> str:
    """The constants as text for the key. Long text is hashed."""
    text = json.dumps(constants, sort_keys=True)
    return sha256_bytes(text.encode()) if len(text) > _LONGEST_SPELLED_CONSTANTS else text


def shares_its_kernels(artifact: Json, twin: Json) -> bool:
    """Whether a twin launches all that its artifact does, apart from copies and elementwise kernels.

    A GPU's fusions add some of those. They give the twin's results bit for bit, so any difference is a fault.
    """
    ours, its = (Counter({k["name"]: k["launches"] for k in each.get("kernels", ())}) for each in (artifact, twin))
    return bool(ours) and all(name.startswith(("copy_", "elementwise_", "fold_")) for name in ours - its)
