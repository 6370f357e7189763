"""Check a warp against numpy, which shares nothing with the kernels but the geometry."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from modelkiln.backends.tinygrad.internals.buffers import Array
from modelkiln.backends.tinygrad.recipes.geometry import Warp
from modelkiln.backends.tinygrad.runtime.runner import call
from modelkiln.base.errors import CheckFailed, KilnError
from modelkiln.core.receipt import Check

# The float32 rounding that a coordinate can gather, relative to the terms that make it.
ROUNDING = 4 * float(np.finfo(np.float32).eps)
# About this many pixels are projected at once.
_BAND = 12_000


def check(loaded: Mapping[Any, Any], warp: Warp) -> list[Check]:
    if set(loaded) != {"metadata", "run", "input_specs"}:
        raise KilnError(f"the warp holds the keys {', '.join(map(str, loaded))}, which device loaders reject.")
    return [check_warp(loaded, warp, "pixels")]


def check_warp(loaded: Mapping[Any, Any], warp: Warp, name: str) -> Check:
    random = np.random.default_rng(2)
    near_ties = total = largest = 0
    for case, matrices, exact in _cases(warp, random):
        frames = np.frombuffer(random.bytes(warp.frames * warp.frame.size), np.uint8).reshape(warp.frames, -1)
        inputs = {"input_frame": frames.reshape(*warp.batch, -1), "M_inv": matrices.reshape(*warp.batch, 3, 3)}
        actual = call(loaded, inputs)["output"]
        if actual.shape != warp.output_shape or actual.dtype != np.uint8:
            raise CheckFailed(
                f"failed its check: the output is {actual.dtype} {actual.shape}, not {warp.output_shape}."
            )
        for frame, matrix, output in zip(frames, matrices, actual.reshape(warp.frames, -1), strict=True):
            for plane, pixels in _planes(warp, frame, matrix.astype(np.float64), output):
                differing, wrong, error = plane.compare(pixels, exact)
                if wrong:
                    raise CheckFailed(
                        f"failed its check: for {case}, {wrong} of {pixels.size} {plane.name} samples differ from "
                        "numpy's",
                        "Nothing was published. Check the compiler tree and its settings.",
                    )
                near_ties, total = near_ties + differing, total + pixels.size
                largest = max(largest, error)
    note = f"numpy; {near_ties} of {total} samples took the other pixel at a tie within float32 rounding"
    return Check(name, "passed", note, float(largest))


def _cases(warp: Warp, random: np.random.Generator) -> Iterator[tuple[str, Array, bool]]:
    """The test matrices. Each frame has its own, and each reaches past the picture's edges."""
    across, down = warp.frame.width / warp.size[0], warp.frame.height / warp.size[1]
    # Halves are exact in float32 whatever the order of operations, so every tie must round to even.
    ties = [[[int(across) + 1.5, 0, -3.5 - i], [0, int(down) + 1.5, -2 + i], [0, 0, 1]] for i in range(warp.frames)]
    yield "a matrix with exact ties", np.array(ties, np.float32), True
    fitted = np.array([[across, 0, 0], [0, down, 0], [0, 0, 1]])
    spread = np.array(
        [[across, down, warp.frame.width], [across, down, warp.frame.height], [*np.divide(1, warp.size), 0]]
    )
    # Narrowed and slid sideways, so that some lines lie wholly in the picture and others leave it.
    leaning = np.array([[0.6, 0.5 * warp.size[0] / warp.size[1], 0.1 * warp.size[0]], [0, 1, 0], [0, 0, 1]])
    perspective = fitted @ leaning + spread * random.uniform(-0.08, 0.08, (warp.frames, 3, 3))
    yield "a random homography", perspective.astype(np.float32), False


class _Plane:
    def __init__(self, name: str, picture: Array, matrix: Array, fill: int | None) -> None:
        self.name, self._picture, self._matrix, self._fill = name, picture, matrix, fill

    def compare(self, pixels: Array, exact: bool) -> tuple[int, int, int]:
        """How many samples differ from float64's, how many of those no rounding explains, and by how much at most."""
        y, x = np.ogrid[: pixels.shape[0], : pixels.shape[1]]
        # In bands, the temporary arrays stay in the processor's cache.
        bands = [self._sample(*self._project(x, band)) for band in np.array_split(y, 1 + pixels.size // _BAND)]
        errors = np.abs(pixels.astype(np.int16) - np.concatenate(bands))
        (rows, columns), largest = np.nonzero(errors), int(errors.max())
        if exact:
            return len(rows), len(rows), largest
        source_x, source_y = self._project(columns, rows)
        terms = np.abs(self._matrix) @ np.stack([columns, rows, np.ones_like(rows)])
        depth = np.abs(self._matrix[2, 0] * columns + self._matrix[2, 1] * rows + self._matrix[2, 2])
        slack_x = ROUNDING * (terms[0] + np.abs(source_x) * terms[2]) / depth
        slack_y = ROUNDING * (terms[1] + np.abs(source_y) * terms[2]) / depth
        options = [self._sample(source_x + i * slack_x, source_y + j * slack_y) for i in (-1, 1) for j in (-1, 1)]
        return len(rows), int(np.all(np.array(options) != pixels[rows, columns], axis=0).sum()), largest

    def _project(self, x: Array, y: Array) -> tuple[Array, Array]:
        across, down, depth = (row[0] * x + (row[1] * y + row[2]) for row in self._matrix)
        return across / depth, down / depth

    def _sample(self, x: Array, y: Array) -> Array:
        height, width = self._picture.shape
        column, row = np.rint(x).astype(np.int32), np.rint(y).astype(np.int32)
        inner_column, inner_row = column.clip(0, width - 1), row.clip(0, height - 1)
        samples: Array = self._picture[inner_row, inner_column]
        if self._fill is not None:
            samples[(column != inner_column) | (row != inner_row)] = self._fill
        return samples


def _planes(warp: Warp, frame: Array, matrix: Array, output: Array) -> Iterator[tuple[_Plane, Array]]:
    nv12, (width, height) = warp.frame, warp.size
    picture = frame[: nv12.stride * nv12.height].reshape(-1, nv12.stride)[:, : nv12.width]
    luma = _Plane("luma", picture, matrix, warp.border_fill)
    if warp.layout == "luma":
        yield luma, output.reshape(height, width)
        return
    planes, whole = output.reshape(6, height // 2, width // 2), np.empty((height, width), np.uint8)
    whole[0::2, 0::2], whole[1::2, 0::2], whole[0::2, 1::2], whole[1::2, 1::2] = planes[:4]
    yield luma, whole
    chroma = frame[nv12.stride * nv12.y_height :][: nv12.stride * (nv12.height // 2)].reshape(-1, nv12.stride)
    halved = np.diag([0.5, 0.5, 1]) @ matrix @ np.diag([2, 2, 1])
    for offset, name in enumerate("UV"):
        yield _Plane(name, chroma[:, offset : nv12.width : 2], halved, warp.border_fill), planes[4 + offset]
