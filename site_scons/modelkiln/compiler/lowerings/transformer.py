"""The com.microsoft operators into which onnxruntime's optimizer fuses a transformer."""

from typing import Any

from tinygrad import Tensor

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings import own_kernels
from modelkiln.compiler.lowerings.exponentials import tanh
from modelkiln.compiler.lowerings.indexing import gather, tensor_scatter
from modelkiln.compiler.lowerings.normalization import layer_norm
from modelkiln.compiler.lowerings.reduction import matmul
from modelkiln.compiler.lowerings.registry import Ints, lowers, single

# The score of a key that cannot be seen. It is finite, so that a row with none gives no NaN.
_HIDDEN = -1e30


@lowers("com.microsoft.EmbedLayerNormalization", widen=True, reduces=True)
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    placed = positions[: ids.shape[1]] if position_ids is None else gather(positions, position_ids)
    total = gather(words, ids) + placed
    total = total if segment_ids is None else total + gather(segments, segment_ids)
    lengths = (tensors.filled_like(ids, 0) if mask is None else mask == 1).sum(1).int()
    return [layer_norm(total, scale, bias, epsilon=epsilon)[0], lengths, total]


def _heads(x: Tensor, count: int) -> Tensor:
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], count, -1).transpose(1, 2)


def _product(a: Tensor, b: Tensor, is_transposed: bool = False) -> Tensor:
    if own_kernels.suits(a, 1) and own_kernels.suits(b) and a.shape[:-2] == b.shape[:-2]:
        return own_kernels.times_live(a, b, is_transposed)
    return matmul(a, b.transpose(-1, -2) if is_transposed else b)


def _visible(mask: Tensor, batch: int, keys: int) -> Tensor:
    """A mask of zeros and ones, or each row's end followed by each row's start, as (batch, 1, query, key)."""
    if mask.ndim in (2, 3):
        return (mask > 0).reshape(mask.shape[0], 1, -1, mask.shape[-1])
    if mask.shape not in ((batch,), (2 * batch,)):
        raise NotImplementedError(f"a mask of shape {mask.shape} is not supported")
    key, edges = Tensor.arange(keys), mask.reshape(-1, batch, 1, 1, 1)
    return (key < edges[0]) & (key >= (edges[1] if edges.shape[0] == 2 else 0))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Tensor:
    (batch, _, queries, width), keys = q.shape, k.shape[2]
    scores = _product(q, k, is_transposed=True) * (scale or width**-0.5)
    scores = scores if bias is None else scores + bias
    if mask is not None:
        scores = _visible(mask, batch, keys).where(scores, scores + mask_filter_value)
    if unidirectional:
        scores = (Tensor.arange(keys) <= Tensor.arange(queries)[:, None] + (keys - queries)).where(
            scores, tensors.least(q.dtype)
        )
    return _product(own_kernels.softmax(scores), v).transpose(1, 2).flatten(2)


@lowers("com.microsoft.Attention", widen=True, reduces=True)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **scoring: Any,
) -> list[Tensor | None]:
    if do_rotary or past_present_share_buffer:
        raise NotImplementedError("do_rotary and past_present_share_buffer are not supported")
    packed = own_kernels.matmul(x, weights) if own_kernels.suits(weights) else matmul(x, weights)
    packed = (packed if bias is None else packed + bias).contiguous()
    q, k, v = (_heads(part, num_heads) for part in packed.split(list(qkv_hidden_sizes) or packed.shape[2] // 3, 2))
    if past is not None and past.numel():
        k, v = past[0].cat(k, dim=2), past[1].cat(v, dim=2)
    return [_attend(q, k, v, mask, score_bias, **scoring), k.stack(v) if k.shape == v.shape else None]


@lowers("com.microsoft.MultiHeadAttention", widen=True, reduces=True)
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    *,
    num_heads: int,
    **scoring: Any,
) -> list[Tensor]:
    if k is None or v is None:
        raise NotImplementedError("packed queries, keys and values are not supported")
    if bias is not None:
        width = q.shape[2]
        q = q + bias[:width]
        # Keys and values that come in heads are a cache, and have their bias already.
        if k.ndim == 3:
            k, v = k + bias[width : 2 * width], v + bias[2 * width :]
    q, k, v = (_heads(x, num_heads) for x in (q, k, v))
    if past_k is not None and past_v is not None and past_k.numel():
        k, v = past_k.cat(k, dim=2), past_v.cat(v, dim=2)
    return [_attend(q, k, v, mask, score_bias, **scoring), k, v]


@lowers("com.microsoft.RotaryEmbedding", widen=True)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    width = rotary_embedding_dim or 2 * cosines.shape[1]
    heads = _heads(x, num_heads if rotary_embedding_dim else x.shape[2] // width)
    if positions.ndim < 2:
        positions = positions.reshape(1, 1) + Tensor.arange(heads.shape[2])
    cos, sin = (gather(table, positions)[:, None, :, : width // 2] for table in (cosines, sines))
    turned, kept = heads[..., :width], heads[..., width:]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    turned = Tensor.stack(a * cos - b * sin, a * sin + b * cos, dim=-1 if interleaved else -2).flatten(-2)
    result = turned.cat(kept, dim=-1) if kept.numel() else turned
    return result if x.ndim == 4 else result.transpose(1, 2).flatten(2)


@lowers("com.microsoft.GroupQueryAttention", widen=True, reduces=True)
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_k: Tensor | None,
    past_v: Tensor | None,
    last_keys: Tensor,
    total: Any,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
) -> list[Tensor]:
    if k is None or v is None:
        q, k, v = _heads(q, num_heads + 2 * kv_num_heads).split([num_heads, kv_num_heads, kv_num_heads], 1)
    q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    (batch, _, queries, width), ends = q.shape, last_keys.int().reshape(-1, 1) + 1
    # A first prompt is padded on the right, and starts at 0 whatever its length.
    before = tensors.filled_like(ends, 0) if single(total) == queries else ends - queries
    at = before + Tensor.arange(queries)
    if do_rotary:
        assert cosines is not None and sines is not None, "do_rotary needs cos_cache and sin_cache"
        turned = at if positions is None else positions
        q, k = (
            rotary_embedding(
                x,
                turned,
                cosines,
                sines,
                interleaved=rotary_interleaved,
                num_heads=1,
                rotary_embedding_dim=2 * cosines.shape[1],
            )
            for x in (q, k)
        )
    length = max(single(total), 0 if past_k is None else past_k.shape[2])
    k, v = (_appended(past, new, before, length) for past, new in ((past_k, k), (past_v, v)))
    scores = _product(q.reshape(batch, kv_num_heads, -1, width), k, is_transposed=True) * (scale or width**-0.5)
    scores = (tanh(scores / softcap) * softcap if softcap else scores).reshape(batch, num_heads, queries, length)
    scores = scores if score_bias is None else scores + score_bias.pad((0, length - score_bias.shape[-1]))
    key, at = Tensor.arange(length), at[:, None, :, None]
    visible = (key <= at) & (key < ends[:, None, None])
    visible = visible & (key > at - local_window_size) if local_window_size > 0 else visible
    shares = own_kernels.softmax(visible.where(scores, _HIDDEN)).reshape(batch, kv_num_heads, -1, length)
    return [_product(shares, v).reshape(batch, num_heads, queries, width).transpose(1, 2).flatten(2), k, v]


def _appended(past: Tensor | None, new: Tensor, before: Tensor, length: int) -> Tensor:
    """A cache of `length` entries: each row's `before` old ones, the new ones, then zeros."""
    shape = (*new.shape[:2], length, new.shape[3])
    if past is None or not past.numel():
        kept = tensors.filled(shape, 0, tensors.dtype_of(new))
    else:
        is_old = Tensor.arange(length)[:, None] < before[:, None, None]
        kept = is_old.where(past.pad((0, 0, 0, length - past.shape[2])), 0)
    return tensor_scatter(kept, new, before.flatten()).contiguous()
