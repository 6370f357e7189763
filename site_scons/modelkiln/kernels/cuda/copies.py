"""Kernels that fetch each run of their output from other places: concatenations, strided copies and resizes."""

import itertools
import math
from collections.abc import Mapping, Sequence

from modelkiln.kernels.cuda import runs
from modelkiln.kernels.epilogue import Epilogue
from modelkiln.kernels.kernel import Array, Grid, Kernel, Shape, Strided, name_of
from modelkiln.kernels.machine import Machine

# Each is an argument of the kernel.
MOST_PARTS = 64
_THREADS = 256

_EACH_RUN = """
  const unsigned place = (blockIdx.x * THREADS + threadIdx.x) * RUN;
  const unsigned channel = place % CHANNELS, line = place / CHANNELS;
  if (place >= SIZE) return;
  const ByChannel by_channel = BY_CHANNEL(channel);
  const ByPlace by_place = BY_PLACE(place);
  float results[RUN];
  FETCH
  FINISH(results, by_channel, by_place)
  store(out + place, results);
"""
_COPY = """const auto values = load<RUN>(ADDRESS);
  UNROLLED for (int c = 0; c < RUN; c++) results[c] = values[c];"""
_BLEND = """UNROLLED for (int tap = 0; tap < DOWN * ACROSS; tap++) {
    const int i = tap / ACROSS * OUT_H + line / OUT_W % OUT_H, j = tap % ACROSS * OUT_W + line % OUT_W;
    const int pixel = (line / (OUT_H * OUT_W) * IN_H + rows[i]) * IN_W + columns[j];
    const auto values = load<RUN>(x + pixel * CHANNELS + channel);
    const float share = row_weights[i] * column_weights[j];
    UNROLLED for (int c = 0; c < RUN; c++) results[c] = tap ? results[c] + values[c] * share : values[c] * share;
  }"""


def concatenate(machine: Machine, kind: str, parts: Sequence[Strided], dtype: str, epilogue: Epilogue) -> Kernel:
    """Join the parts along their last axis, and apply the epilogue. With one part, that is all that it does."""
    ends = [*itertools.accumulate(part.shape[-1] for part in parts)]
    lengths = (length for length in (8, 4, 2) if length <= runs.longest_run(dtype, 8))
    run = next((length for length in lengths if all(part.is_in_runs(length) for part in parts)), 1)
    addresses = [
        f"x{i} + ({_index(part, end - part.shape[-1])})" for i, (part, end) in enumerate(zip(parts, ends, strict=True))
    ]
    address = "".join(f"channel < {end} ? {each} : " for each, end in zip(addresses[:-1], ends, strict=False))
    shape, inputs = (*parts[0].shape[:-1], ends[-1]), {f"x{i}": dtype for i in range(len(parts))}
    name = name_of(kind, math.prod(shape[:-1]), shape[-1])
    return _kernel(
        machine, name, _COPY.replace("ADDRESS", address + addresses[-1]), shape, inputs, {"RUN": run}, epilogue
    )


def resample(machine: Machine, x: Array, rows: Shape, columns: Shape, epilogue: Epilogue) -> Kernel:
    """As the CPU's `images.resample`."""
    (images, height, width, channels), (down, out_height), (across, out_width) = x.shape, rows, columns
    constants = {"IN_H": height, "IN_W": width, "OUT_H": out_height, "OUT_W": out_width, "DOWN": down, "ACROSS": across}
    inputs = {"x": x.dtype, "rows": "int32", "row_weights": "float32", "columns": "int32", "column_weights": "float32"}
    shape, constants["RUN"] = (images, out_height, out_width, channels), runs.longest_run(x.dtype, channels)
    return _kernel(
        machine, name_of("resample", *shape[1:], f"k{down}x{across}"), _BLEND, shape, inputs, constants, epilogue
    )


def _index(part: Strided, first_channel: int) -> str:
    if part.strides[:-1] == tuple(math.prod(part.shape[i + 1 :]) for i in range(len(part.shape) - 1)):
        terms = [f"line * {part.shape[-1]}"]
    else:
        axes = enumerate(zip(part.shape[:-1], part.strides, strict=False))
        terms = [f"line / {math.prod(part.shape[i + 1 : -1])} % {size} * {stride}" for i, (size, stride) in axes]
    return " + ".join([str(part.offset), *terms, f"(channel - {first_channel}) * {part.strides[-1]}"])


def _kernel(
    machine: Machine,
    name: str,
    fetch: str,
    shape: Shape,
    inputs: Mapping[str, str],
    constants: Mapping[str, int],
    epilogue: Epilogue,
) -> Kernel:
    size, run = math.prod(shape), constants["RUN"]
    return Kernel(
        name,
        _EACH_RUN.replace("FETCH", fetch),
        shape,
        epilogue.dtype,
        {**inputs, **epilogue.inputs},
        {**constants, "SIZE": size, "CHANNELS": shape[-1], "THREADS": _THREADS},
        preamble=runs.source(machine, epilogue, run),
        operations=size * len(epilogue.expression.parts),
        grid=Grid(-(-size // (run * _THREADS)), _THREADS),
    )
