"""Run the oracle with each quantizer held to the integers that an artifact chose. This imports onnx.

In a deep quantized model, one value that rounds the other way changes every later layer. Held, each layer starts from
the artifact's own integers, so errors cannot build up, and each quantizer is judged by itself.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.onnx.arrays import Array
from modelkiln.onnx.graph import ELEMENT_NUMBERS, Model, Node
from modelkiln.oracles.calls import Arrays
from modelkiln.oracles.disturb import disturb, element_types, errors_of
from modelkiln.oracles.flow import flow_of
from modelkiln.oracles.quantizers import SPLIT, decided_by, scale_position
from modelkiln.oracles.rounding import TIE_GAIN
from modelkiln.oracles.runtimes import Edit, Runtime
from modelkiln.oracles.tolerance import TOLERANCES

# Near zero, a float's error is not relative to its size. So one element in this many may lie a step outside its bounds.
_ONE_STRAY_IN = 1000
# onnxruntime rounds the reciprocal of this operator's scale down to a whole number.
_MAY_BE_A_STEP_OFF = "QLinearSoftmax"
# The first operator set in which a scale may be other than float32.
_FIRST_WITH_HALF_SCALES = 19
_NOISE_RUNS = 4


@dataclass(frozen=True)
class Stray:
    """The integers of one quantizer that lie outside the oracle's bounds."""

    node: Node
    name: str
    count: int
    # The largest distance from the bounds, in steps.
    distance: int
    size: int
    detail: str

    def is_explained(self, count: int = 0, distance: int = 0) -> bool:
        """Whether rounding explains them, given how many strays measured rounding made, and how far out."""
        spare = self.size if self.node.op == _MAY_BE_A_STEP_OFF else 1 + self.size // _ONE_STRAY_IN
        return self.count <= spare + 4 * count and self.distance <= 1 + 2 * distance


@dataclass
class HeldOracle:
    """`decide` gives the artifact's integers for a call's inputs, by the names in `dtypes`."""

    kind: type[Runtime]
    model: Model
    path: Path
    constants: Mapping[str, Array]
    arithmetic: str
    dtypes: Mapping[str, str]
    decide: Callable[[Arrays], Arrays]

    @functools.cached_property
    def runtime(self) -> type[Runtime]:
        """The oracle's class for the held graph, on which rounding can be measured as on any other."""
        oracle = self

        class Held(self.kind):  # type: ignore[name-defined,misc]
            def __init__(self, model: Model, path: Path, edit: Edit | None = None) -> None:
                super().__init__(model, path, functools.partial(oracle._hold, edit))

            def run(self, inputs: Mapping[str, Array]) -> Any:
                return super().run({**inputs, **oracle.decide(oracle._live(inputs))})

        return Held

    def answer(self, inputs: Arrays, held: Arrays) -> tuple[Arrays, Stray | None]:
        """The model's outputs given the integers `held`, and the first quantizer that cannot have given those."""
        feeds = {**inputs, **self.constants, **held}
        results = self._plain.run(feeds)
        outputs = {port.name: np.array(results[port.name]) for port in self.model.graph.outputs}
        found = (self._stray(name, held[name], results) for name in self._nodes)
        strays = [stray for stray in found if stray and not stray.is_explained()]
        for run in range(_NOISE_RUNS):
            if not strays:
                break
            moved = self._disturbed.run(feeds | errors_of(run))
            strays = [stray for stray in strays if not self._is_rounding(stray, moved, results)]
        return outputs, next(iter(strays), None)

    def _is_rounding(self, stray: Stray, moved: Arrays, plain: Arrays) -> bool:
        noise = [self._stray(stray.name, moved[f"{stray.name} {side}"], plain) for side in ("finer", "coarser")]
        return any(stray.is_explained(each.count, each.distance) for each in noise if each)

    def _stray(self, name: str, held: Array, results: Arrays) -> Stray | None:
        bounds = np.asarray(results[f"{name} finer"]), np.asarray(results[f"{name} coarser"])
        if held.shape != bounds[0].shape:
            raise ValueError(f'"{name}" has the shape {held.shape}, not {bounds[0].shape}')
        nearest = np.clip(held, np.minimum(*bounds), np.maximum(*bounds))
        if not (count := int(np.count_nonzero(nearest != held))):
            return None
        distances = np.abs(nearest.astype(np.int32) - held)
        at = tuple(map(int, np.unravel_index(distances.argmax(), held.shape)))
        detail = (
            f"{count} of its {held.size} integers differ, and {list(at)} is {held[at]} where {nearest[at]} is expected"
        )
        return Stray(self._nodes[name], name, count, int(distances[at]), held.size, detail)

    def _live(self, feeds: Mapping[str, Array]) -> Arrays:
        return {port.name: feeds[port.name] for port in self.model.graph.inputs if port.name not in self.constants}

    @functools.cached_property
    def _nodes(self) -> dict[str, Node]:
        return {name: node for node in self.model.graph.nodes for name in decided_by(node) if name in self.dtypes}

    @functools.cached_property
    def _plain(self) -> Runtime:
        return self.kind(self.model, self.path, functools.partial(self._hold, None, with_bounds=True))

    @functools.cached_property
    def _disturbed(self) -> Runtime:
        live = [port.name for port in self.model.graph.inputs if port.name not in self.constants]
        flow = flow_of(self.model, live, self.arithmetic)
        types = element_types(self.model, functools.partial(self.kind, self.model, self.path))
        edit = functools.partial(disturb, self.model, flow, types, self.arithmetic, TIE_GAIN[self.arithmetic], {})
        return self.kind(self.model, self.path, functools.partial(self._hold, edit, with_bounds=True))

    def _hold(self, edit: Edit | None, proto: Any, with_bounds: bool = False) -> None:
        """Replace each quantizer's integers by an input. With bounds, also return the least and most that are right."""
        from onnx import helper

        graph, nodes = proto.graph, list[Any]()
        for entry in _split(graph.node, self.dtypes):
            if held := [name for name in entry.output if name in self.dtypes]:
                nodes += self._bounds(entry, proto) if with_bounds else ()
                outputs = [f"{name} own" if name in held else name for name in entry.output]
                del entry.output[:]
                entry.output.extend(outputs)
            # A dynamic quantizer still gives its scale.
            nodes += [entry] * (not held or len(entry.output) > 1)
        del graph.node[:]
        graph.node.extend(nodes)
        for name, dtype in self.dtypes.items():
            graph.input.append(helper.make_tensor_value_info(name, ELEMENT_NUMBERS[dtype], None))
        if edit:
            edit(proto)

    def _bounds(self, entry: Any, proto: Any) -> list[Any]:
        """The quantizer twice, with steps that are finer and coarser by the tolerance. A tie may then go either way."""
        from onnx import helper

        rtol, nodes = TOLERANCES[self.arithmetic].strict().rtol, list[Any]()
        name, is_dynamic = entry.output[0], entry.op_type == "DynamicQuantizeLinear"

        def add(op: str, inputs: list[str], output: str, **attributes: Any) -> str:
            nodes.append(helper.make_node(op, inputs, [output], **attributes))
            return output

        if is_dynamic:
            zero = entry.output[2]
            own = [f"{name} {part} again" for part in ("steps", "scale", "zero")]
            nodes.append(helper.make_node(entry.op_type, entry.input, own))
            entry = helper.make_node("QuantizeLinear", [entry.input[0], own[1], zero], [name])
        position = scale_position(entry.op_type)
        for side, factor in (("finer", 1 - rtol), ("coarser", 1 + rtol)):
            value = helper.make_tensor("", ELEMENT_NUMBERS["float32"], [], [factor])
            share = add("Constant", [], f"{name} {side} share", value=value)
            if self.model.opsets.get("", 0) >= _FIRST_WITH_HALF_SCALES:
                share = add("CastLike", [share, entry.input[position]], f"{share} typed")
            copy = type(entry).FromString(entry.SerializeToString())
            copy.input[position] = add("Mul", [entry.input[position], share], f"{name} {side} scale")
            copy.name, copy.output[0] = "", f"{name} {side}"
            nodes.append(copy)
            returned = [copy.output[0], *([add("Identity", own[2:], f"{zero} {side}")] if is_dynamic else [])]
            for each in returned:
                proto.graph.output.add(name=each)
        return nodes


def _split(entries: Any, held: Collection[str]) -> list[Any]:
    """Copies of the nodes, with each held DynamicQuantizeMatMul as a quantizer and a product."""
    from onnx import helper

    nodes = []
    for entry in entries:
        steps, scale, zero = (f"{entry.output[0]} {part}" for part in SPLIT) if entry.output else ("", "", "")
        if entry.op_type != "DynamicQuantizeMatMul" or steps not in held:
            nodes.append(type(entry).FromString(entry.SerializeToString()))
            continue
        x, weights, weight_scale, *rest = entry.input
        inputs = [steps, weights, scale, weight_scale, zero, *rest]
        nodes.append(helper.make_node("DynamicQuantizeLinear", [x], [steps, scale, zero]))
        nodes.append(helper.make_node("MatMulIntegerToFloat", inputs, entry.output, domain=entry.domain))
    return nodes
