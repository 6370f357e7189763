"""What a camera's frame must become, in plain numpy. Of the compiler's description, it reads only the user's settings.

The steps are those of docs/cameras.md, with its rounding, so a right artifact has exactly these pixels.
"""

import functools
from collections.abc import Mapping

import numpy as np

from modelkiln.cameras.camera_info import Calibration
from modelkiln.cameras.inputs import CameraInput
from modelkiln.cameras.options import Frame
from modelkiln.onnx.arrays import Array

_LUMA = {"bt601": (0.299, 0.587, 0.114), "bt709": (0.2126, 0.7152, 0.0722)}


def preprocessed(cameras: Mapping[str, CameraInput], inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The inputs as the ONNX file takes them."""
    return {name: picture_of(cameras[name], array) if name in cameras else array for name, array in inputs.items()}


def picture_of(camera: CameraInput, data: Array) -> Array:
    steps = camera.steps
    planes, (x, y, is_seen) = _planes(steps.frame, data), _positions(camera)
    (left, right_share), (top, lower_share) = np.divmod(x, 128), np.divmod(y, 128)
    planes = np.pad(planes, ((0, 1), (0, 1), (0, 0)))
    right_share, lower_share = right_share[:, None], lower_share[:, None]
    upper, lower = (
        planes[row, left] * (128 - right_share) + planes[row, left + 1] * right_share for row in (top, top + 1)
    )
    samples = (upper * (128 - lower_share) + lower * lower_share) // 128 / 128
    colours = _colours(steps.frame, samples, camera.depth)
    pixels = np.full((camera.height, camera.width, camera.depth), steps.pad, np.float32)
    pixels[is_seen] = colours[:, ::-1] if steps.channels == "bgr" else colours
    values = (pixels - np.array(steps.mean, np.float32)) * (1 / np.array(steps.std)).astype(np.float32)
    ordered = values if camera.is_channels_last else values.transpose(2, 0, 1)
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(ordered, camera.dtype).reshape(camera.shape)


def _planes(frame: Frame, data: Array) -> Array:
    """The frame as (height, width, components). Each pixel takes the chroma of its block."""
    width, height = frame.width, frame.height
    assert frame.stride
    rows, rest = data[: height * frame.stride].reshape(height, -1), data[height * frame.stride :]
    if frame.format == "mono8":
        return rows[:, :width, None]
    if frame.format in ("rgb8", "bgr8"):
        return rows[:, : 3 * width].reshape(height, width, 3)[..., :: 1 if frame.format == "rgb8" else -1]
    if frame.format in ("yuyv", "uyvy"):
        even, odd = rows[:, 0 : 2 * width : 2], rows[:, 1 : 2 * width : 2]
        luma, both = (even, odd) if frame.format == "yuyv" else (odd, even)
        chroma = both.reshape(height, -1, 2)
    elif frame.format == "nv12":
        luma, chroma = rows[:, :width], rest.reshape(height // 2, -1)[:, :width].reshape(height // 2, -1, 2)
    else:
        luma, chroma = rows[:, :width], rest.reshape(2, height // 2, -1)[..., : width // 2].transpose(1, 2, 0)
    return np.dstack([luma, chroma.repeat(height // len(chroma), 0).repeat(2, 1)])


def _colours(frame: Frame, samples: Array, depth: int) -> Array:
    """Whole red, green and blue levels, or a grey level, for each row of components."""
    luma = np.array(_LUMA[frame.matrix])
    if frame.format in ("mono8", "rgb8", "bgr8"):
        matrix = np.ones((depth, 1)) if frame.format == "mono8" else np.eye(3) if depth == 3 else luma[None]
    else:
        black, spans = (16, [219, 224, 224]) if frame.range == "limited" else (0, [255, 255, 255])
        differences = (np.eye(3)[[2, 0]] - luma) / (2 - 2 * luma[[2, 0], None])
        matrix = np.linalg.inv(np.vstack([luma, differences]) * np.array(spans)[:, None] / 255)
        matrix, samples = matrix if depth == 3 else luma[None] @ matrix, samples - [black, 128, 128]
    levels: Array = np.floor(samples @ (np.round(matrix.T * 8192) / 8192) + 0.5).clip(0, 255)
    return levels


@functools.lru_cache(maxsize=8)
def _positions(camera: CameraInput) -> tuple[Array, Array, Array]:
    """The column and row, in 128ths of a pixel, of each pixel that shows the frame. Then the mask of those pixels."""
    steps = camera.steps
    source, target = np.array([steps.frame.width, steps.frame.height]), np.array([camera.width, camera.height])
    scaled = target
    if steps.fit != "stretch":
        axis = (np.argmin if steps.fit == "letterbox" else np.argmax)(target / source)
        scaled = np.maximum(np.round(source * target[axis] / source[axis]), 1)
    centres = np.dstack(np.meshgrid(*map(np.arange, target))) + 0.5 - np.trunc((target - scaled) / 2)
    is_seen, points = ((centres > 0) & (centres < scaled)).all(2), centres / scaled * source - 0.5
    # The small term makes a tie round up, whatever the last bits of a float64 are.
    half = 0.500001
    if camera.calibration:
        with np.errstate(all="ignore"):
            points = _through_lens(camera.calibration, points)
            is_seen &= ((points + half >= 0) & (points + half < source)).all(2)
    parts = 128 if steps.interpolation == "linear" else 1
    x, y = (np.floor(points[is_seen].clip(0, source - 1) * parts + half) * (128 // parts)).astype(np.int32).T
    return x, y, is_seen


def _through_lens(calibration: Calibration, points: Array) -> Array:
    """For points of the rectified picture, the points of the frame. The formulas are those in OpenCV's manual."""
    matrices = (calibration.camera_matrix, calibration.rectification_matrix, calibration.projection_matrix)
    camera, rectification, projection = (np.reshape(each, (3, 3)) for each in matrices)
    rays = np.dstack([points, np.ones(points.shape[:2])]) @ np.linalg.inv(projection @ rectification).T
    x, y = (np.where(rays[..., 2] > 0, rays[..., axis] / rays[..., 2], np.nan) for axis in (0, 1))
    r = np.hypot(x, y)
    if calibration.distortion_model == "equidistant":
        theta, direction = np.arctan(r), np.arctan2(y, x)
        bent = theta + sum(k * theta ** (2 * n + 3) for n, k in enumerate(calibration.distortion_coefficients))
        seen = [bent * np.cos(direction), bent * np.sin(direction)]
    else:
        k1, k2, p1, p2, k3, k4, k5, k6 = (*calibration.distortion_coefficients, 0, 0, 0)[:8]
        radial = (1 + k1 * r**2 + k2 * r**4 + k3 * r**6) / (1 + k4 * r**2 + k5 * r**4 + k6 * r**6)
        seen = [
            x * radial + 2 * p1 * x * y + p2 * (r**2 + 2 * x**2),
            y * radial + p1 * (r**2 + 2 * y**2) + 2 * p2 * x * y,
        ]
    pixels: Array = np.dstack(seen) * np.diag(camera)[:2] + camera[:2, 2]
    return pixels
