"""The part of a library's header for an input that takes a camera's frame: its sizes, and the way back to it."""

from collections.abc import Mapping, Sequence
from typing import Any


def declarations(prefix: str, described: Mapping[str, Any]) -> str:
    """C99 and C++11 text for one entry of `metadata["preprocess"]`. `prefix` is an identifier, such as "net_images"."""
    sizes = "\n".join(f"#define {prefix.upper()}_{n.upper()} {described[n]}" for n in ("width", "height", "stride"))
    (scale_x, scale_y), (offset_x, offset_y) = described["scale"], described["offset"]
    lines = [f"double u = (*x - ({offset_x})) / {scale_x!r}, v = (*y - ({offset_y})) / {scale_y!r};"]
    lines += _through_lens(described["camera"]) if "camera" in described else []
    body = "".join(f"  {line}\n" for line in [*lines, "*x = (float)u;", "*y = (float)v;"])
    return f"""/* This input takes the {described["size"]} bytes of one {described["format"]} frame. */
{sizes}

/* Maps a point of the model's input, such as a box's corner, to the frame. (0, 0) is a picture's top left corner. */
static inline void {prefix}_to_frame(float *x, float *y) {{
{body}}}
"""


def _through_lens(camera: Mapping[str, Any]) -> list[str]:
    """Statements that take (u, v) from the rectified picture to the frame."""
    rows = [camera["ray_matrix"][start : start + 3] for start in (0, 3, 6)]
    a, b, w = (f"{row[0]!r} * (u - 0.5) + {row[1]!r} * (v - 0.5) + {row[2]!r}" for row in rows)
    lines = [
        "/* A calibration counts from the first pixel's centre. */",
        f"const double w = {w};",
        f"const double a = ({a}) / w;",
        f"const double b = ({b}) / w;",
        "const double r2 = a * a + b * b;",
    ]
    if camera["distortion_model"] == "equidistant":
        lines += [
            "const double r = sqrt(r2), t = atan(r), t2 = t * t;",
            f"const double gain = r > 0 ? t / r * ({_series('t2', camera['distortion_coefficients'])}) : 1;",
        ]
        a, b = "a * gain", "b * gain"
    else:
        k1, k2, p1, p2, k3, *divisor = camera["distortion_coefficients"]
        radial = f"({_series('r2', [k1, k2, k3])}) / ({_series('r2', divisor)})"
        lines.append(f"const double gain = {radial} + 2 * ({p1!r} * b + {p2!r} * a);")
        a, b = f"a * gain + {p2!r} * r2", f"b * gain + {p1!r} * r2"
    fx, _, cx, _, fy, cy = camera["camera_matrix"][:6]
    return [*lines, f"u = {fx!r} * ({a}) + {cx!r} + 0.5;", f"v = {fy!r} * ({b}) + {cy!r} + 0.5;"]


def _series(variable: str, coefficients: Sequence[float]) -> str:
    """The text of 1 + c1 x + c2 x^2 and so on."""
    return "1" + "".join(f" + {variable} * ({each!r}" for each in coefficients) + ")" * len(coefficients)
