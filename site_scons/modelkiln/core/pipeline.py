"""recipe -> key -> obtain (cache or compile) -> verify -> publish."""

import contextlib
import dataclasses
import errno
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.files import replacing, sha256_file, stamp, start_writing_back
from modelkiln.base.paths import display_path
from modelkiln.core import budget, failures, freshness, hidden, requirements
from modelkiln.core.freshness import Assessment
from modelkiln.core.outputs import publish_all, refresh_others
from modelkiln.core.overwriting import refuse_even_by_force
from modelkiln.core.receipt import Blob, Receipt, receipt_path, weaknesses
from modelkiln.core.recipe import Recipe, Resolved
from modelkiln.core.session import Session
from modelkiln.core.trust import is_trusted
from modelkiln.core.workspace import SourcesChanged, Workspace, workspace

ATTEMPTS = 3
_MODEL_ENDINGS = (".onnx", ".onnx.chunkmanifest", ".onnx.data", ".onnx_data")


@dataclass(frozen=True)
class Outcome:
    output: Path
    receipt: Receipt
    # "up to date", "from the cache", "compiled" and so on.
    how: str
    reasons: tuple[str, ...] = ()
    seconds: float | None = None

    def __str__(self) -> str:
        """The build's one line for this target."""
        return f"{display_path(self.output)}: {self.status}"

    @property
    def status(self) -> str:
        skipped = [check for check in self.receipt.checks if check.status != "passed"]
        line = self.how + ("" if self.seconds is None else f" in {self.seconds:.1f} s")
        if skipped:
            line += f", NOT verified: {'; '.join(dict.fromkeys(check.note or check.name for check in skipped))}"
        elif weak := weaknesses(self.receipt.checks):
            line += f", weakly verified: {weak}"
        elif self.seconds is not None and self.receipt.checks:
            line += ", verified"
        return f"{line} ({summary(self.reasons)})" if self.reasons else line


def summary(reasons: tuple[str, ...]) -> str:
    return "; ".join(reasons[:2]) + (f"; {len(reasons) - 2} more" if len(reasons) > 2 else "")


def build(recipe: Recipe[Any], session: Session) -> Outcome:
    """Bring an artifact up to date. On any failure the previous one stays as it was."""
    with naming(recipe.output):
        for output in (recipe.output, *recipe.other_outputs):
            if output.name.lower().endswith(_MODEL_ENDINGS):
                raise KilnError(
                    "is an ONNX file, and cannot be the output", "Give one model, then the file to write.", output
                )
            refuse_even_by_force(output, session)  # its bytes are judged once the new ones are known
        with workspace(recipe.output, session) as work:
            for _ in range(ATTEMPTS):
                try:
                    return _attempt(recipe, work)
                except SourcesChanged:
                    session.workers.retire()
                    work.clear()
        raise KilnError(
            f"its sources changed during each of {ATTEMPTS} compiles", "Let the edits finish and run again."
        )


@contextlib.contextmanager
def naming(output: Path) -> Iterator[None]:
    """Turn any failure into one error about the artifact, unless it is already about another file."""
    try:
        yield
    except KilnError as error:
        with contextlib.suppress(OSError, ValueError):
            if error.subject and chunks.exists(Path(error.subject)):
                raise
        raise error.about(output) from None
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        where = (
            f" at {display_path(Path(error.filename))}" if isinstance(error.filename, str | Path) and not full else ""
        )
        fix = "Free some disk space and run again." if full else "Check the path and its permissions."
        raise KilnError(f"{error.strerror or error}{where}", fix, output) from None


def _attempt(recipe: Recipe[Any], work: Workspace) -> Outcome:
    session = work.session
    required = requirements.required_by(session.variables)
    state = freshness.assess(recipe, session)
    if state.reasons and recipe.update_sources(state.resolved, work):
        work.clear()
        state = freshness.assess(recipe, session)
    if state.receipt is not None and not state.reasons:
        requirements.enforce(required, state.receipt, recipe.output)
        return Outcome(recipe.output, _refreshed(recipe, state.receipt, work), "up to date")
    for output in (recipe.output, *recipe.other_outputs):
        refuse_even_by_force(output, session, state.resolved.sources.values())
    recipe.before_obtaining(state.resolved, work)
    stores = session.stores if recipe.cacheable else ()

    def waiting(holder: str) -> None:
        work.tick(f"waiting for the same compile in another build, by {holder}")

    with session.claim(state.base.digest, waiting, session.patience):
        if found := _from_stores(state, work, len(stores)):
            receipt, index = found
            how, seconds, lacking = f"from the {stores[index].name}", None, stores[:index]
        else:
            receipt = _compile(recipe, state, work)
            failures.mark(session, receipt, False)
            how, seconds, lacking = recipe.made, work.seconds, stores
        files = {blob.sha256: work.companion(suffix) for suffix, blob in receipt.files.items()}
        for store in lacking:
            store.put(state.base.digest, receipt, files)
    receipt = dataclasses.replace(freshness.with_locations(receipt, recipe, session), chunk_size=recipe.chunk_size)
    # After the caches have it, so that raising the budget compiles nothing.
    requirements.enforce(required, receipt, recipe.output)
    receipt = _within_budget(recipe, work.artifact, receipt, state.receipt, work)
    hidden.keep_variables(receipt.reads, session)
    receipt = publish_all(recipe, work, receipt)
    return Outcome(recipe.output, receipt, how, tuple(state.reasons), seconds)


def _within_budget(
    recipe: Recipe[Any], artifact: Path, receipt: Receipt, previous: Receipt | None, work: Workspace
) -> Receipt:
    def warn(warning: str) -> None:
        work.session.report(f"{display_path(recipe.output)}: {warning}.")

    measure = functools.partial(recipe.measure, artifact, receipt, work)
    return budget.enforce(recipe.budget, receipt, previous, measure, warn, is_copy=not recipe.cacheable)


def _refreshed(recipe: Recipe[Any], stored: Receipt, work: Workspace) -> Receipt:
    receipt = _within_budget(recipe, recipe.output, stored, None, work)
    if receipt is not stored or freshness.has_moved(recipe, receipt, work.session):
        receipt = freshness.with_locations(receipt, recipe, work.session)
        with replacing(receipt_path(recipe.output), temporary=receipt_path(work.artifact)) as file:
            file.write(receipt.to_bytes())
        refresh_others(recipe, receipt)
    return receipt


def _from_stores(state: Assessment, work: Workspace, count: int) -> tuple[Receipt, int] | None:
    if state.receipt is not None and any(check.status == "failed" for check in state.receipt.checks):
        return None  # the caches hold the very bytes that failed
    for index, store in enumerate(work.session.stores[:count]):
        for receipt in store.candidates(state.base.digest):
            if failures.has_failed(work.session, receipt) or not is_trusted(receipt.signer, work.session):
                continue
            if freshness.changes_since(receipt, state.base, state.resolved, work.session):
                continue
            if all(store.fetch(blob.sha256, work.companion(suffix)) for suffix, blob in receipt.files.items()):
                return receipt, index
            for partial in work.artifact.parent.iterdir():
                partial.unlink()
    return None


def _compile(recipe: Recipe[Any], state: Assessment, work: Workspace) -> Receipt:
    session, resolved = work.session, state.resolved
    before = _stamps(resolved)
    if freshness.base_key(recipe, resolved, session) != state.base:
        raise SourcesChanged
    work.reads.update(freshness.recipe_code(recipe, session))
    work.installed = freshness.installed(resolved)

    def disturbed() -> bool:
        # Stamps also expose an edit that was undone before the compile ended.
        return (
            _stamps(resolved) != before
            or freshness.base_key(recipe, recipe.resolve(session), session) != state.base
            or any(freshness.present(name, resolved, session) != seen for name, seen in work.reads.items())
        )

    try:
        details = recipe.compile(resolved, work)
        start_writing_back(work.artifact)
        checks = tuple(recipe.verify(resolved, work, details))
        requirements.refuse_without_oracle(checks)
    except KilnError:
        if not work.interrupted and disturbed():
            raise SourcesChanged from None  # the failure may be that of a half-saved file
        raise
    # Sources count by role. By path, they would tie the key to this checkout.
    sources = {os.fspath(file) for path in resolved.sources.values() for file in (path, *chunks.parts(path))}
    for name in [name for name in work.reads if os.path.normpath(freshness.locate(name, resolved) or "") in sources]:
        if name not in resolved.facts and not name.endswith(".py"):
            del work.reads[name]
    key = freshness.full_key(state.base, resolved, work.reads, session)
    if disturbed():
        raise SourcesChanged
    blobs = {
        path.name.removeprefix(work.artifact.name): Blob(sha256_file(path), path.stat().st_size)
        for path in sorted({work.artifact, *work.artifact.parent.iterdir()})
    }
    return Receipt(
        kind=recipe.kind,
        backend=recipe.backend,
        key=key,
        base_key=state.base.digest,
        reads=dict(work.reads),
        artifact=blobs.pop(""),
        companions=blobs,
        checks=checks,
        details=details,
        cost={
            "seconds": round(work.seconds, 2),
            "cpu_seconds": round(work.cpu_seconds, 2),
            "peak_memory": work.peak_memory,
            **work.cost,
        },
    )


def _stamps(resolved: Resolved) -> list[list[int] | None]:
    return [stamp(part) for path in resolved.sources.values() for part in chunks.parts(path)]
