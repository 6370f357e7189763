"""Puts a camera's steps in front of a graph's input. Where each pixel is sampled is worked out here, as two tables."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from modelkiln.base.errors import KilnError
from modelkiln.cameras.camera_info import Calibration
from modelkiln.cameras.inputs import FRACTION_BITS, CameraInput
from modelkiln.compiler.ir import Graph, Node, Value
from modelkiln.kernels.cpu.camera import LANES
from modelkiln.kernels.machine import Machine
from modelkiln.onnx import graph as onnx
from modelkiln.onnx.arrays import Array

KIND = "Preprocess"
# A position that lies halfway rounds up, even where float64 puts it a little lower.
_HALF = 0.5 + 1e-6


def with_cameras(graph: Graph, cameras: Mapping[str, CameraInput], machine: Machine) -> Graph:
    """The graph with a frame in place of each of these inputs, and a node that makes the input from the frame."""
    inputs, nodes = list(graph.inputs), []
    for position, picture in enumerate(graph.inputs):
        if camera := cameras.get(picture.name):
            inputs[position] = frame = Value((camera.steps.frame.size,), "uint8", picture.name, is_live=True)
            source = onnx.Node(KIND, "", picture.name, (), (picture.name,), {}, b"", (0, 0))
            given = [frame, *map(Value.of_array, positions(camera))]
            node = Node(KIND, given, [picture], {"camera": camera}, (source,))
            nodes.append(replace(node, implementation="preprocess" if machine.runs_c else None))
    return replace(graph, inputs=inputs, nodes=[*nodes, *graph.nodes])


@functools.cache
def positions(camera: CameraInput) -> tuple[Array, Array]:
    """The column and the row that each covered pixel samples, in fixed point. Outside the frame, the column is -1.

    The two tables broadcast to (lines, columns). Their lines are padded for the kernel.
    """
    frame, (across, down) = camera.steps.frame, camera.spans()
    x, y = (
        (np.array(span.covered) - span.offset + 0.5) * side / span.length - 0.5
        for span, side in ((across, frame.width), (down, frame.height))
    )
    x, y = np.pad(x, (0, -len(x) % LANES), "edge")[None], y[:, None]
    with np.errstate(all="ignore"):
        if camera.calibration:
            x, y = _distorted(camera.calibration, x, y)
        is_inside = (x + _HALF >= 0) & (x + _HALF < frame.width) & (y + _HALF >= 0) & (y + _HALF < frame.height)
    if not is_inside.any():
        cause = "by this calibration, the model would see no pixel of the frame"
        raise KilnError(cause, "Check its projection_matrix and its rectification_matrix.", camera.steps.camera_info)
    bits = FRACTION_BITS if camera.steps.interpolation == "linear" else 0
    columns, rows = (
        np.floor(np.nan_to_num(each).clip(0, side - 1) * (1 << bits) + _HALF).astype(np.int32) << FRACTION_BITS - bits
        for each, side in ((x, frame.width), (y, frame.height))
    )
    return np.where(is_inside, columns, np.int32(-1)) if camera.calibration else columns, rows


def _distorted(calibration: Calibration, u: Array, v: Array) -> tuple[Array, Array]:
    """Where the camera sees the pixels (u, v) of the rectified picture. What lies behind the camera is NaN."""
    x, y, depth = (a * u + b * v + c for a, b, c in np.reshape(calibration.ray_matrix(), (3, 3)))
    depth = np.where(depth > 0, depth, np.nan)
    x, y = x / depth, y / depth
    square = x * x + y * y
    if calibration.distortion_model == "equidistant":
        angle = np.arctan(radius := np.sqrt(square))
        bent = angle * np.polyval([*calibration.distortion_coefficients[::-1], 1], angle * angle)
        gain = np.where(radius == 0, 1, bent / radius)
        x, y = x * gain, y * gain
    else:
        k1, k2, p1, p2, k3, *divisor = calibration.distortion_coefficients
        gain = np.polyval([k3, k2, k1, 1], square) / np.polyval([*divisor[::-1], 1], square)
        shared = gain + 2 * (p1 * y + p2 * x)
        x, y = x * shared + p2 * square, y * shared + p1 * square
    fx, _, cx, _, fy, cy = calibration.camera_matrix[:6]
    return fx * x + cx, fy * y + cy
