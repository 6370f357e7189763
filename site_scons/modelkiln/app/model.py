"""The options of a model and of its expected outputs."""

import json
import re
import shlex
from collections.abc import Callable
from typing import Any

from modelkiln.app.options import (
    ATOL,
    BUDGET,
    CHUNKS,
    CONTAINER,
    METRIC,
    PICKLE_OPTIONS,
    REFERENCE,
    REPEATED,
    RTOL,
    SAMPLE,
    VERIFY,
    Option,
    choice_option,
    chunk_size,
    file_option,
)
from modelkiln.backends.tinygrad.recipes.model import FRONTENDS, ModelRecipe
from modelkiln.backends.tinygrad.recipes.tuning import PRECISIONS
from modelkiln.base.errors import KilnError
from modelkiln.cameras.options import Frame, Preprocess, with_camera_files


def _assignments(texts: list[str], flag: str, read: Callable[[str], Any], form: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for text in texts:
        name, _, written = text.rpartition("=")
        try:
            value = read(written.strip())
        except (ValueError, RecursionError):
            name = ""
        if not name.strip():
            raise KilnError(f'{flag} is "{text:.80}"', f"Give {form}.")
        if found.setdefault(name.strip(), value) != value:
            raise KilnError(f'{flag} gives "{name}" two values', "Give one.")
    return found


def _shape(text: str) -> int | tuple[int, ...]:
    """Parse a shape. Empty text is a scalar's shape; one number is a dimension's size or a vector's shape."""
    words = re.split(r"\s*[,xX\u00d7]\s*", text.strip("()[], ")) if text.strip("()[] ") else []
    sizes = tuple(map(int, words))
    return sizes[0] if len(sizes) == 1 else sizes


def _shapes(text: str) -> list[int | tuple[int, ...]]:
    return [_shape(word) for word in text.strip("()[], ").split(",")]


def _constant(text: str) -> Any:
    normalized = (
        re.sub(r"inf(inity)?", "Infinity", text.lower()).replace("nan", "NaN").replace("(", "[").replace(")", "]")
    )
    # JSON wants a digit on each side of the point, and no comma at the end.
    normalized = re.sub(r",\s*\]", "]", re.sub(r"(?<!\d)\.(?=\d)", "0.", re.sub(r"(?<=\d)\.(?!\d)", ".0", normalized)))
    return json.loads(f"[{normalized}]" if "," in normalized and not normalized.startswith("[") else normalized)


def _numbers(text: str) -> list[int | float]:
    return [int(word) if word.strip().isdecimal() else float(word) for word in text.strip("()[]").split(",")]


_FRAME_SETTINGS = {"stride": int, "matrix": str, "range": str}
_STEP_SETTINGS = dict.fromkeys(("fit", "interpolation", "channels", "camera_info"), str) | dict.fromkeys(
    ("pad", "mean", "std"), _numbers
)


def _preprocess(texts: list[str]) -> dict[str, Preprocess]:
    """Parse texts such as "images=1280x720 yuyv fit=letterbox std=255". The settings are split as a shell would."""
    found: dict[str, Preprocess] = {}
    readers: dict[str, Callable[[str], Any]] = {**_FRAME_SETTINGS, **_STEP_SETTINGS}
    for text in texts:
        head = re.fullmatch(r"\s*(.+?)\s*=\s*(\d{1,9})\s*[xX\u00d7]\s*(\d{1,9})\s+(\w+)(\s.*|)", text, re.DOTALL)
        words, wrong, given = list[str](), text, {}
        try:
            name, width, height, format, rest = head.groups() if head else ()
            for wrong in (words := shlex.split(re.sub(r",\s+(?=[-+.\d])", ",", rest))):
                key, value = filter(None, wrong.split("=", 1))
                given[key.lower()] = readers[key.lower()](value)
        except (KeyError, ValueError):
            fix = f"Give 'NAME=1280x720 yuyv fit=letterbox mean=124,116,104'. The settings are {', '.join(readers)}."
            raise KilnError(f'--preprocess has "{wrong:.200}"', fix) from None
        if name in found or len(given) < len(words):
            raise KilnError(f'--preprocess gives "{name}", or a setting of it, twice', "Give each once.")
        frame = Frame(
            int(width), int(height), format, **{key: given.pop(key) for key in _FRAME_SETTINGS & given.keys()}
        )
        found[name] = Preprocess(frame, **given)
    return found


INPUT_OPTIONS = (
    Option(
        "shapes",
        "NAME=1x3x224x224",
        "an input's shape, or the size of a named dimension; repeat for each",
        flag="--shape",
        parser=REPEATED,
        read=lambda texts: _assignments(texts, "--shape", _shape, "NAME=1x3x224x224"),
    ),
    Option(
        "variants",
        "NAME=1,2,4",
        "several sizes of a dimension, or shapes of an input such as 1x64,1x128, in one file; repeat for each",
        flag="--variant",
        parser=REPEATED,
        read=lambda texts: _assignments(texts, "--variant", _shapes, "NAME=1,2,4 or NAME=1x64,1x128"),
    ),
    Option(
        "constants",
        "NAME=VALUE",
        "freeze an input at a number or a list, such as 16000 or [1,2]; repeat for each",
        flag="--constant",
        parser=REPEATED,
        read=lambda texts: _assignments(texts, "--constant", _constant, "NAME=16000 or NAME=[1,2]"),
    ),
    SAMPLE,
    REFERENCE,
    Option("outputs", "NAME", "keep only these outputs; repeat for each", (), flag="--output-name", parser=REPEATED),
    Option(
        "state",
        "IN=OUT",
        "an input, and the output that holds its next value; repeat for each",
        parser=REPEATED,
        read=lambda texts: _assignments(texts, "--state", str, "h_in=h_out"),
    ),
    Option(
        "preprocess",
        "'NAME=WxH FORMAT ...'",
        "make an input from a camera's frame, as in 'images=1280x720 yuyv fit=letterbox std=255'; repeat for each",
        parser=REPEATED,
        read=_preprocess,
        files=with_camera_files,
    ),
    Option("reshape", None, "let --shape replace the sizes that the file declares", False),
    Option("random_inputs", None, "take the numbers that random operators draw as inputs", False),
)
OPTIONS = (
    *INPUT_OPTIONS,
    CONTAINER,
    *PICKLE_OPTIONS,
    CHUNKS,
    file_option("expected", "FILE", "what `modelkiln expect` recorded; no oracle is then needed"),
    METRIC,
    RTOL,
    ATOL,
    BUDGET,
    VERIFY,
    choice_option("frontend", FRONTENDS, "whose ONNX operators to use: ours, or the compiler tree's"),
    choice_option("precision", PRECISIONS, "the arithmetic of Conv, Gemm and MatMul; int8 needs --sample"),
    file_option("tuning", "FILE", "the kernel choices to replay; with --tune, OUT.tuning by default"),
    Option("tune", "SECONDS", "search this long for faster kernels", parser={"type": float}),
)


def model_recipe(*, verify: bool, chunks: bool | int, **fields: Any) -> ModelRecipe:
    return ModelRecipe(checked=verify, chunk_size=chunk_size(chunks), **fields)
