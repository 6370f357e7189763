"""Writes the UOps of an Adreno kernel as C that runs its whole launch on the host, one work item after another.

These are the very UOps that Mesa compiles, so running them checks the graph, the indexing and the weights.
It says nothing about Mesa's machine code.
"""

import re
from typing import Any, ClassVar

from tinygrad.dtype import dtypes
from tinygrad.renderer.cstyle import ClangRenderer, base_rewrite
from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UOp, UPat

# Passed as pointers after the kernel's own arguments: tinygrad's loader cannot link to a library that lies far away.
MATH_FUNCTIONS = ("exp2f", "log2f", "sinf")
# Weights that are computed at build time must not depend on whether the host has fused multiply-add.
_PRAGMAS = '#pragma STDC FP_CONTRACT OFF\n#pragma clang diagnostic ignored "-Wparentheses-equality"\n'
_BARRIER = "BARRIER;"
_SHARED = "SHARED "
_DECLARATION = re.compile(r"(\s*(?:for \()?)([A-Za-z_][\w ]*?) (\w+)( = .*|\[\d+\];)", re.DOTALL)
_PIXEL = UPat.var("image").index(UPat.var("y"), UPat.var("x"))


def _inside(ctx: Any, image: UOp, y: UOp, x: UOp) -> str:
    return f"((unsigned){ctx[y]} < {image.shape[0]} && (unsigned){ctx[x]} < {image.shape[1]})"


def _channels(ctx: Any, image: UOp, y: UOp, x: UOp) -> list[str]:
    return [f"{ctx[image]}[({ctx[y]} * {image.shape[1]} + {ctx[x]}) * 4 + {channel}]" for channel in range(4)]


def _read_pixel(ctx: Any, load: UOp, image: UOp, y: UOp, x: UOp) -> str:
    """As the device's sampler does, read zeros outside the image."""
    vector = ctx.render_type(load)
    pixel = f"({_inside(ctx, image, y, x)} ? ({vector}){{{', '.join(_channels(ctx, image, y, x))}}} : ({vector}){{0}})"
    return pixel if len(load.src) == 1 else f"({ctx[load.src[2]]} ? {pixel} : {ctx[load.src[1]]})"


def _write_pixel(ctx: Any, value: UOp, image: UOp, y: UOp, x: UOp) -> str:
    stores = (f"{place} = ({ctx[value]})[{n}];" for n, place in enumerate(_channels(ctx, image, y, x)))
    return f"if {_inside(ctx, image, y, x)} {{ {' '.join(stores)} }}"


def _narrow_arithmetic(ctx: Any, alu: UOp) -> str | None:
    """Render small types with a cast after each step. The GPU rounds or wraps there, and C would widen."""
    if alu.dtype.itemsize >= 4 or alu.dtype == dtypes.bool:
        return None
    return f"(({ctx.render_type(alu)})({base_rewrite.rewrite(alu, ctx=ctx)}))"


class HostRenderer(ClangRenderer):  # type: ignore[misc]
    """A C renderer. Its functions also take the number of groups on each axis, then `MATH_FUNCTIONS`."""

    barrier = _BARRIER
    smem_prefix = _SHARED
    smem_prefix_for_cast = False
    buffer_suffix = ""  # an output may be an input too
    extra_args: ClassVar = [
        *(f"long groups{axis}" for axis in range(3)),
        *(f"float (*host_{name})(float)" for name in MATH_FUNCTIONS),
    ]
    code_for_workitem: ClassVar = {"g": "group{}".format, "l": "local{}".format}
    code_for_op: ClassVar = {
        **ClangRenderer.code_for_op,
        Ops.EXP2: lambda x, dtype: f"host_exp2f({x})",
        Ops.LOG2: lambda x, dtype: f"host_log2f({x})",
        Ops.SIN: lambda x, dtype: f"host_sinf({x})",
        Ops.RECIPROCAL: lambda x, dtype: f"(1.0f/{x})",
        Ops.MAX: lambda a, b, dtype: f"({{ __auto_type p = {a}; __auto_type q = {b}; p > q || q != q ? p : q; }})",
    }
    string_rewrite = (
        PatternMatcher(
            [
                (_PIXEL, lambda image, y, x: "unused"),
                (UPat(Ops.LOAD, src=(_PIXEL,), allow_any_len=True, name="load"), _read_pixel),
                (UPat(Ops.STORE, src=(_PIXEL, UPat.var("value"))), _write_pixel),
                (UPat(GroupOp.ALU, name="alu"), _narrow_arithmetic),
            ]
        )
        + base_rewrite
    )

    def _render_dtype(self, *args: Any, shape: Any = None, **kwargs: Any) -> Any:
        return super()._render_dtype(*args, **kwargs)  # an image is a plain pointer here

    def render_launch(self, lines: list[UOp], local_size: tuple[int, ...]) -> str:
        name, body, parameters = self._render(lines)
        shared = [line.replace(_SHARED, "") for line in body if _SHARED in line]
        body = [line for line in body if _SHARED not in line]
        items = local_size[0] * local_size[1] * local_size[2]
        each_group = [f"for (int group{axis} = 0; group{axis} < groups{axis}; group{axis}++)" for axis in (2, 1, 0)]
        each_item = [
            f"for (int item = 0; item < {items}; item++) {{",
            f"int local0 = item % {local_size[0]}, local1 = item / {local_size[0]} % {local_size[1]},"
            f" local2 = item / {local_size[0] * local_size[1]};",
        ]
        if any(line.strip() == _BARRIER for line in body):
            group = _taking_turns(body, each_item, items)
        else:
            group = [*each_item, *body, "}"]
        source: str = self.render_kernel(name, [*shared, *each_group, "{", *group, "}"], parameters, lines)
        return _PRAGMAS + re.sub(r"const sampler_t .*\n", "", source)


def _taking_turns(body: list[str], each_item: list[str], items: int) -> list[str]:
    """Run each work item up to its next barrier, in rounds. Its variables live in a struct between turns."""
    fields: dict[str, str] = {}
    steps: list[str] = []
    for line in body:
        if line.strip() == _BARRIER:
            steps.append(f"self->resume = {len(steps) + 1}; paused = 1; goto next_item; case {len(steps) + 1}:;")
        elif declared := _DECLARATION.fullmatch(line):
            lead, kind, name, rest = declared.groups()
            is_array = rest.startswith("[")
            fields[name] = f"{kind} {name}{rest if is_array else ';'}"
            steps.append("" if is_array else f"{lead}{name}{rest}")
        else:
            steps.append(line)
    return [
        f"struct {{ int resume; {' '.join(fields.values())} }} items[{items}], *self;",
        *(f"#define {name} (self->{name})" for name in fields),
        f"for (int item = 0; item < {items}; item++) items[item].resume = 0;",
        "for (int paused = 1; paused--;)",
        *each_item,
        "self = items + item;",
        "switch (self->resume) { case 0:;",
        *steps,
        "}",
        "next_item:; }",
    ]
