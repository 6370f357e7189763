"""The recipe of an expected-outputs file. It needs an oracle, and neither a target nor tinygrad."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.recipes import footprint, jobs, model_options
from modelkiln.backends.tinygrad.recipes.model import constants_fact, largest_survey
from modelkiln.backends.tinygrad.recipes.variants import variant_shapes
from modelkiln.base.paths import display_path
from modelkiln.core.job import Job, Json, Result, Runtime, Task
from modelkiln.core.key import option_facts
from modelkiln.core.receipt import Check
from modelkiln.core.recipe import Recipe, Resolved
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace
from modelkiln.onnx.accuracy import Samples, check_sources, checked_metrics, sample_bytes
from modelkiln.toolchain.interpreter import find_interpreter


@dataclass(frozen=True, kw_only=True)
class ExpectedRecipe(Recipe[Resolved], model_options.InterfaceOptions):
    kind = "expected"
    backend = "oracle"
    made = "recorded"

    source: Path
    shapes: Mapping[str, model_options.Shape] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    sample: Samples = None
    reference: Path | None = None
    python: Path | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "shapes", model_options.checked_shapes(self.shapes))
        object.__setattr__(self, "constants", model_options.checked_constants(self.constants))
        self.check_interface(self.shapes, self.constants)
        checked_metrics((), self.reference, bool(self.sample))

    def resolve(self, session: Session) -> Resolved:
        survey = self._survey(session)
        interpreter = find_interpreter(self.python, session)
        facts = {
            **interpreter.facts("numpy", "onnx", "onnxruntime"),
            "option shapes": json.dumps(self.shapes, sort_keys=True),
            "option constants": constants_fact(self.constants),
            **option_facts(self.interface_options()),
            # The file names its model, for the message that refuses it.
            "option name": self.source.name,
        }
        external = {f"external {name}": self.source.parent / name for name in survey["external"]}
        sources = {"onnx": self.source, **external, **check_sources(self.sample, self.reference, (), session)}
        return Resolved(facts, sources | self.camera_sources())

    def compile(self, resolved: Resolved, work: Workspace) -> Json:
        first, *_ = self._run(work, jobs.RecordExpected)
        return first

    def verify(self, resolved: Resolved, work: Workspace, details: Json) -> Sequence[Check]:
        self._run(work, lambda spec: jobs.AskOracle(spec, {}, {}))
        return [Check("calls", "passed", f"{details['calls']} of {details['oracle']} read back as they were recorded")]

    def _survey(self, session: Session) -> Json:
        return largest_survey(self, self.source, self.shapes, self.constants, True, session)

    def _run(self, work: Workspace, task: Callable[[jobs.ModelSpec], Task[Result]]) -> list[Result]:
        """Run a task for each variant."""
        survey, interface = self._survey(work.session), self.interface(self.each_shapes(self.shapes)[0])
        python = find_interpreter(self.python, work.session)
        runtime = Runtime(python.executable, python.environment, preload=jobs.WarmUp("onnxruntime"))
        spec = jobs.ModelSpec(
            self.source,
            display_path(self.source),
            self.shapes,
            self.constants,
            self.sample,
            work.artifact,
            reference=self.reference,
            interface=interface,
            preprocess=self.preprocess,
            variants=variant_shapes(self.shapes, self.variants),
        )
        memory = footprint.memory_needed(
            survey["weight_bytes"], survey["input_bytes"], footprint.held_bytes(survey, sample_bytes(self.sample))
        )
        return [work.run(Job(runtime, task(each), memory)) for each in spec.each_variant()]
