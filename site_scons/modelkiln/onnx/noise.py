"""Replaces a random operator by arithmetic on a new input, which holds standard normal or uniform numbers."""

from collections.abc import Sequence

from modelkiln.base.errors import KilnError
from modelkiln.onnx import encode
from modelkiln.onnx.graph import ELEMENT_NUMBERS, Graph, Node, Port, StoredTensor

# Min and Max broadcast from this version on.
_LEAST_OPSET = 8
_FLOAT, _INT32 = ELEMENT_NUMBERS["float32"], ELEMENT_NUMBERS["int32"]
# These take their type from their second input.
_TYPED_BY_SECOND = {"CastLike", "DequantizeLinear", "Where"}


def distribution_of(node: Node) -> str:
    return "normal" if "Normal" in node.op else "uniform"


class Replacement:
    """The input `port` and the encoded `nodes` that take a random node's place."""

    def __init__(self, node: Node, name: str, graph: Graph, opset: int) -> None:
        if opset < _LEAST_OPSET:
            raise KilnError(f"random_inputs needs opset {_LEAST_OPSET} or later", "Convert it (onnx.version_converter)")
        given = node.attributes
        self.port = Port(name, "float32", given.get("shape"))
        self.nodes: list[bytes] = []
        if node.op == "Multinomial":
            result, dtype = self._category(node.inputs[0], given.get("sample_size", 1)), _INT32
        else:
            noise = self._add("Reshape", name, self._add("Shape", node.inputs[0])) if node.inputs else name
            dtype = _type_of(node.inputs[0], graph) if node.inputs else _FLOAT
            if node.op == "Bernoulli":
                result = self._add("Less", noise, self._add("Cast", node.inputs[0], to=_FLOAT))
            else:
                low = given.get("mean", given.get("low", 0.0))
                scale = given.get("scale", 1.0) if "Normal" in node.op else given.get("high", 1.0) - low
                result = self._add("Add", self._add("Mul", noise, self._constant(scale)), self._constant(low))
        self.nodes.append(encode.node("Cast", [result], node.outputs[0], to=given.get("dtype", dtype)))

    def _category(self, logits: str, samples: int) -> str:
        """The Gumbel-max trick: the largest of `logit - log(-log(u))` is drawn with softmax's probabilities."""
        rows = self._add("Reshape", self._add("Cast", logits, to=_FLOAT), self._constant([0, 1, -1]))
        shape = self._add("Mul", self._add("Shape", rows), self._constant([1, samples, 1]))
        noise = self._add("Reshape", self.port.name, shape)
        inside = self._add("Min", self._add("Max", noise, self._constant(1e-30)), self._constant(1 - 2**-24))
        gumbel = self._add("Log", self._add("Neg", self._add("Log", inside)))
        return self._add("ArgMax", self._add("Sub", rows, gumbel), axis=2, keepdims=0)

    def _constant(self, value: float | Sequence[int]) -> str:
        return self._add("Constant", value=encode.tensor(value))

    def _add(self, op: str, *inputs: str, **attributes: int | bytes) -> str:
        output = f"{self.port.name}#{len(self.nodes)}"
        self.nodes.append(encode.node(op, inputs, output, **attributes))
        return output


def _type_of(name: str, graph: Graph) -> int:
    """A float value's element type, found by following it back to where the graph states one."""
    producers = {output: node for node in graph.nodes for output in node.outputs}
    stated = {port.name: port.dtype for port in (*graph.inputs, *graph.outputs) if port.dtype in ELEMENT_NUMBERS}
    stated |= {key: weight.dtype for key, weight in graph.weights.items() if isinstance(weight, StoredTensor)}
    while name not in stated and (node := producers.pop(name, None)):
        if number := node.attributes.get("to") or node.attributes.get("dtype"):
            return int(number)
        if isinstance(value := node.attributes.get("value"), StoredTensor):
            return ELEMENT_NUMBERS[value.dtype]
        if not node.inputs or node.op == "ConstantOfShape":
            break
        name = node.inputs[node.op in _TYPED_BY_SECOND]
    return ELEMENT_NUMBERS[dtype if "float" in (dtype := stated.get(name, "")) else "float32"]
