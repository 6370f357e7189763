"""Reads a ROS `camera_info` YAML file. Only a worker does so, as it takes PyYAML."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.base.errors import KilnError, about, printable
from modelkiln.base.files import LFS_POINTER

# Such a file has about a kilobyte.
MOST_BYTES = 64 << 10
# PyYAML takes minutes over brackets that nest thousands deep.
_MOST_BRACKETS = 200
# How many coefficients each distortion model has.
MODELS = {"plumb_bob": 5, "rational_polynomial": 8, "equidistant": 4}
# What a CameraInfo message calls the entries, as `ros2 topic echo` prints one.
_IN_A_MESSAGE = {"image_width": "width", "image_height": "height", "distortion_coefficients": "d"}
_IN_A_MESSAGE |= {"camera_matrix": "k", "rectification_matrix": "r", "projection_matrix": "p"}
_CALIBRATE = "Give the file that ROS's camera_calibration writes"

Numbers = tuple[float, ...]


@dataclass(frozen=True)
class Calibration:
    """A camera's numbers. Each matrix is 3 by 3, row after row: the projection's last column plays no part."""

    distortion_model: str
    distortion_coefficients: Numbers
    camera_matrix: Numbers
    rectification_matrix: Numbers
    projection_matrix: Numbers

    def ray_matrix(self) -> Numbers:
        """The inverse of projection times rectification, which takes a rectified pixel to a ray of the camera."""
        p, r = self.projection_matrix, self.rectification_matrix
        m = [[sum(p[3 * i + k] * r[3 * k + j] for k in range(3)) for j in range(3)] for i in range(3)]
        adjugate = [
            m[j - 2][i - 2] * m[j - 1][i - 1] - m[j - 2][i - 1] * m[j - 1][i - 2] for i in range(3) for j in range(3)
        ]
        determinant = sum(m[0][k] * adjugate[3 * k] for k in range(3))
        if not 1e-9 < abs(determinant) < math.inf:
            raise KilnError("its projection_matrix or its rectification_matrix has no inverse", _CALIBRATE)
        return tuple(entry / determinant for entry in adjugate)


def require_small(path: Path) -> None:
    if path.is_file() and (size := path.stat().st_size) > MOST_BYTES:
        raise KilnError(f"it has {size:,} bytes, too many for a camera_info file", f"{_CALIBRATE}.", path)


def read_camera_info(path: Path, width: int, height: int) -> Calibration:
    """The calibration of a camera whose frames have this size."""
    require_small(path)
    with about(path):
        entries = _entries(_document(path))
        size = [_number(_entry(entries, name), name) for name in ("image_width", "image_height")]
        if size != [width, height]:
            raise KilnError(
                f"it calibrates frames of {size[0]:g}x{size[1]:g}, and this frame is {width}x{height}",
                "Calibrate the camera at the frame's size",
            )
        camera, rectification = (_matrix(entries, name, 3) for name in ("camera_matrix", "rectification_matrix"))
        if min(camera[0], camera[4]) <= 0 or camera[6:] != (0, 0, 1):
            cause = "its camera_matrix is not [fx, 0, cx, 0, fy, cy, 0, 0, 1] with fx and fy above 0"
            raise KilnError(cause, _CALIBRATE)
        found = Calibration(*_distortion(entries), camera, rectification, _matrix(entries, "projection_matrix", 4))
        found.ray_matrix()
    return found


def _document(path: Path) -> Any:
    """The file as PyYAML's nodes. Those keep their lines, and leave as text a number such as 1e-05."""
    try:
        import yaml
    except ImportError:
        raise KilnError("reading it needs PyYAML", f"Install it: {sys.executable} -m pip install PyYAML") from None
    try:
        if (data := path.read_bytes()).startswith(LFS_POINTER):
            raise KilnError("this is a Git LFS pointer", "Run `git lfs pull`")
        if data.count(b"[") + data.count(b"{") > _MOST_BRACKETS:
            raise KilnError("it has too many lists for a camera_info file", _CALIBRATE)
        # OpenCV before 5 starts with a line that is no YAML. A topic's echo has a document for each message.
        return next(yaml.compose_all(data.replace(b"%YAML:", b"#YAML:"), yaml.BaseLoader), None)
    except OSError as error:
        raise KilnError(f"cannot read it: {error.strerror}", "Check the path") from None
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise KilnError(f"it is not valid YAML{where}: {printable(cause):.200}", _CALIBRATE) from None
    except (yaml.YAMLError, RecursionError):
        raise KilnError("it is not YAML text in UTF-8 or UTF-16", _CALIBRATE) from None


def _entries(node: Any) -> dict[str, Any]:
    """A mapping's nodes, by their keys in lower case. Any other node has none."""
    entries: dict[str, Any] = {}
    for key, value in node.value if node and node.id == "mapping" else ():
        if entries.setdefault(name := _text(key).lower(), value) is not value:
            raise KilnError(f"line {key.start_mark.line + 1} gives {name:.40} a second time", "Keep one")
    return entries


def _entry(entries: dict[str, Any], name: str) -> Any:
    if not (node := entries.get(name) or entries.get(_IN_A_MESSAGE[name])):
        raise KilnError(f"it has no {name}", _CALIBRATE)
    return node


def _text(node: Any) -> str:
    return printable(node.value.strip()) if node.id == "scalar" else f"a {node.id}"


def _number(node: Any, name: str) -> float:
    try:
        number = float(_text(node))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise KilnError(f'{name} has "{_text(node):.40}" at line {node.start_mark.line + 1}', "Give a finite number")
    return number


def _data(entries: dict[str, Any], name: str) -> Numbers:
    data = _entries(matrix := _entry(entries, name)).get("data", matrix)
    if data.id != "sequence":
        raise KilnError(f"its {name} has no data list", _CALIBRATE)
    return tuple(_number(node, name) for node in data.value)


def _matrix(entries: dict[str, Any], name: str, columns: int) -> Numbers:
    if len(data := _data(entries, name)) != 3 * columns:
        raise KilnError(f"its {name} has {len(data)} numbers", f"Give {3 * columns}")
    return tuple(number for index, number in enumerate(data) if index % columns < 3)


def _distortion(entries: dict[str, Any]) -> tuple[str, Numbers]:
    # Some releases of camera_calibration write the second key. As ROS does, take a file with neither for a plumb_bob.
    named = entries.get("distortion_model") or entries.get("camera_model")
    model = _text(named).lower() if named else "plumb_bob"
    if model not in MODELS:
        raise KilnError(f'there is no distortion_model "{model:.40}"', f"Choose from {', '.join(MODELS)}")
    data, count = _data(entries, "distortion_coefficients"), MODELS[model]
    if not named and len(data) != count:
        raise KilnError(f"it has {len(data)} coefficients, and no distortion_model", f"Name one of {', '.join(MODELS)}")
    # Tools leave out plumb_bob's k3, and write zeros for the terms of OpenCV's larger models.
    if len(data) < count - (model == "plumb_bob") or any(data[count:]):
        raise KilnError(f"it has {len(data)} distortion_coefficients", f"Give the {count} of {model}")
    return model, (*data, 0.0)[:count]
