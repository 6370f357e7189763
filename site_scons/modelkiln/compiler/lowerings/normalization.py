"""Normalizations."""

from tinygrad import Tensor

from modelkiln.compiler import backend
from modelkiln.compiler.lowerings import own_kernels, totals
from modelkiln.compiler.lowerings.floats import absolute, quotient, square_root
from modelkiln.compiler.lowerings.registry import Ints, Site, along, lowers


@lowers("BatchNormalization", widen=True)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> list[Tensor]:
    running = []
    if training_mode:
        axes = [axis for axis in range(x.ndim) if axis != 1]
        centre = totals.mean(x, axes)
        now = (centre.flatten(), totals.mean((x - centre).square(), axes).flatten())
        running = [old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), now, strict=True)]
        mean, variance = now

    def channels(vector: Tensor) -> Tensor:
        return along(vector, 1, x.ndim) if spatial else vector

    return [
        ((x - channels(mean)) * channels(scale * (variance + epsilon).rsqrt()) + channels(bias)).cast(x.dtype),
        *running,
    ]


def _standardized(x: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    axes = tuple(range(axis % x.ndim, x.ndim))
    mean = totals.mean(x, axes)
    inverse_deviation = (totals.mean((x - mean).square(), axes) + epsilon).rsqrt()
    return (x - mean) * inverse_deviation, mean, inverse_deviation


@lowers("LayerNormalization", widen=True, reduces=True)
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    standard, mean, inverse_deviation = _standardized(x, axis, epsilon)
    return [standard * scale if bias is None else standard * scale + bias, mean, inverse_deviation]


@lowers("RMSNormalization", "SimplifiedLayerNormalization", widen=True, reduces=True)
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return x * (totals.mean(x.square(), range(axis % x.ndim, x.ndim)) + epsilon).rsqrt() * scale


@lowers("InstanceNormalization", widen=True, reduces=True)
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _standardized(x, 2, epsilon)[0] * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


@lowers("GroupNormalization", widen=True, reduces=True)
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, site: Site
) -> Tensor:
    standard = _standardized(x.reshape(x.shape[0], num_groups, -1), 2, epsilon)[0]
    # The scale and bias are a group's before opset 21, and a channel's since.
    standard = standard.reshape(x.shape) if site.opset >= 21 else standard
    return (standard * along(scale, 1, standard.ndim) + along(bias, 1, standard.ndim)).reshape(x.shape)


@lowers("MeanVarianceNormalization", widen=True, reduces=True)
def mean_variance_norm(x: Tensor, *, axes: Ints = (0, 2, 3)) -> Tensor:
    """The standard's own formula subtracts two mean squares, which may leave less than zero."""
    centred = x - totals.mean(x, axes)
    return centred / (square_root(totals.mean(centred.square(), axes)) + 1e-9)


@lowers("LpNormalization", widen=True, reduces=True)
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = totals.total(absolute(x), [axis]) if p == 1 else square_root(totals.total(x.square(), [axis]))
    # Stored, as the root would otherwise be taken for each element.
    norm = norm.contiguous() if own_kernels.suits(x) else norm
    return (norm == 0).where(0, quotient(x, norm))


@lowers("LRN", widen=True, reduces=True)
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = x.square().transpose(1, -1).pad(((size - 1) // 2, size // 2))
    return x * (bias + alpha / size * backend.current().windows(squares, (size,)).sum(-1).transpose(1, -1)) ** -beta
