"""Non-maximum suppression and distinct rows, with results padded to their largest size."""

import functools

from tinygrad import Tensor, dtypes

from modelkiln.compiler import tensors
from modelkiln.compiler.lowerings import ordering, own_kernels
from modelkiln.compiler.lowerings.indexing import gather, gather_elements, step_of
from modelkiln.compiler.lowerings.ordering import LAST_KEY
from modelkiln.onnx.operators import MAX_STEPS

# The boxes that one round decides: a bit for each in an int32.
_BLOCK = 31
_MOST_WORDS = 32


def corners_of(boxes: Tensor, centred: int) -> Tensor:
    """Each box as its lower corner and then its upper one."""
    a, b = boxes[..., :2].float(), boxes[..., 2:].float()
    return Tensor.cat(*((a - b / 2, a + b / 2) if centred else (a.minimum(b), a.maximum(b))), dim=-1).contiguous()


def suppress(corners: Tensor, scores: Tensor, candidates: Tensor, limit: Tensor, most: int) -> Tensor:
    """For each image and class, the `most` best candidates that overlap no better one that was kept; then -1."""
    batch, classes, size = scores.shape
    keys = candidates.where(~ordering.keys_of(scores.float())[0], LAST_KEY).reshape(-1, size).contiguous()
    if own_kernels.are_available():
        return own_kernels.suppress(corners, keys, limit, most)
    if size > _BLOCK * MAX_STEPS:
        raise NotImplementedError(f"its {size:,} boxes are more than this target's limit of {_BLOCK * MAX_STEPS:,}")
    order, spare = ordering.argsort([keys]), -size % _BLOCK
    images = Tensor.arange(batch * classes)[:, None] // classes
    ranked = gather(corners.reshape(-1, 4), images * size + order).pad((None, (0, spare), None))
    alive = (gather_elements(keys, order, axis=1) != LAST_KEY).pad((0, spare))
    kept = _survivors(ranked.contiguous(), alive.contiguous(), limit)[:, :size]
    best = ordering.argsort([(~kept).int()])[:, :most]
    return gather_elements(kept.where(order, -1).contiguous(), best, axis=1)


def _overlap(a: Tensor, b: Tensor, limit: Tensor) -> Tensor:
    high, wide = (a[..., i + 2].minimum(b[..., i + 2]) - a[..., i].maximum(b[..., i]) for i in (0, 1))
    first, second = ((box[..., 2] - box[..., 0]) * (box[..., 3] - box[..., 1]) for box in (a, b))
    return (high > 0) & (wide > 0) & (high * wide / (first + second - high * wide) > limit)


def _survivors(ranked: Tensor, alive: Tensor, limit: Tensor) -> Tensor:
    """Each round settles one block of boxes among themselves, and then strikes out the later ones that they cover."""
    rows, size = alive.shape
    blocks, lane = ranked.reshape(rows, -1, _BLOCK, 4), Tensor.arange(_BLOCK)
    bits = tensors.filled_like(lane, 1) << lane
    covers = _overlap(blocks[:, :, :, None], blocks[:, :, None], limit) & (lane > lane[:, None])
    masks = covers.where(bits, 0).sum(-1).contiguous()
    for block in range(size // _BLOCK):
        word = step_of(alive.reshape(rows, -1, _BLOCK).where(bits, 0).sum(-1).contiguous(), block, 1)
        covered = step_of(masks, block, 1)
        for bit in range(_BLOCK - 1):
            word = word & ~(covered[:, bit] & -((word >> bit) & 1))
        settled = (word.contiguous()[:, None] & bits) != 0
        later = Tensor.arange(size) > ordering.as_data(block * _BLOCK) + lane[:, None]
        struck = settled[..., None] & later & _overlap(step_of(blocks, block, 1)[:, :, None], ranked[:, None], limit)
        alive = (alive & (struck.cast(dtypes.int32).max(1) == 0)).contiguous()
    return alive


def distinct(rows: Tensor, size: Tensor, in_order: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Among a matrix's first `size` rows: each distinct one's first position, each row's group, the groups' sizes,
    and their number. Groups ascend if `in_order`, and otherwise come as they first occur."""
    index = Tensor.arange(rows.shape[0])
    present = index < size
    words = [word for column in range(rows.shape[1]) for word in ordering.keys_of(rows[:, column])]
    if len(words) > _MOST_WORDS:
        raise NotImplementedError(f"it compares slices of at most {4 * _MOST_WORDS} bytes")
    keys = Tensor.stack(*(present.where(word, LAST_KEY) for word in words)).contiguous()
    order = ordering.argsort(keys.split(1))[0]
    ordered = gather(keys, order, axis=1)
    differs = functools.reduce(Tensor.bitwise_or, (ordered != ordered.pad((1, -1))).split(1))[0]
    opens = (present & (differs | (index == 0))).contiguous()
    starts, count = ordering.positions(opens)
    firsts, sizes = gather(order, starts), ((index + 1 < count).where(starts.pad((-1, 1)), size) - starts).contiguous()
    groups = gather(ordering.running_total(opens.int()) - 1, ordering.argsort([order[None]])[0])
    if not in_order:
        moved = ordering.argsort([(index < count).where(firsts, LAST_KEY)[None]])
        firsts, sizes = gather(firsts, moved[0]), gather(sizes, moved[0])
        groups = gather(ordering.argsort([moved])[0], groups)
    return firsts, groups, sizes, count
