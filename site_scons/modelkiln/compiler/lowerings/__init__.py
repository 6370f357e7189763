"""ONNX operators as tinygrad expressions. Importing a module registers its lowerings."""

from modelkiln.compiler.lowerings import (  # noqa: F401
    activations,
    added_by_passes,
    blocks,
    casts,
    classical,
    contrib,
    contrib_quantized,
    convolution,
    elementwise,
    exponentials,
    features,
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
    trees,
    trigonometry,
)
from modelkiln.compiler.lowerings.registry import LOWERINGS, Site

__all__ = ["LOWERINGS", "Site"]
