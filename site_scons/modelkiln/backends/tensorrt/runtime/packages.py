"""The TensorRT packages, by their names on PyPI."""

from modelkiln.base.errors import KilnError

FULL, RTX = "tensorrt", "tensorrt-rtx"
# Those that build.
PACKAGES = (FULL, RTX)
# It has no builder, and loads only version-compatible plans from the full package.
LEAN = "tensorrt-lean"
TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"


def not_installed(wanted: str | None) -> KilnError:
    advice = f"pip install {wanted}" if wanted else "pip install tensorrt, or tensorrt-rtx to build with no GPU"
    return KilnError(f"{wanted or 'TensorRT'} is not installed for this interpreter", f"Name another, or {advice}")
