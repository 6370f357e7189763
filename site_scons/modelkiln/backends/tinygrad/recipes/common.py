"""The base class of the recipes for models, warps and captures."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from modelkiln.backends.tinygrad.constants import MACHINE_CODE, STORED_CALLS
from modelkiln.backends.tinygrad.recipes import bounded_wait, device_checks, jobs
from modelkiln.backends.tinygrad.recipes.host import Host, find_host
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.backends.tinygrad.recipes.tuning import Tuning
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.budget import Figures
from modelkiln.core.freshness import base_key
from modelkiln.core.hidden import variables_for_a_job
from modelkiln.core.job import MEGABYTE, Job, Json, Result, Runtime, Task
from modelkiln.core.key import Key, option_facts
from modelkiln.core.outputs import staged_others
from modelkiln.core.receipt import Check, Receipt
from modelkiln.core.recipe import Recipe, Resolved
from modelkiln.core.samples import WITHHELD
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace
from modelkiln.toolchain.cpu import native_level

CONTAINERS = ("plain", "frames", "arena")
ABIS = ("dict", "jit")
# A larger job gets the GPU to itself, as the memory budget knows only the host's.
LARGEST_SHARING_JOB = 512 * MEGABYTE
_MAY_SHARE = (jobs.Compile, jobs.CompileTwin, jobs.Verify)


@dataclass(frozen=True, kw_only=True)
class TinygradResolved(Resolved):
    host: Host
    spec: jobs.Spec
    # The expected peak of a job, in bytes.
    memory: int
    tuning: Tuning | None = None
    # True when a qcom-ir3 artifact is checked on a real Adreno.
    on_device: bool = False


@dataclass(frozen=True, kw_only=True)
class TinygradRecipe(Recipe[TinygradResolved]):
    backend = "tinygrad"
    # The libraries whose versions go in the key.
    libraries: ClassVar[tuple[str, ...]] = ("numpy",)
    # Another kind of artifact that is compiled in the same way, and so has the same cached kernels.
    shares_kernels_with: ClassVar[str] = ""

    target: Target
    container: str = "plain"
    # What the pickle holds: a dict, or a bare TinyJit.
    abi: str = "dict"
    retargetable: bool = False
    # The file and the function with which the check loads the artifact.
    loader: tuple[Path, str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "container", str(self.container).lower())
        if self.container not in CONTAINERS:
            raise KilnError(
                f'there is no container "{self.container}"', f"Choose from {', '.join(CONTAINERS)}.", self.output
            )
        object.__setattr__(self, "abi", str(self.abi).lower())
        if self.abi not in ABIS:
            raise KilnError(f'there is no abi "{self.abi}"', f"Choose from {', '.join(ABIS)}.", self.output)
        if not isinstance(self.retargetable, bool):
            raise KilnError(f"retargetable is {self.retargetable!r}", "Give True or False.", self.output)
        if self.retargetable and (self.target.bounded_wait is not None or self.target.name == "cpu-hcq"):
            cause = "host programs that are compiled at load cannot be rewritten, for cpu-hcq or a bounded wait"
            raise KilnError(cause, "Leave out retargetable, or bound the waits with load's deadline=.", self.output)

    @abstractmethod
    def options(self) -> Mapping[str, Any]:
        """The user's options, as JSON data with no paths. Each that is not None goes in the key."""

    @abstractmethod
    def spec(self, session: Session) -> jobs.Spec:
        """What the workers compile and check."""

    def sources(self, session: Session) -> Mapping[str, Path]:
        return {}

    def memory(self, session: Session) -> int:
        return 400 * MEGABYTE

    def import_roots(self) -> Mapping[str, Path]:
        """The folders of the user's code, by key tag."""
        return self.check_roots()

    def check_roots(self) -> Mapping[str, Path]:
        """Those of the import roots whose code only the check runs."""
        return {"loader": self.loader[0].parent} if self.loader else {}

    def keep_arguments(self, session: Session) -> None:
        """Save on this machine what `as_stored` leaves out."""

    @property
    def device(self) -> str | None:
        return None if self.target.device == "CPU" or self.target.is_stand_in else self.target.device

    @property
    def shares_device(self) -> bool:
        # Users' scripts may time kernels too.
        return self.device == "CUDA" and self.kind != "capture" and not self.target.runs_scripts and not self._is_timed

    @property
    def _is_timed(self) -> bool:
        """Whether a setting makes the compile choose kernels by timing them."""
        return any(self.target.all_settings.get(name, "0") != "0" for name in ("BEAM", "JITBEAM", "NOLOCALS"))

    def portable_facts(self) -> dict[str, str]:
        """The part of the key that the recipe alone decides, the same on any machine."""
        options = {**self.options(), "container": self.container, "driver": self.target.driver or "builtin"}
        options |= {"abi": None if self.abi == "dict" else self.abi, "retargetable": self.retargetable or None}
        options["loader"] = self.loader and f"{self.loader[0].name}:{self.loader[1]}"
        return option_facts({**options, "bounded_wait": self.target.bounded_wait})

    def resolve(self, session: Session) -> TinygradResolved:
        self.keep_arguments(session)
        sources, host = self.sources(session), find_host(self.target, session)
        facts = {**self.portable_facts(), **host.facts, **host.interpreter.facts(*self.libraries), **host.tree.facts}
        roots = {**host.runtime.roots, **(users := self.import_roots())}
        facts |= host.interpreter.search_path_fact([*users.values(), host.tree.folder]) if users else {}
        return TinygradResolved(facts, sources, roots, host=host, spec=self.spec(session), memory=self.memory(session))

    def compile(self, resolved: TinygradResolved, work: Workspace) -> Json:
        details = {"target": self.target.name, **self._compile(resolved, work)}
        details |= native_level(resolved.facts.get("hardware CPU", ""))
        if self.target.bounded_wait is not None:
            task = jobs.Harden(work.artifact, display_path(self.output), self.target.device, self.target.bounded_wait)
            details["bounded_wait"] = bounded_wait.harden_staged(work, resolved.host.runtime, task)
        return details

    def verify(self, resolved: TinygradResolved, work: Workspace, details: Json) -> Sequence[Check]:
        return self._check_artifact(resolved, work, details)

    def _check_artifact(self, resolved: TinygradResolved, work: Workspace, details: Json) -> Sequence[Check]:
        """Run the new file, once a subclass's `verify` has prepared what it is compared with."""
        stand_in, cross_cpu = self.target.is_stand_in and not resolved.on_device, resolved.host.cross_cpu
        # The tree behind a script may be too different for any warm-up of ours.
        warm_up = None if self.target.runs_scripts else jobs.WarmUp("tinygrad")
        task = jobs.Verify(resolved.spec, work.artifact, stand_in, cross_cpu, self.loader, self._staged(work))
        checks = work.run(self._job(resolved, task, warm_up, work.session))
        if stand_in:
            checks = device_checks.on_the_host(checks)
        elif cross_cpu:
            checks = device_checks.with_host_kernels(checks, cross_cpu)
        if "bounded_wait" in details:
            checks.append(bounded_wait.check_staged(work, resolved.host.runtime, details["bounded_wait"]))
        return checks

    def measure(self, artifact: Path, receipt: Receipt, work: Workspace) -> Figures:
        from modelkiln.backends.tinygrad.recipes.figures import measure

        return measure(artifact, receipt, self.target, "latency" in self.budget, work)

    def recheck(self, receipt: Receipt, work: Workspace) -> Sequence[Check]:
        host = find_host(self.target, work.session)
        if self.target.is_stand_in and work.run(Job(host.runtime, jobs.FindAdreno(), device="QCOM")):
            return [self._check_machine_code(receipt, work, host.runtime, "QCOM")]
        if host.cross_cpu:
            return [device_checks.arm_code_not_run(host.cross_cpu)]
        if built_for := receipt.details.get("cross_cpu"):
            return [self._check_machine_code(receipt, work, host.runtime, built_for.partition(",")[0])]
        return super().recheck(receipt, work)

    def _check_machine_code(self, receipt: Receipt, work: Workspace, runtime: Runtime, device: str) -> Check:
        """Run the check that the building machine could not. `device` is "QCOM", or a CPU's architecture."""
        if STORED_CALLS in receipt.companions:
            task = jobs.CheckStoredCalls(work.artifact, device)
            return work.run(Job(runtime, task, device=device if device == "QCOM" else None))
        if WITHHELD in receipt.details:
            note = f"its {STORED_CALLS} file holds samples, and was not shipped; ship it with --share-samples"
            return Check(MACHINE_CODE, "not run", note)
        details = {name: value for name, value in receipt.details.items() if name != "bounded_wait"}
        checks = self.verify(replace(self.resolve(work.session), on_device=True), work, details)
        return device_checks.on_the_device(checks, device)

    def _staged(self, work: Workspace) -> jobs.Staged:
        staged = [work.artifact, *staged_others(self, work)]
        return jobs.Staged([self.output, *self.other_outputs], staged, self.chunk_size)

    def _kernel_scope(self, host: Host) -> str:
        kind = self.shares_kernels_with or self.kind
        return Key({"recipe kind": kind, **host.facts, **host.interpreter.facts(), **host.tree.facts}).digest

    def _compile_warm_up(self, resolved: TinygradResolved, session: Session) -> jobs.WarmUp:
        return jobs.WarmUp("tinygrad")

    def _compile_task(self, resolved: TinygradResolved, artifact: Path) -> jobs.Compile:
        host, tuning = resolved.host, resolved.tuning.section if resolved.tuning else None
        scope, stand_in = self._kernel_scope(host), self.target.is_stand_in
        task = jobs.Compile(resolved.spec, artifact, self.container, scope, tuning, stand_in, host.cross_cpu)
        return replace(task, retargetable=self.retargetable)

    def _compile(self, resolved: TinygradResolved, work: Workspace) -> Json:
        metadata_file = next(iter(staged_others(self, work)), None)
        task = replace(self._compile_task(resolved, work.artifact), abi=self.abi, metadata_file=metadata_file)
        task = replace(task, base_key=base_key(self, resolved, work.session).digest)
        warm_up = self._compile_warm_up(resolved, work.session)
        compiled = work.run(self._job(resolved, self._writing(task, work), warm_up, work.session))
        work.cost["kernels"] = {"generated": compiled.generated_kernels, "reused": compiled.reused_kernels}
        return compiled.details

    def _writing(self, task: jobs.Compile, work: Workspace) -> Task[jobs.Compiled]:
        """The task that compiles, and then writes this kind of file."""
        return task

    def _job(
        self, resolved: TinygradResolved, task: Task[Result], warm_up: jobs.WarmUp | None, session: Session
    ) -> Job[Result]:
        runtime = replace(resolved.host.runtime, preload=warm_up)
        unused = {} if task.runs_users_checks else self.check_roots()
        roots = {tag: root for tag, root in self.import_roots().items() if tag not in unused}
        is_small = isinstance(task, _MAY_SHARE) and resolved.memory <= LARGEST_SHARING_JOB
        job = Job(runtime, task, resolved.memory, self.device, roots, shares_device=self.shares_device and is_small)
        return self._for_users_code(job, resolved.host, session) if roots else job

    def _for_users_code(self, job: Job[Result], host: Host, session: Session) -> Job[Result]:
        """The job with the build's variables, and with a log of what native code and other programs open."""
        from modelkiln.toolchain.open_log import preloading

        runtime = replace(job.runtime, environment={**job.runtime.environment, **preloading(host.interpreter, session)})
        return replace(job, runtime=runtime, variables=variables_for_a_job(session))
