"""Chooses the bundle of a catalog that fits a machine."""

import difflib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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


def choose(index: Index, wanted: Wanted, expected: Expectations, session: Session) -> tuple[Listing, list[str]]:
    """The best bundle that fits, and lines that say why each later version was passed over."""
    listings = sorted(_named(index, wanted), key=lambda each: version_order(each.version), reverse=True)
    judge = _Judge(index, wanted, expected, session)
    reasons = {each: next(judge.reasons(each), "") for each in listings}
    if not (fitting := [each for each in listings if not reasons[each]]):
        lines = _listed([f"{each}: {reason}" for each, reason in reasons.items()])
        fix = "Build one for it. To install for another machine, give --target, --gpu, --cpu or --compiler-tree."
        raise KilnError(f'no bundle of "{wanted.name}" fits this machine', fix + lines)
    best = max(fitting, key=_rank)
    if len(ties := [each for each in fitting if _rank(each) == _rank(best)]) > 1:
        lines = _listed([*map(str, ties)])
        raise KilnError(
            f"several bundles may fit. Choose with --target, --gpu, --cpu, --compiler-id or --version.{lines}"
        )
    later = [each for each in listings if version_order(each.version) > version_order(best.version)]
    remarks = [f"passed over {each}: {reasons[each] or 'one for the GPU comes first'}" for each in later[:_MOST_SHOWN]]
    for needs in best.needs if not wanted.compilers else ():
        if needs.target == "tensorrt" and machine.tensorrt_fault(needs, expected.python, session) is None:
            remarks.append(f"{needs.compiler} is not compared with this machine's, as no TensorRT loads in Python")
    return best, remarks


def version_order(version: str) -> list[tuple[int, int | str]]:
    """A key by which 1.9 < 1.10-rc1 < 1.10 < 1.10+fix < 1.10.1. A bundle with no version is the oldest."""
    parts = re.findall(r"[0-9]+|\+|[^\W0-9_]+", re.sub(r"^v(?=\d)", "", version.casefold()))
    ranked = [(3, int(part)) if part.isdecimal() else (2 if part in ("+", "post") else 0, part) for part in parts]
    return [*ranked, (1, 0)] if version else []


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
            return machine.tensorrt_fault(needs, self._expected.python, self._session) or ""
        python = find_interpreter(self._expected.python, self._session)
        tree = find_tree(self._expected.tree_for(needs.target), python, self._session).folder
        if not (files := self._index.compilers.get(needs.compiler)):
            return "the index does not describe its tinygrad"
        change = next(changes(files, tree), None)
        return f"the tinygrad in {display_path(tree)} is another ({change})" if change else ""
