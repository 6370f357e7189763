"""Tests which of the optimizations that use tinygrad's internals work on a compiler tree.

A verdict holds while the files that its tests read have the same code, in any checkout.
"""

import json
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from modelkiln.backends.tinygrad.internals.contract import COSTS, NEEDS
from modelkiln.backends.tinygrad.recipes import jobs, tested_tree
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes
from modelkiln.base.paths import display_path
from modelkiln.core.code_digest import code_digest, counts_by_code
from modelkiln.core.job import OWN_CODE, Job, Runtime
from modelkiln.core.key import Key
from modelkiln.core.memo import Watch
from modelkiln.core.session import Session
from modelkiln.toolchain.compiler_tree import TAG, CompilerTree

_SECONDS = 120
# For each set of settings: this many trees, or branches of one.
_MOST_VERDICTS = 16


class Verdict(NamedTuple):
    # The files that the tests read, named as in a key.
    names: list[str]
    # Their digests, by bytes and by code.
    digests: list[str]
    # Each optimization that does not work, with the reason.
    off: dict[str, str]


def failing_optimizations(
    tree: CompilerTree, runtime: Runtime, device: str | None, facts: Mapping[str, str], session: Session
) -> dict[str, str]:
    """Each optimization that does not work on this tree, with the reason. `facts` are the settings and the tools."""
    if runtime.environment.get("PORTABLE", "0") != "0":
        return dict.fromkeys(COSTS, "PORTABLE is set")
    listing = sha256_bytes("\n".join(tree.names).encode())
    name, kind = f"{Key(facts).digest} {listing}", "GPU" if device else "CPU"

    def compute(watch: Watch) -> dict[str, str]:
        known = [Verdict(*each) for each in json.loads(session.blob_cache.get("probes", name) or "[]")]
        tested = Verdict(tested_tree.names(tree, kind), tested_tree.DIGESTS[kind], {})
        for index, digest_of in enumerate((bytes_digest, code_only_digest)):
            for verdict in (*known, tested):
                if digest_of(files_named(verdict.names, tree, watch), session) == verdict.digests[index]:
                    return verdict.off
        where = display_path(tree.folder)
        session.report(f"{where}: new tinygrad code or settings, so testing which optimizations work")
        # A warm server cannot tell that the tree has changed since it started, so the digest is in its runtime.
        whole = bytes_digest(files_named(tested_tree.names(tree, "GPU"), tree), session)
        environment = {**runtime.environment, "MODELKILN_PROBED": whole}
        off = (prober := Prober(replace(runtime, environment=environment), device, session)).failures()
        files = files_named(sorted(prober.reads), tree, watch)
        digests = [bytes_digest(files, session), code_only_digest(files, session)]
        if prober.is_conclusive and all(session.memo.sha256(files[each]) == prober.reads[each] for each in files):
            verdicts = [Verdict(list(files), digests, off), *known][:_MOST_VERDICTS]
            session.blob_cache.put("probes", name, json.dumps(verdicts).encode())
        else:
            watch(None)
        return off

    return session.remember(f"optimizations off {tree.folder} {name}", compute)


def files_named(names: Collection[str], tree: CompilerTree, watch: Watch | None = None) -> dict[str, Path]:
    roots = {TAG: tree.folder, "modelkiln": OWN_CODE}
    files = {name: roots[tag] / relative for name in names for tag, relative in [name.split(" ", 1)]}
    if watch:
        for path in files.values():
            watch(path)
    return files


def bytes_digest(files: Mapping[str, Path], session: Session) -> str:
    return Key({name: session.memo.sha256(path) or "" for name, path in files.items()}).digest


def code_only_digest(files: Mapping[str, Path], session: Session) -> str:
    def digest(name: str, path: Path) -> str:
        if not counts_by_code(name) or not path.is_file():
            return session.memo.sha256(path) or ""
        return code_digest(path.read_bytes(), session.blob_cache)

    return Key({name: digest(name, path) for name, path in files.items()}).digest


class Prober:
    """Builds two small artifacts with some optimizations on, and checks them in another process."""

    def __init__(self, runtime: Runtime, device: str | None, session: Session) -> None:
        self._runtime, self._device, self._session = replace(runtime, preload=jobs.WarmUp("tinygrad")), device, session
        # False after a failure that may be the machine's and not the tree's.
        self.is_conclusive = True
        # The files of the tree and of modelkiln that the tests have read, with their hashes.
        self.reads: dict[str, str | None] = {}

    def failures(self) -> dict[str, str]:
        """Test all optimizations at once. Only after a fault that names no cause are they tested one by one."""
        off = dict[str, str]()
        while (outcome := self._trial([name for name in COSTS if name not in off])).blamed:
            off = _with_dependents(off | dict(outcome.blamed))
        if not outcome.fault:
            return off
        on = list[str]()
        for name in COSTS:
            if name not in off and (fault := self._trial([*on, name]).fault):
                off = _with_dependents(off | {name: fault})
            on += [] if name in off else [name]
        if not on and self._trial((), artifacts=1).fault:
            self.is_conclusive = False  # nothing runs, and the build will say why
        return off

    def _trial(self, on: Collection[str], artifacts: int = 2) -> jobs.Probed:
        off = [name for name in COSTS if name not in on]
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
            files = [Path(folder, f"{index}.pkl") for index in range(artifacts)]
            for task in (jobs.Probe(off, files, index) for index in (*range(artifacts), None)):
                try:
                    outcome = self._session.run(Job(self._runtime, task, device=self._device, timeout=_SECONDS))
                except KilnError as error:
                    self.is_conclusive = False
                    return jobs.Probed(error.cause, {}, {})
                self.reads |= {n: seen for n, seen in outcome.reads.items() if n.startswith((f"{TAG} ", "modelkiln "))}
                if outcome.fault:
                    break
        return outcome


def _with_dependents(off: Mapping[str, str]) -> dict[str, str]:
    """`off` and the optimizations that need one of those, in the order of `COSTS`."""
    needs = {name: f"it needs {needed}" for name in NEEDS for needed in reversed(NEEDS[name]) if needed in off}
    return {name: reason for name in COSTS if (reason := off.get(name) or needs.get(name))}
