"""The values on a graph's edges while it is traced."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tinygrad import Tensor

from modelkiln.backends.tinygrad.worker.onnx import tensors
from modelkiln.backends.tinygrad.worker.onnx.sizes import Length
from modelkiln.onnx.arrays import Array, read_array
from modelkiln.onnx.graph import SparseTensor, StoredTensor


@dataclass(eq=False)
class Value:
    """A tensor of static shape. Each of its two forms, on the device and on the host, is made on first use.

    `sources` are the model inputs whose values it depends on; with none it is a constant, and has a host form.
    `is_weight` marks what comes from weights, which must reach kernels as data, never as code.
    `is_on_host` says that the host form costs no more than a read.
    `offset_from` says that this single integer is another value plus a constant.
    `chain` counts the operations that tinygrad would fuse into one kernel with it.
    `extent` is the live shape of a value that is padded to `shape`.
    `sizes` holds the integers of a value that was computed from live shapes.
    `slices` names the live slices from which its extent or its sizes come.
    """

    shape: tuple[int, ...]
    dtype: str
    make_tensor: Callable[[], Tensor]
    make_array: Callable[[], Array] | None = None
    sources: frozenset[str] = frozenset()
    is_weight: bool = False
    is_on_host: bool = False
    offset_from: tuple["Value", int] | None = None
    chain: int = 0
    extent: tuple[Length, ...] | None = None
    sizes: Array | None = None
    slices: frozenset[str] = frozenset()

    @cached_property
    def tensor(self) -> Tensor:
        return self.make_tensor()

    @cached_property
    def array(self) -> Array:
        assert self.make_array is not None, "only a constant has a host form"
        return self.make_array()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @staticmethod
    def of_array(array: Array, is_weight: bool = False) -> "Value":
        place = tensors.buffer if is_weight else tensors.literal
        return Value(
            array.shape, array.dtype.name, lambda: place(array), lambda: array, is_weight=is_weight, is_on_host=True
        )

    @staticmethod
    def of_stored(stored: StoredTensor | SparseTensor, folder: Path, is_weight: bool = True) -> "Value":
        if isinstance(stored, SparseTensor) or not is_weight:
            return Value.of_array(read_array(stored, folder), is_weight)
        forms = (lambda: tensors.weight(stored, folder), lambda: read_array(stored, folder))
        return Value(stored.shape, stored.dtype, *forms, is_weight=True, is_on_host=True)

    @staticmethod
    def of_tensor(tensor: Tensor, sources: frozenset[str]) -> "Value":
        return Value(tuple(tensor.shape), tensors.dtype_of(tensor), lambda: tensor, sources=sources)
