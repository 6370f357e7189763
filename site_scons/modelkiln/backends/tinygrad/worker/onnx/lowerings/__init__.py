"""ONNX operators as tinygrad expressions. Importing a module registers its lowerings."""

from modelkiln.backends.tinygrad.worker.onnx.lowerings import (  # noqa: F401
    activations,
    borrowed,
    casts,
    classical,
    contrib,
    contrib_quantized,
    convolution,
    elementwise,
    exponentials,
    indexing,
    movement,
    normalization,
    quantized,
    recurrent,
    reduction,
    resize,
    sampling,
    scatter,
    signal,
    transformer,
    trigonometry,
)
from modelkiln.backends.tinygrad.worker.onnx.lowerings.registry import LOWERINGS, Site

__all__ = ["LOWERINGS", "Site"]
