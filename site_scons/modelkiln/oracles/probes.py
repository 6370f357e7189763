"""Ask the oracle for values inside the graph. This imports onnx."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln.onnx.arrays import Array
from modelkiln.onnx.graph import Model
from modelkiln.oracles.runtimes import Runtime


def intermediates(
    runtime: type[Runtime], model: Model, path: Path, inputs: Mapping[str, Array], names: Sequence[str]
) -> dict[str, Any]:
    """The oracle's value for each of `names`, which are values of the main graph."""
    return runtime(model, path, functools.partial(expose, names)).run(inputs)


def expose(names: Sequence[str], proto: Any) -> None:
    """Make values outputs of the graph."""
    returned = {output.name for output in proto.graph.output}
    for name in dict.fromkeys(names):
        if name not in returned:
            proto.graph.output.add(name=name)
