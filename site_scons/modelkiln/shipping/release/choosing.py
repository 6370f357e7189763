"""Chooses the bundle of a catalog that fits a machine."""

import difflib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from modelkiln.backends.tensorrt.recipes.host import Host
from modelkiln.backends.tensorrt.runtime.deployed import version_numbers
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.session import Session
from modelkiln.pickles.built_by import changes
from modelkiln.shipping.release import machine
from modelkiln.shipping.release.check import Expectations
from modelkiln.shipping.release.index import Index, Listing
from modelkiln.shipping.release.needs import OR_LATER, Needs
from modelkiln.toolchain.compiler_tree import find_tree
from modelkiln.toolchain.cpu import X86_LEVELS
from modelkiln.toolchain.interpreter import find_interpreter

_MOST_SHOWN = 12


@dataclass(frozen=True)
class Wanted:
    name: str
    # By default, the latest that fits.
    version: str = ""
    # Compiler ids or TensorRT versions, in place of this machine's.
    compilers: Sequence[str] = ()
    # The interpreter whose tinygrad and TensorRT count.
    python: Path | str | None = None


def choose(index: Index, wanted: Wanted, expected: Expectations, session: Session) -> tuple[Listing, list[str]]:
    """The best bundle that fits, and for each later version that does not, a line that says why."""
    listings = sorted(_named(index, wanted), key=lambda each: version_order(each.version), reverse=True)
    judge = _Judge(index, wanted, expected, session)
    reasons = {each: next(judge.reasons(each), "") for each in listings}
    if not (fitting := [each for each in listings if not reasons[each]]):
        lines = _listed([f"{each}: {reason}" for each, reason in reasons.items()])
        raise KilnError(
            f'no bundle of "{wanted.name}" fits this machine. Build one for it, or name another one:{lines}'
        )
    best = max(fitting, key=_rank)
    if len(ties := [each for each in fitting if _rank(each) == _rank(best)]) > 1:
        lines = _listed([*map(str, ties)])
        raise KilnError(f"several bundles may fit. Choose with --target, --gpu, --cpu or --compiler-id:{lines}")
    later = [each for each in listings if version_order(each.version) > version_order(best.version)]
    return best, [
        f"passed over {each}: {reasons[each] or 'one for the GPU comes first'}" for each in later[:_MOST_SHOWN]
    ]


def version_order(version: str) -> list[tuple[int, int | str]]:
    """A key by which 1.9 < 1.10-rc1 < 1.10 < 1.10.1. A bundle with no version is the oldest."""
    parts = re.findall(r"[0-9]+|[^\W0-9_]+", re.sub(r"^v(?=\d)", "", version.casefold()))
    return [*((2, int(part)) if part.isdigit() else (0, part) for part in parts), (1, 0)] if version else []


def _named(index: Index, wanted: Wanted) -> list[Listing]:
    if not (named := [each for each in index.bundles if each.name.casefold() == wanted.name.strip().casefold()]):
        names = sorted({each.name for each in index.bundles})
        shown = difflib.get_close_matches(wanted.name, names, _MOST_SHOWN, 0)
        more = f" and {len(names) - len(shown)} more" * (len(names) > len(shown))
        raise KilnError(f'lists no "{wanted.name}"', f"It has {', '.join(shown)}{more}.")
    if not (found := [each for each in named if wanted.version in ("", each.version)]):
        versions = sorted({each.version for each in named} - {""}, key=version_order, reverse=True)
        fix = f"Its latest versions are {', '.join(versions[:_MOST_SHOWN])}." if versions else "Leave out --version."
        raise KilnError(f'lists no version {wanted.version} of "{wanted.name}"', fix)
    return found


def _rank(listing: Listing) -> tuple[object, ...]:
    """A bundle for a GPU comes before one for the CPU, then the later version, then the newer instructions."""
    cpus = [needs.cpu.partition(",")[2].partition("+") for needs in listing.needs]
    levels = [([*X86_LEVELS].index(level) if level in X86_LEVELS else 0, bool(more)) for level, _, more in cpus]
    uses_gpu = any(needs.device != "CPU" for needs in listing.needs)
    is_exact = not any(gpu.endswith(OR_LATER) for needs in listing.needs for gpu in needs.gpus)
    return uses_gpu, version_order(listing.version), is_exact, max(levels, default=(0, False))


def _listed(lines: list[str]) -> str:
    more = [f"and {len(lines) - _MOST_SHOWN} more"] * (len(lines) > _MOST_SHOWN)
    return "".join(f"\n  {line}" for line in (*lines[:_MOST_SHOWN], *more))


class _Judge:
    def __init__(self, index: Index, wanted: Wanted, expected: Expectations, session: Session) -> None:
        self._index, self._wanted, self._expected, self._session = index, wanted, expected, session
        self._compiler_fault = functools.cache(self._find_compiler_fault)

    def reasons(self, listing: Listing) -> Iterator[str]:
        """Why a bundle does not fit. The hardware comes first, as only a bundle for it needs a tree to be found."""
        for needs in listing.needs:
            yield from (f"it {fault.cause}" for fault in machine.misfits("", needs, self._expected))
            if not self._expected.targets and machine.has_device(needs.device) is None:
                yield f"its device cannot be detected, so it is taken only with --target {needs.target}"
        yield from filter(None, (self._compiler_fault(needs) for needs in listing.needs if needs.compiler))

    def _find_compiler_fault(self, needs: Needs) -> str:
        if named := self._wanted.compilers:
            is_named = {needs.compiler, needs.compiler.rpartition(" ")[2].removesuffix(OR_LATER)} & set(named)
            return "" if is_named else f"its compiler is not {' or '.join(named)}"
        if needs.target == "tensorrt":
            return self._tensorrt_fault(needs)
        tree = self._expected.tree_for(needs.target)
        try:
            tree = find_tree(tree, find_interpreter(self._wanted.python, self._session), self._session).folder
        except KilnError as error:
            raise KilnError(error.problem, "Name the tree that will load it: --compiler-tree DIR") from None
        if not (files := self._index.compilers.get(needs.compiler)):
            return "the index does not describe its tinygrad"
        change = next(changes(files, tree), None)
        return f"the tinygrad in {display_path(tree)} is another ({change})" if change else ""

    def _tensorrt_fault(self, needs: Needs) -> str:
        package, _, version = needs.compiler.partition(" ")
        try:
            found = Host(self._wanted.python, (), None, self._session).tensorrt(package, loads_only=True)
        except KilnError:
            return ""  # A C++ program or Triton has its TensorRT where Python cannot ask.
        here, built = version_numbers(found.version), version_numbers(version)
        fits = here >= built if version.endswith(OR_LATER) else here == built
        return "" if fits else f"this machine has {found.package} {found.version}"
