"""Turns pickle opcodes into inert descriptions of what loading would do. Nothing is imported, called or hashed."""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from modelkiln.base.errors import KilnError
from modelkiln.pickles import opcodes

MOST_OPCODES = 10_000_000


class Global(NamedTuple):
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(slots=True, eq=False)
class Table:
    """A dict, as alternating keys and values."""

    flat: list[Any]

    def items(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.flat[::2], self.flat[1::2], strict=False)

    def get(self, key: str) -> Any:
        return next((value for known, value in self.items() if type(known) is str and known == key), None)


@dataclass(slots=True, eq=False)
class Call:
    """An object made by calling `target`, or by `target.__new__` when `is_new`, and then given `state`."""

    target: Any
    args: tuple[Any, ...]
    is_new: bool
    state: Any = None


class OutOfBand(NamedTuple):
    number: int


@dataclass
class Graph:
    root: Any = None
    globals: set[Global] = field(default_factory=set)
    calls: list[Call] = field(default_factory=list)
    persistent_ids: list[Any] = field(default_factory=list)
    out_of_band: int = 0


def _codes(*names: str) -> frozenset[int]:
    return frozenset(getattr(pickle, name)[0] for name in names)


CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False, pickle.EMPTY_TUPLE[0]: ()}
GETS, PUTS = _codes("BINGET", "LONG_BINGET"), _codes("BINPUT", "LONG_BINPUT")
LITERALS = frozenset(opcodes.LENGTH_WIDTH) | _codes("BININT", "BININT1", "BININT2")
IGNORED = _codes("PROTO", "FRAME", "READONLY_BUFFER")
TUPLE_SIZES = {pickle.TUPLE1[0]: 1, pickle.TUPLE2[0]: 2, pickle.TUPLE3[0]: 3}
MEMOIZE, MARK, TUPLE, REDUCE, NEWOBJ = pickle.MEMOIZE + pickle.MARK + pickle.TUPLE + pickle.REDUCE + pickle.NEWOBJ


def describe(steps: Iterable[tuple[int, object]], name: str) -> Graph:
    graph, steps = Graph(), iter(steps)
    try:
        stack = _run(islice(steps, MOST_OPCODES), graph)
        if next(steps, None):
            raise KilnError(
                f"the pickle has more than {MOST_OPCODES} opcodes, the most that is read", "Split it.", name
            )
        (graph.root,) = stack
    except (LookupError, ValueError):
        raise opcodes.damaged(name, "its opcodes do not form one object") from None
    return graph


def _run(steps: Iterable[tuple[int, Any]], graph: Graph) -> list[Any]:
    """Interpret the opcodes that make up nearly all of a capture, most frequent first."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, Any] = {}
    for code, argument in steps:
        if code == MEMOIZE:
            memo[len(memo)] = stack[-1]
        elif code in GETS:
            stack.append(memo[argument])
        elif code in CONSTANTS:
            stack.append(CONSTANTS[code])
        elif code == MARK:
            outer.append(stack)
            stack = []
        elif code == TUPLE:
            items, stack = tuple(stack), outer.pop()
            stack.append(items)
        elif code in (REDUCE, NEWOBJ):
            args = stack.pop()
            if type(args) is not tuple:
                raise ValueError("arguments are no tuple")
            stack[-1] = Call(stack[-1], args, code == NEWOBJ)
            graph.calls.append(stack[-1])
        elif code in LITERALS:
            stack.append(argument)
        elif size := TUPLE_SIZES.get(code):
            if len(stack) < size:
                raise ValueError("too few items")
            stack[-size:] = [tuple(stack[-size:])]
        elif code in PUTS:
            memo[argument] = stack[-1]
        elif code not in IGNORED:
            stack = _rare(bytes([code]), argument, stack, outer, graph)
    if outer:
        return []
    return stack


def _rare(code: bytes, argument: Any, stack: list[Any], outer: list[list[Any]], graph: Graph) -> list[Any]:
    match code:
        case pickle.EMPTY_DICT:
            stack.append(Table([]))
        case pickle.EMPTY_LIST | pickle.EMPTY_SET:
            stack.append([])
        case pickle.BINFLOAT:
            stack.append(0.0)  # No check reads a float's value.
        case pickle.APPEND | pickle.SETITEM:
            items = [stack.pop() for _ in range(1 if code == pickle.APPEND else 2)]
            _extend(stack[-1], items[::-1])
        case pickle.APPENDS | pickle.SETITEMS | pickle.ADDITEMS:
            items, stack = stack, outer.pop()
            _extend(stack[-1], items)
        case pickle.LIST | pickle.FROZENSET | pickle.DICT:
            items, stack = stack, outer.pop()
            stack.append(Table(items) if code == pickle.DICT else items)
        case pickle.BUILD:
            state = stack.pop()
            if isinstance(stack[-1], Call):
                stack[-1].state = state
        case pickle.NEWOBJ_EX:
            stack[-3:] = [Call(stack[-3], (), True)]
            graph.calls.append(stack[-1])
        case pickle.GLOBAL | pickle.STACK_GLOBAL:
            module, name = argument or (stack.pop(-2), stack.pop())
            if type(module) is not str or type(name) is not str:
                raise ValueError("a class name is no text")
            stack.append(Global(module, name))
            graph.globals.add(stack[-1])
        case pickle.NEXT_BUFFER:
            stack.append(OutOfBand(graph.out_of_band))
            graph.out_of_band += 1
        case pickle.BINPERSID:
            graph.persistent_ids.append(stack[-1])
        case pickle.POP if stack:
            stack.pop()
        case pickle.POP | pickle.POP_MARK:
            stack = outer.pop()
        case pickle.DUP:
            stack.append(stack[-1])
    return stack


def _extend(container: Any, items: list[Any]) -> None:
    if isinstance(container, Table):
        container.flat += items
    elif isinstance(container, list):
        container += items
    elif not isinstance(container, Call):
        raise ValueError("items are added to no container")


def item_size(dtype: Any) -> int | None:
    """The size in bytes of a pickled DType, by its name. Its size field changed unit between versions."""
    name = dtype.args[2] if isinstance(dtype, Call) and len(dtype.args) > 2 else None
    return ITEM_SIZES.get(name.removeprefix("unsigned ")) if type(name) is str else None


ITEM_SIZES = {
    **dict.fromkeys(("bool", "char", "signed char"), 1),
    **dict.fromkeys(("short", "half", "__bf16"), 2),
    **dict.fromkeys(("int", "float"), 4),
    **dict.fromkeys(("long", "double"), 8),
}
