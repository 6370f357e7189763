"""What a device computes differently from IEEE arithmetic, in words for the receipt."""

import os

_UNSPECIFIED = "may flush subnormal numbers to zero, and approximates powers, logarithms and reciprocals"
_BY_DEVICE = {
    "AMD": "this GPU approximates powers and logarithms",
    "CL": f"an OpenCL device {_UNSPECIFIED}",
    "CUDA": (
        "tensor cores keep about 21 bits of a float32 product, and modelkiln's own kernels use the GPU's approximate "
        "exponential"
    ),
    "METAL": f"an Apple GPU {_UNSPECIFIED}",
    "QCOM": f"an Adreno GPU {_UNSPECIFIED}",
}


def approximations_on(device: str, is_exact: bool) -> list[str]:
    """`is_exact` says that tinygrad's algebra is turned off."""
    found = [_BY_DEVICE.get("CL" if device == "GPU" else device)]
    if os.environ.get("FLOAT16", "0") != "0" and os.environ.get("IMAGE", "0") != "0":
        found.append("under FLOAT16=1, products round their operands to float16")
    if not is_exact:
        found.append("this tinygrad tree's algebra could not be turned off, so it may reorder float arithmetic")
    return list(filter(None, found))
