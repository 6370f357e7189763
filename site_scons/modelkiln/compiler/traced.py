"""A tensor as the interpreter sees it while a model is recorded or emitted."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tinygrad import Tensor

from modelkiln.compiler import tensors
from modelkiln.compiler.sizes import Length
from modelkiln.onnx.arrays import Array, blocks, read_array
from modelkiln.onnx.graph import SparseTensor, StoredTensor

Blocks = Callable[[], Iterable[bytes | memoryview]]


@dataclass(eq=False)
class Traced:
    """A tensor of static shape. Its tinygrad tensor, and a constant's numpy array, are each made on first use."""

    shape: tuple[int, ...]
    dtype: str
    make_tensor: Callable[[], Tensor]
    make_array: Callable[[], Array] | None = None
    # The model inputs whose values it depends on. A constant has none.
    sources: frozenset[str] = frozenset()
    # Whether it comes from weights, which must reach kernels as data and never as code.
    is_weight: bool = False
    # Whether it is a constant that only has to be read.
    is_host_constant: bool = False
    # For a weight in the ONNX file, the function that reads its bytes.
    blocks: Blocks | None = None
    # For a single number that is another one plus a constant: what identifies that other number, and the constant.
    offset_from: tuple[object, float] | None = None
    # The length of the run of elementwise operations that ends here, which tinygrad would fuse into one kernel.
    chain: int = 0
    # For a tensor that is padded to `shape`, its true shape at run time.
    extent: tuple[Length, ...] | None = None
    # For a tensor that was computed from such true shapes, its elements as symbolic sizes.
    sizes: Array | None = None
    # The labels of the live slices and lengths that its extent or its sizes depend on.
    slices: frozenset[str] = frozenset()
    # For a mask, where it is true and how often. Exporters repeat NonZero, and a shared count proves equal sizes.
    true_positions: tuple[Tensor, Length] | None = field(default=None, init=False)

    @cached_property
    def tensor(self) -> Tensor:
        return self.make_tensor()

    @property
    def has_tensor(self) -> bool:
        return "tensor" in vars(self)

    @cached_property
    def array(self) -> Array:
        assert self.make_array is not None, "only a constant has elements at build time"
        return self.make_array()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_dynamic_size(self) -> bool:
        """Whether it is padded, or was computed from the true shape of a padded tensor."""
        return bool(self.extent) or self.sizes is not None

    @staticmethod
    def constant(
        shape: tuple[int, ...], dtype: str, load: Callable[[], Array], is_weight: bool, blocks: Blocks | None = None
    ) -> "Traced":
        def place() -> Tensor:
            if blocks:
                return tensors.weight(shape, dtype, blocks())
            return tensors.buffer(load()) if is_weight else tensors.literal(load())

        return Traced(shape, dtype, place, load, is_weight=is_weight, is_host_constant=True, blocks=blocks)

    @staticmethod
    def of_array(array: Array, is_weight: bool = False) -> "Traced":
        return Traced.constant(array.shape, array.dtype.name, lambda: array, is_weight)

    @staticmethod
    def of_stored(stored: StoredTensor | SparseTensor, folder: Path, is_weight: bool = True) -> "Traced":
        if isinstance(stored, SparseTensor) or not is_weight:
            return Traced.of_array(read_array(stored, folder), is_weight)
        return Traced.constant(
            stored.shape, stored.dtype, lambda: read_array(stored, folder), True, lambda: blocks(stored, folder)
        )

    @staticmethod
    def of_tensor(tensor: Tensor, sources: frozenset[str]) -> "Traced":
        return Traced(tuple(tensor.shape), tensors.dtype_of(tensor), lambda: tensor, sources=sources)


def sources_of(values: Iterable[Traced | None]) -> frozenset[str]:
    return frozenset().union(*(value.sources for value in values if value))
