"""Parses ONNX into a TensorRT network, and describes the result."""

import re
import tempfile
from pathlib import Path
from typing import Any

from modelkiln.backends.tensorrt.recipes.settings import IO_TYPES, Settings
from modelkiln.backends.tensorrt.runtime.api import Api, dtype_name, tidy
from modelkiln.backends.tensorrt.worker.binding import NetworkInput
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.onnx.graph import Model

_LISTED_ERRORS = 10
_ADVICE = "Export the model without that operator, give a plugin for it, or try another tensorrt_package"


def parsable_path(model: Model, path: Path) -> Path:
    """A path that the parser can read. A chunked or rewritten model is written to the temporary folder."""
    names = [path.name, *model.external_files]
    if not model.is_rewritten and all(chunks.parts(path.parent / name) == [path.parent / name] for name in names):
        return path
    folder = Path(tempfile.mkdtemp())
    (folder / path.name).write_bytes(model.data[0 : len(model.data)])
    for name in model.external_files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        chunks.joined_sha256(path.parent / name, copy_to=folder / name)
    return folder / path.name


class Network:
    """A parsed network. Errors name the nodes of `model`; `path` may be a joined or converted copy."""

    def __init__(self, api: Api, builder: Any, model: Model, path: Path, strongly_typed: bool) -> None:
        flags = 1 << int(api.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED) if strongly_typed else 0
        self.definition = builder.create_network(flags)
        # The parser owns the weights, so it has to outlive the build. Given a path, it finds external data.
        self._parser = parser = api.trt.OnnxParser(self.definition, api.logger)
        if not parser.parse_from_file(str(path)):
            problems = [_problem(parser.get_error(index), model) for index in range(parser.num_errors)]
            if len(problems) > _LISTED_ERRORS:
                problems[_LISTED_ERRORS:] = [f"and {len(problems) - _LISTED_ERRORS} more"]
            raise KilnError(f"{api} cannot parse it:\n  " + "\n  ".join(problems or [api.cause()]))
        api.errors.clear()
        self._dimensions = {port.name: port.shape or () for port in model.graph.inputs}
        self._inputs = [self.definition.get_input(index) for index in range(self.definition.num_inputs)]
        self._outputs = [self.definition.get_output(index) for index in range(self.definition.num_outputs)]

    @property
    def inputs(self) -> list[NetworkInput]:
        return [
            NetworkInput(
                tensor.name, tuple(tensor.shape), tensor.is_shape_tensor, self._dimensions.get(tensor.name, ())
            )
            for tensor in self._inputs
        ]

    def set_formats(self, api: Api, settings: Settings, strongly_typed: bool) -> None:
        """Apply `io_formats`. An exact name wins, and a pattern takes the floating-point tensors that are left."""
        left = {tensor.name: tensor for tensor in (*self._inputs, *self._outputs)}
        names = ", ".join(left)
        for pattern in sorted(settings.io_formats, key=lambda name: name not in left):
            expression = ".*".join(map(re.escape, pattern.split("*")))
            floats = [name for name, tensor in left.items() if tensor.dtype.name in IO_TYPES.values()]
            if not (matches := [name for name in floats if re.fullmatch(expression, name)]):
                raise KilnError(
                    f'io_formats names "{pattern}", which is no fp32 or fp16 tensor', f"Choose from: {names}"
                )
            kind, _, layouts = settings.io_formats[pattern].partition(":")
            wanted = ["LINEAR" if layout == "chw" else layout.upper() for layout in layouts.split("+")]
            for tensor in map(left.pop, matches):
                if tensor.dtype.name != IO_TYPES[kind]:
                    if strongly_typed or settings.precision != "fp16":
                        raise KilnError(
                            f'"{tensor.name}" is {dtype_name(tensor.dtype)} in the file, and cannot become {kind}',
                            'Export it so, or use tensorrt 10 with precision="fp16" and no keep_fp32',
                        )
                    tensor.dtype = getattr(api.trt.DataType, IO_TYPES[kind])
                tensor.allowed_formats = api.mask("TensorFormat", wanted)

    def describe(self) -> dict[str, list[Any]]:
        return {
            "inputs": [_port(tensor) for tensor in self._inputs],
            "shape_inputs": [tensor.name for tensor in self._inputs if tensor.is_shape_tensor],
            "outputs": [_port(tensor) for tensor in self._outputs],
        }


def _port(tensor: Any) -> dict[str, Any]:
    return {"name": tensor.name, "shape": list(tensor.shape), "dtype": dtype_name(tensor.dtype)}


def _problem(error: Any, model: Model) -> str:
    name, operator, nodes = error.node_name(), error.node_operator(), model.graph.nodes
    # Exporters leave many nodes unnamed. The label then has the node's output, which a graph viewer can find.
    if not name and 0 <= error.node() < len(nodes) and nodes[error.node()].op == operator:
        where = nodes[error.node()].label
    else:
        where = f'node "{name}" ({operator})' if operator else "the graph"
    if "Plugin not found" in error.desc():
        return f"{where}: no such operator, and no plugin of that name, version and namespace. Add one to plugins"
    cause = tidy(" ".join(tidy(line) for line in error.desc().splitlines()[:2]))
    if cause == "false" or "not found in" in cause:  # how the parser says that it lacks an operator
        return f"{where}: this TensorRT cannot build the operator here. {_ADVICE}"
    return f"{where}: {cause}"


def unbuildable(model: Model, cause: str) -> str:
    """Name the nodes for which the builder found no kernel. It names layers, after their nodes or their operators."""
    if not (found := re.search(r"(\S+) has no runners|any implementation for node (.+)", cause)):
        return ""
    layer = found[1] or found[2]

    def is_named(name: str) -> bool:
        return bool(name and re.search(rf"(?<![\w/]){re.escape(name)}(_\d+)*(?![\w/])", layer))

    nodes = list(model.graph.walk())
    named = [node for node in nodes if is_named(node.name)] or [
        node for node in nodes if is_named(f"node_of_{next(iter(node.outputs), '')}") or is_named(node.op)
    ]
    what = ", ".join(node.label for node in named[:_LISTED_ERRORS]) or layer
    more = "" if found[1] else ". A larger workspace may help too"
    return f" It has no kernel for {what}. {_ADVICE}{more}."
