"""Compile a model with no check and call it, so that a tool can judge the results by itself."""

import argparse
import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

import modelkiln
from modelkiln.app.variables import open_session
from modelkiln.frontends.cli.main import main as modelkiln_main

Arrays = dict[str, Any]
Runner = Callable[[onnx.ModelProto, Mapping[str, Any]], Arrays]


class BuildFailed(Exception):
    pass


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--compiler-tree", metavar="FOLDER")


@contextlib.contextmanager
def runner(args: argparse.Namespace, options: Sequence[str] = ("--no-verify",)) -> Iterator[Runner]:
    if args.compiler_tree:
        os.environ["MODELKILN_COMPILER_TREE"] = args.compiler_tree
    with (
        tempfile.TemporaryDirectory() as folder,
        open_session({"MODELKILN_CACHE": str(Path(folder, "cache")), **os.environ}, jobs=1) as session,
    ):

        def run(model: onnx.ModelProto, inputs: Mapping[str, Any]) -> Arrays:
            source, artifact, printed = Path(folder, "model.onnx"), Path(folder, "model.pkl"), io.StringIO()
            onnx.save(model, source)
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                failed = modelkiln_main(
                    ["model", str(source), str(artifact), "--target", args.target, *options], session
                )
            if failed:
                raise BuildFailed(printed.getvalue().strip())
            return modelkiln.Session(artifact).run(**inputs)

        yield run


def model_of(
    nodes: Sequence[Any],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    weights: Mapping[str, Any] | None = None,
) -> onnx.ModelProto:
    """The ports take their types and shapes from arrays. An output that is None is left open."""

    def port(name: str, array: Any) -> Any:
        if array is None:
            return onnx.ValueInfoProto(name=name)
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    stored = [onnx.numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    ports = ([port(*item) for item in side.items()] for side in (inputs, outputs))
    graph = onnx.helper.make_graph(nodes, "graph", next(ports), next(ports), stored)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 22)], ir_version=10)
