"""The recipe of a C library. It is a model's recipe with another last step, and another way to call the result."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelkiln.backends.c.interface import library_name, require_free_in_libc
from modelkiln.backends.c.recipes import jobs
from modelkiln.backends.tinygrad.constants import STORED_CALLS
from modelkiln.backends.tinygrad.internals.contract import LINKING
from modelkiln.backends.tinygrad.recipes import device_checks, figures
from modelkiln.backends.tinygrad.recipes.common import TinygradResolved
from modelkiln.backends.tinygrad.recipes.host import find_host
from modelkiln.backends.tinygrad.recipes.jobs import Compile, Compiled, ModelSpec, WarmUp
from modelkiln.backends.tinygrad.recipes.model import ModelRecipe
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.budget import Figures
from modelkiln.core.job import Job, Json, Task
from modelkiln.core.outputs import staged_others
from modelkiln.core.receipt import Check, Receipt, read_receipt
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace
from modelkiln.toolchain.cpu import this_machine


def archive_path(given: Path) -> Path:
    """`out/libnet.a`, for `out/net`, `out/net.h` or that file itself."""
    if given.name.startswith("lib") and given.suffix == ".a":
        return given
    return given.with_name(f"lib{given.stem if given.suffix in ('.a', '.h') else given.name}.a")


def header_path(archive: Path) -> Path:
    return archive.with_name(f"{archive.stem.removeprefix('lib')}.h")


def unpaired_files(path: Path, receipt: Receipt) -> Iterator[KilnError]:
    """Report a library or a header that is not beside the other file of its build."""
    archive = archive_path(path)
    other = header_path(archive) if path == archive else archive
    with contextlib.suppress(KilnError):
        if read_receipt(other).base_key == receipt.base_key:
            return
    yield KilnError(f"{other.name} is missing, or comes from another build", "Ship the two files together.", path)


def cpu_target(target: Target) -> Target:
    """The CPU, with a project's tools. Its settings for another device are left out."""
    settings = target.settings if target.name == "cpu" else {}
    return replace(target, name="cpu", settings=settings, driver=None, bounded_wait=None)


@dataclass(frozen=True, kw_only=True)
class LibraryRecipe(ModelRecipe):
    kind = "library"
    backend = "c"
    shares_kernels_with = ModelRecipe.kind

    def __post_init__(self) -> None:
        super().__post_init__()
        library_name(self._stem)
        if self.target.device != "CPU":
            raise KilnError(f"a library runs on a CPU, not on {self.target.device}", "Leave out the setting DEV.")

    @property
    def _stem(self) -> str:
        return self.output.stem.removeprefix("lib")

    @property
    def other_outputs(self) -> tuple[Path, ...]:
        return (header_path(self.output),)

    def options(self) -> Mapping[str, Any]:
        return {**super().options(), "name": library_name(self._stem)}

    def portable_facts(self) -> dict[str, str]:
        about_pickles = ("option container", "option driver")
        return {name: fact for name, fact in super().portable_facts().items() if name not in about_pickles}

    def resolve(self, session: Session) -> TinygradResolved:
        if sys.platform != "linux" or this_machine() not in ("x86_64", "arm64"):
            raise KilnError("libraries are built on and for Linux, on x86-64 or arm64", "Build it in a container.")
        resolved = super().resolve(session)
        if LINKING in resolved.host.off:
            raise KilnError(
                f"a library needs internals that this tinygrad tree lacks ({resolved.host.off[LINKING]})",
                "It runs with no tinygrad, so any tree of 2026 can build it: give one as MODELKILN_COMPILER_TREE.",
            )
        return resolved

    def before_obtaining(self, resolved: TinygradResolved, work: Workspace) -> None:
        require_free_in_libc(library_name(self._stem))

    def _writing(self, task: Compile, work: Workspace) -> Task[Compiled]:
        return jobs.CompileLibrary(task, library_name(self._stem), *staged_others(self, work))

    def _check_artifact(self, resolved: TinygradResolved, work: Workspace, details: Json) -> Sequence[Check]:
        assert isinstance(resolved.spec, ModelSpec)
        files, cross_cpu = self._files(work.artifact, details, work), resolved.host.cross_cpu
        for_host = replace(files, library=work.scratch / jobs.HOST_LIBRARY, machine=this_machine())
        task = jobs.VerifyLibrary(for_host if cross_cpu else files, resolved.spec, work.artifact if cross_cpu else None)
        checks = work.run(self._job(resolved, task, WarmUp("tinygrad"), work.session))
        if not cross_cpu:
            return checks
        *checks, not_run = device_checks.with_host_kernels(checks, cross_cpu)
        if resolved.spec.variant_number + 1 < len(files.interfaces):
            return checks  # the last variant completes the stored calls
        has_calls = work.companion(STORED_CALLS).exists()
        task_there = self._job(resolved, jobs.CheckStoredCalls(files), WarmUp("tinygrad"), work.session)
        return [*checks, (has_calls and work.run(task_there)) or not_run]

    def recheck(self, receipt: Receipt, work: Workspace) -> Sequence[Check]:
        if not (cross_cpu := receipt.details.get("cross_cpu")) or STORED_CALLS not in receipt.companions:
            return super().recheck(receipt, work)
        task = jobs.CheckStoredCalls(self._files(work.artifact, receipt.details, work))
        check = work.run(Job(find_host(self.target, work.session).runtime, task))
        return [check or device_checks.arm_code_not_run(cross_cpu)]

    def measure(self, artifact: Path, receipt: Receipt, work: Workspace) -> Figures:
        measured: Figures = {"memory": receipt.details["instance_bytes"] + receipt.details["shared_bytes"]}
        if "latency" in self.budget and not (host := find_host(self.target, work.session)).cross_cpu:
            task = jobs.TimeLibrary(self._files(artifact, receipt.details, work), figures.SECONDS)
            measured["latency"] = work.run(Job(host.runtime, task, device="CPU", is_timing=True))
        return measured

    def _files(self, library: Path, details: Json, work: Workspace) -> jobs.Files:
        """The library with its header: the new one during a build, and afterwards the published one."""
        (header,) = staged_others(self, work)
        if not header.exists():
            (header,) = self.other_outputs
            if not header.is_file() or [work.session.sha256(header)] != details["other_outputs"]:
                raise KilnError(f"its header {display_path(header)} is missing or changed", "Build or copy both again.")
        interfaces = [each["interface"] for each in details.get("variants", {"": details}).values()]
        return jobs.Files(library, header, interfaces, details.get("cross_cpu", this_machine()).split(",")[0])
