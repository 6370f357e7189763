"""Make tinygrad compute float expressions as they are written, on any tree.

tinygrad simplifies floats as if they were real numbers: it reorders constants, and folds `x - x` and `x * 0`. Its LLVM
code allows more of the same, and where it emulates a narrow float type, subnormals become zero. What is patched here
is found by its name in whichever module holds it, as trees move these parts often.
"""

import contextlib
import ctypes
import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from tinygrad import Device, dtypes

_ARITHMETIC = {"ADD", "MUL", "RECIP", "RECIPROCAL"}
_COMPARISONS = {"CMPLT", "CMPNE"}
# A reciprocal of a constant stays wide, as it is half of a quotient.
_FOLDED = {"ADD", "AND", "CAST", "MUL", "OR", "SHL", "XOR"}
_CONSTANTS = {"CONST", "VCONST"}
_LOOSE_LLVM_FLAGS = re.compile(r" (nsz|arcp|afn|nnan|ninf|reassoc)\b")
_LARGEST_HALF, _HALF_OVERFLOW = 65504.0, 65520.0


@functools.cache
def install() -> bool:
    """Patch tinygrad for the rest of this process. False if this tree's algebra could not be turned off."""
    with contextlib.suppress(ImportError):
        _tighten_llvm(getattr(importlib.import_module("tinygrad.renderer.llvmir"), "float_lop", {}))
    with contextlib.suppress(ImportError):
        for renderer in vars(importlib.import_module("tinygrad.renderer.cstyle")).values():
            _bracket_negation(vars(renderer).get("code_for_op", {}) if isinstance(renderer, type) else {})
    for module in _modules_defining("exec_alu"):
        _compare_as_floats(getattr(module, "python_alu", {}))
    wrappers: dict[str, Any] = {"f2f": _with_subnormals, "f2f_clamp": _with_late_overflow, "lconst": _with_point}
    for name, wrapper in wrappers.items():
        for module in _modules_defining(name):
            setattr(module, name, functools.partial(wrapper, getattr(module, name)))
    try:
        _drop_float_algebra(next(_modules_defining("PatternMatcher")).PatternMatcher)
    except (AttributeError, StopIteration, TypeError):
        return False
    return True


def renders(operation: str) -> bool:
    """Whether the default device's code has this operation, such as "FDIV", as one instruction or call."""
    renderer = getattr(Device[Device.DEFAULT], "renderer", None)
    return any(op.name == operation for op in getattr(renderer, "code_for_op", ()))


def _modules_defining(name: str) -> Iterator[ModuleType]:
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("tinygrad.") and getattr(vars(module).get(name), "__module__", "") == module_name:
            yield module


def _tighten_llvm(instructions: dict[Any, str]) -> None:
    """Keep only `contract`, which sums of products need. Older trees also let NaN be less than any number."""
    for op, text in instructions.items():
        instructions[op] = _LOOSE_LLVM_FLAGS.sub("", text).replace(" ult", " olt")


def _bracket_negation(operations: dict[Any, Callable[..., str]]) -> None:
    """Two minus signs no longer cancel before the code is written, and in C they would be a decrement."""
    operations |= {op: lambda x, dtype: f"(-({x}))" for op in operations if op.name == "NEG"}


def _with_point(literal: Callable[..., Any], *arguments: Any) -> Any:
    """LLVM cannot read a float such as 1e-08."""
    text = literal(*arguments)
    return f"{text:.1e}" if isinstance(text, float) and "." not in repr(float(text)) else text


def _compare_as_floats(operations: dict[Any, Callable[..., Any]]) -> None:
    """tinygrad's constants make NaN equal to itself, which would fold a test for NaN to false."""

    def compare(plain: Callable[..., Any], *operands: Any) -> Any:
        return plain(*(float(each) if isinstance(each, float) else each for each in operands))

    for op in [op for op in operations if op.name in ("CMPEQ", "CMPNE")]:
        operations[op] = functools.partial(compare, operations[op])


def _drop_float_algebra(matcher_type: Any) -> None:
    """Have every matcher skip its algebraic rules at float nodes. Indices keep them."""
    plain_rewrite = matcher_type.rewrite
    matcher_type([]).patterns  # noqa: B018  # raises on a tree where the rules cannot be read

    @functools.lru_cache(maxsize=1024)
    def without_algebra(matcher: Any) -> Any:
        kept = [rule for rule in matcher.patterns if not _is_algebra(rule[0])]
        return matcher_type(kept) if len(kept) < len(matcher.patterns) else matcher

    def rewrite(matcher: Any, node: Any, ctx: Any = None) -> Any:
        try:
            result = plain_rewrite(matcher, node, ctx)
        except (ValueError, OverflowError):
            if node.op.name not in ("CAST", "TRUNC"):
                raise
            return None  # NaN or an infinity to an integer, in a branch that is not taken
        if type(result) is not type(node):  # no rule matched, or these rules check or render
            return result
        if ((op := node.op.name) in _ARITHMETIC or op in _COMPARISONS) and any(map(_is_float, node.src)):
            result = result if (exact := without_algebra(matcher)) is matcher else plain_rewrite(exact, node, ctx)
        return _as_computed(result, node) if result is not None and op in _FOLDED else result

    matcher_type.rewrite = rewrite


def _is_float(node: Any) -> bool:
    return bool(dtypes.is_float(node.dtype))


def _as_computed(result: Any, node: Any) -> Any:
    """Round or wrap a folded constant as a kernel would. A signed one may be an index, which is widened later."""
    if result.op.name != "CONST" or not isinstance(value := result.arg, float | int) or value != value:
        return result
    if node.dtype == dtypes.float32:
        stored = ctypes.c_float(value).value
    elif dtypes.is_unsigned(node.dtype):
        stored = value % (1 << 8 * node.dtype.itemsize)
    else:
        return result
    return result if stored == value and result.dtype == node.dtype else node.const_like(stored)


def _is_algebra(pattern: Any) -> bool:
    """Whether a pattern is a formula of sums, products and reciprocals, or a comparison with one."""
    if (roots := {op.name for op in pattern.op}) <= _COMPARISONS:
        return any(op.name in _ARITHMETIC for each in _descendants(pattern) for op in each.op or ())
    if not roots & _ARITHMETIC:
        return False
    operands, inner = _operands(pattern), list(_descendants(pattern))
    if {op.name for each in inner for op in each.op or ()} - _ARITHMETIC - _CONSTANTS:
        return False
    constants = [each.arg for each in operands if each.op]
    if not roots <= _ARITHMETIC:  # Of the rules for many operations, only that for `x + 0` is inexact, at minus zero.
        return constants == [0]
    if len(inner) > len(operands):
        return True
    if constants:  # Constants alone may be folded, and a product with 1 or -1 is exact.
        return len(constants) < len(operands) and not (roots == {"MUL"} and constants in ([1], [-1]))
    names = [each.name for each in operands if each.name]
    return len(set(names)) < len(names)


def _operands(pattern: Any) -> list[Any]:
    first = pattern.src[0] if pattern.src else ()
    return list(first) if isinstance(first, tuple | list) else [next(first)]  # one pattern may stand for all


def _descendants(pattern: Any) -> Iterator[Any]:
    for operand in _operands(pattern):
        yield operand
        yield from _descendants(operand)


def _with_subnormals(convert: Callable[..., Any], bits: Any, source: Any, target: Any, *more: Any, **named: Any) -> Any:
    """tinygrad's conversion between two float types: bits to a value if it widens, and bits to bits if it narrows."""
    result = convert(bits, source, target, *more, **named)
    narrow = min(source, target, key=lambda dtype: dtype.itemsize)
    exponent_bits, mantissa_bits = dtypes.finfo(narrow)
    bias = (1 << exponent_bits - 1) - ("fnuz" not in narrow.name)
    step, sign = 2.0 ** (1 - bias - mantissa_bits), 1 << exponent_bits + mantissa_bits
    if narrow == source:
        steps = bits.cast(dtypes.int32) & sign - 1
        size = steps.cast(dtypes.float32) * step
        value = (bits & sign).ne(0).where(-size, size).cast(target)
        return (steps.ne(0) & (steps < 1 << mantissa_bits)).where(value, result)
    value = bits.bitcast(source).cast(dtypes.float32)
    size = (value < 0).where(-value, value)
    # In a sum with this number, the last bit is one step, so the addition does the rounding.
    steps = (size + step * 2**23).bitcast(dtypes.uint32) & 0xFFFF
    code = (value < 0).where(steps | sign, steps).cast(result.dtype)
    return (steps.ne(0) & (size < step * (1 << mantissa_bits))).where(code, result)


def _with_late_overflow(clamp: Callable[..., Any], value: Any, dtype: Any, *more: Any, **named: Any) -> Any:
    """What lies less than half a step above the largest float16 rounds to it, and not to infinity."""
    result = clamp(value, dtype, *more, **named)
    if dtype != dtypes.float16:
        return result
    size, largest = (value < 0).where(-value, value), value.const_like(_LARGEST_HALF)
    return ((largest < size) & (size < _HALF_OVERFLOW)).where((value < 0).where(-largest, largest), result)
