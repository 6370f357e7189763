"""Compares the classes that a pickle uses with a compiler tree's source."""

import ast
from collections.abc import Iterator

from modelkiln.pickles.classes import UNLIMITED, ClassSource, accepted_arguments, is_decorated
from modelkiln.pickles.graph import Global
from modelkiln.pickles.scan import Scan, Use
from modelkiln.pickles.source import SourceTree

TREE_PACKAGES = ("tinygrad", "extra", "examples")

# Ops are pickled by number, so a new member changes the meaning of every later one and the load still succeeds.
# These arguments belong to known ops, which shows whether the numbering held.
OPS_BY_ARGUMENT = {
    "KernelInfo": {"SINK"},
    "ProgramInfo": {"PROGRAM"},
    "CallInfo": {"CALL", "FUNCTION"},
    "ConstFloat": {"CONST"},
}


def mismatches(scan: Scan, tree: SourceTree) -> list[str]:
    """One phrase for each way in which `tree` is not the source that wrote the pickle."""
    found = [
        f"{known} {phrase}"
        for known, use in scan.globals.items()
        if known.module.partition(".")[0] in TREE_PACKAGES
        for phrase in _compare(known, use, tree)
    ]
    return list(dict.fromkeys([*found, *_renumbered_ops(scan, tree)]))


def _compare(known: Global, use: Use, tree: SourceTree) -> Iterator[str]:
    definition = tree.find(*known)
    if definition is None:
        yield "is not in the tree"
    elif isinstance(node := definition.node, ast.ClassDef):
        source = ClassSource(tree, definition)
        yield from _compare_arguments(use, source)
        if not source.method("__setstate__") and not source.method("__getstate__"):
            yield from _compare_state(use, source)
    elif isinstance(node, ast.FunctionDef):
        # A pickle calls classes and functions with the same opcode, so the spelling has to tell them apart.
        if use.as_class or node.name.lstrip("_")[:1].isupper():
            yield "was a class and is now a function"
        else:
            yield from _outside(use, accepted_arguments(node, bound=is_decorated(node, "classmethod")))


def _compare_arguments(use: Use, source: ClassSource) -> Iterator[str]:
    if (members := source.enum_members()) is not None:
        if unknown := use.lone_numbers - set(members.values()):
            yield f"has no member number {max(unknown)}"
    elif refused := list(_outside(use, source.constructor_arguments())):
        yield from refused
    elif written := source.written_arguments():
        for count in sorted(use.argument_counts - written):
            yield f"was pickled with {count} fields and now has {' or '.join(map(str, sorted(written)))}"


def _outside(use: Use, accepted: range) -> Iterator[str]:
    for count in sorted(use.argument_counts):
        if count < accepted.start:
            yield f"was pickled with {count} fields and now needs {accepted.start}"
        elif accepted.stop <= count < UNLIMITED:
            yield f"was pickled with {count} fields and now takes {accepted.stop - 1}"


def _compare_state(use: Use, source: ClassSource) -> Iterator[str]:
    if source.fields is not None:
        for count in sorted(use.field_counts - {len(source.fields)}):
            yield f"was pickled with {count} fields and now has {len(source.fields)}"
    if "NamedTuple" in source.bases:
        return
    for name in sorted({name for held in use.field_sets for name in source.required_attributes.difference(held)}):
        yield f'has a new field "{name}"'
    for name in sorted({name for held in use.field_sets for name in held}):
        if not source.may_hold(name):
            yield f'no longer has the field "{name}"'


def _renumbered_ops(scan: Scan, tree: SourceTree) -> Iterator[str]:
    ops = next((known for known in scan.globals if known.name == "Ops" and known.module.startswith("tinygrad.")), None)
    definition = ops and tree.find(*ops)
    if not definition or not isinstance(definition.node, ast.ClassDef):
        return
    members = ClassSource(tree, definition).enum_members() or {}
    for argument, number in sorted(scan.op_numbers):
        expected = {members[name]: name for name in OPS_BY_ARGUMENT.get(argument, ()) if name in members}
        if expected and number not in expected:
            now, name = min(expected.items(), key=lambda member: abs(member[0] - number))
            yield f"{ops} was renumbered ({name} was {number} and is now {now})"
            return
