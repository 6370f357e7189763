"""Tests which of the optimizations that use tinygrad's internals work on a compiler tree."""

import json
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from modelkiln.backends.tinygrad.internals.contract import COSTS, NEEDS
from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes
from modelkiln.base.paths import display_path
from modelkiln.core.code_digest import code_digest
from modelkiln.core.job import Job, Runtime
from modelkiln.core.key import Key
from modelkiln.core.memo import Watch
from modelkiln.core.session import Session
from modelkiln.toolchain.compiler_tree import CompilerTree

# tinygrad 0.14.0, by its bytes and by its code. The tests run the probes on it, so that no build has to.
TESTED_TREE = (
    "03f712566f7d40087f8576150875ea3a933cb210160c008df9776caa76c9d0aa",
    "d810e506808cc5476a6f3b1c2326c4139d7a075de9ee37a660a1649dc5a8ce83",
)
_SECONDS = 120
_BACKEND = Path(__file__).absolute().parent.parent


def failing_optimizations(
    tree: CompilerTree, runtime: Runtime, device: str | None, facts: Mapping[str, str], session: Session
) -> dict[str, str]:
    """Each optimization that does not work on this tree, with the reason. `facts` are the settings and the tools."""
    if runtime.environment.get("PORTABLE", "0") != "0":
        return dict.fromkeys(COSTS, "PORTABLE is set")
    scope = Key(facts).digest

    def compute(watch: Watch) -> dict[str, str]:
        for path in (sources := source_files(tree)).values():
            watch(path)
        if bytes_digest(sources, session) in TESTED_TREE:
            return {}
        if (code := code_only_digest(sources, session)) in TESTED_TREE:
            return {}
        own = [*sorted((_BACKEND / "internals").glob("*.py")), _BACKEND / "worker" / "probe.py", Path(__file__)]
        for path in own:
            watch(path)
        name = f"{scope} {code} {bytes_digest({path.name: path for path in own}, session)}"
        if (stored := session.blob_cache.get("probes", name)) is not None:
            return dict(json.loads(stored))
        session.report(
            f"{display_path(tree.folder)}: new tinygrad code or settings, so testing which optimizations work"
        )
        # A warm server cannot tell that the tree has changed since it started, so the digest is in its runtime.
        prober = Prober(
            replace(runtime, environment={**runtime.environment, "MODELKILN_PROBED": code}), device, session
        )
        off = prober.failures()
        if prober.is_conclusive:
            session.blob_cache.put("probes", name, json.dumps(off).encode())
        else:
            watch(None)
        return off

    names = sha256_bytes("\n".join(tree.names).encode())
    return session.remember(f"optimizations off {tree.folder} {names} {scope}", compute)


def source_files(tree: CompilerTree) -> dict[str, Path]:
    """The tree's code, less its generated bindings, which are most of its bytes."""
    return {name: tree.folder / name for name in tree.names if name.endswith(".py") and "/autogen/" not in name}


def bytes_digest(files: Mapping[str, Path], session: Session) -> str:
    return Key({name: session.memo.sha256(path) or "" for name, path in files.items()}).digest


def code_only_digest(files: Mapping[str, Path], session: Session) -> str:
    return Key({name: code_digest(path.read_bytes(), session.blob_cache) for name, path in files.items()}).digest


class Prober:
    """Builds two small artifacts with some optimizations on, and checks them in another process."""

    def __init__(self, runtime: Runtime, device: str | None, session: Session) -> None:
        self._runtime, self._device, self._session = replace(runtime, preload=jobs.WarmUp("verify")), device, session
        # False after a failure that may be the machine's and not the tree's.
        self.is_conclusive = True

    def failures(self) -> dict[str, str]:
        """Test all optimizations at once, and only after a fault one by one."""
        if not self._fault(COSTS):
            return {}
        on, off = list[str](), dict[str, str]()
        for name in COSTS:
            if fault := f"it needs {NEEDS[name]}" if NEEDS.get(name) in off else self._fault([*on, name]):
                off[name] = fault
            else:
                on.append(name)
        if not on and self._fault((), artifacts=1):
            self.is_conclusive = False  # nothing runs, and the build will say why
        return off

    def _fault(self, on: Collection[str], artifacts: int = 2) -> str | None:
        off = [name for name in COSTS if name not in on]
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
            files = [Path(folder, f"{index}.pkl") for index in range(artifacts)]
            for task in (jobs.Probe(off, files, index) for index in (*range(artifacts), None)):
                try:
                    if fault := self._session.run(Job(self._runtime, task, device=self._device, timeout=_SECONDS)):
                        return fault
                except KilnError as error:
                    self.is_conclusive = False
                    return error.cause
        return None
