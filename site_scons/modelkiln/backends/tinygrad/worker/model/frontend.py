"""What a `Program` needs from a front end: our compiler, or the tree's own `OnnxRunner`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from tinygrad import Tensor

if TYPE_CHECKING:
    from modelkiln.compiler.model import Emitted


@dataclass
class Results:
    """What one call of a model gives."""

    outputs: dict[str, Tensor]
    # For each output that is padded, the output that counts its entries, and the axis.
    counts_of: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Why a call may be refused, and a tensor with the number of this call's reason. See `refusals.py`.
    refusals: Sequence[str] = ()
    refusal_number: Tensor | None = None
    # From our compiler, the graph and its tensors.
    emitted: "Emitted | None" = None
    # For each value that a twin returns from inside the graph: its flat output, its type, and the numpy methods that
    # give it its shape, each with its argument.
    exposed: dict[str, tuple[str, str, list[Any]]] = field(default_factory=dict)


class Frontend(Protocol):
    # The shape of each input that is not frozen.
    shapes: Mapping[str, tuple[int, ...]]

    def compute(self, inputs: Mapping[str, Tensor]) -> Results: ...

    def intermediates(self, inputs: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
        """Those of the graph's named values that are computed tensors with at least one element."""
