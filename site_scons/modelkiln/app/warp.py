"""The options of a warp."""

import re
from pathlib import Path
from typing import Any

from modelkiln.app.options import BUDGET, CHUNKS, PICKLE_OPTIONS, Option, choice_option, chunk_size
from modelkiln.backends.tinygrad.recipes.geometry import LAYOUTS, Nv12, Warp
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.backends.tinygrad.recipes.warp import WarpRecipe
from modelkiln.base.errors import KilnError


def _numbers(text: str, counts: tuple[int, ...], flag: str, form: str) -> list[int]:
    words = re.split(r"\s*[,xX]\s*", text.strip())
    if len(words) not in counts or not all(re.fullmatch(r"-?[0-9]{1,18}", word) for word in words):
        raise KilnError(f'{flag} is "{text}"', f"Give {form}.")
    return [int(word) for word in words]


def _frame(text: str) -> Nv12:
    numbers = _numbers(text, (2, 6), "--frame", "W,H,STRIDE,Y,UV,SIZE")
    return Nv12(*numbers) if len(numbers) == 6 else Nv12.for_camera(*numbers)


def _size(text: str) -> tuple[int, ...]:
    return tuple(_numbers(text, (2,), "--warp-to", "WxH"))


_REQUIRED = {"required": True}
OPTIONS = (
    Option("frame", "W,H,STRIDE,Y,UV,SIZE", "the NV12 buffer, or a camera's WxH", parser=_REQUIRED, read=_frame),
    Option("size", "WxH", "the output's size", flag="--warp-to", parser=_REQUIRED, read=_size),
    choice_option("layout", LAYOUTS, "the planes of the output"),
    Option("border_fill", "V", "the value outside the picture; by default, the nearest edge", parser={"type": int}),
    Option("frames", "N", "how many frames one call warps", 1, parser={"type": int}),
    Option("transform_device", "D", "where callers keep the matrix, such as NPY"),
    *PICKLE_OPTIONS,
    CHUNKS,
    BUDGET,
)


def warp_recipe(*, output: Path, target: Target, chunks: bool | int, budget: Any = None, **geometry: Any) -> WarpRecipe:
    pickled = {option.name: geometry.pop(option.name, option.default) for option in PICKLE_OPTIONS}
    return WarpRecipe(
        **pickled, output=output, target=target, warp=Warp(**geometry), chunk_size=chunk_size(chunks), budget=budget
    )
