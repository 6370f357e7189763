"""Compiles seeded random graphs, and compares their results on edge values with onnxruntime's.

    python -m tools.edges.differential [--graphs 2000] [--first SEED] [--target NAME] [--compiler-tree FOLDER] [--check]

Ten graphs share a model, which is built with no check. With --check each is a model of its own and is built with the
check, which must pass it. The exit status is 1 if any graph is wrong or is not built.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from tools.edges import building
from tools.edges.graphs import APPROXIMATED, Graph, random_graph, run_in_onnxruntime

_GRAPHS_IN_A_MODEL = 10


def _together(graphs: Sequence[Graph]) -> tuple[onnx.ModelProto, building.Arrays]:
    inputs = {name: array for graph in graphs for name, array in graph.inputs.items()}
    weights = {name: array for graph in graphs for name, array in graph.weights.items()}
    outputs = {graph.output: graph.values[graph.output] for graph in graphs}
    return building.model_of([node for graph in graphs for node in graph.nodes], inputs, outputs, weights), inputs


def _difference(graph: Graph, actual: np.ndarray, expected: np.ndarray) -> str:
    last = graph.nodes[-1].op_type
    rtol = 4e-3 if graph.has_halves else 2e-5 if last in APPROXIMATED else 0
    atol = max(APPROXIMATED.get(last, 0), 1.2e-7 * graph.has_halves)

    def is_expected(array: np.ndarray) -> np.ndarray:
        if expected.dtype.kind != "f":
            return np.asarray(array == expected)
        rounded = array.astype(expected.dtype).astype(float)
        return np.asarray(np.isclose(rounded, expected.astype(float), rtol, atol, equal_nan=True))

    # onnxruntime joins two casts even with its optimizations off, and then differs from its own result node by node.
    wrong = ~is_expected(actual) & is_expected(graph.values[graph.output])
    if graph.has_halves:  # A float16 may or may not be rounded between two nodes. Where that matters, both are right.
        wrong &= is_expected(graph.unrounded())
    if not wrong.any():
        return ""
    at = tuple(np.argwhere(wrong)[0].tolist())
    ops = ", ".join(node.op_type for node in graph.nodes if node.input)
    return f"{wrong.sum()} wrong after {ops}; at {at} it is {actual[at]}, not {expected[at]}"


def faults(run: building.Runner, graphs: Sequence[Graph]) -> Iterator[str]:
    model, inputs = _together(graphs)
    try:
        actual = run(model, inputs)
    except building.BuildFailed as failure:
        if len(graphs) == 1:
            yield f"graph {graphs[0].seed}: {failure}"
        for graph in graphs if len(graphs) > 1 else ():
            yield from faults(run, [graph])
        return
    expected = run_in_onnxruntime(model, inputs)
    for graph in graphs:
        with np.errstate(all="ignore"):
            if difference := _difference(graph, actual[graph.output], expected[graph.output]):
                yield f"graph {graph.seed}: {difference}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graphs", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--check", action="store_true")
    building.add_options(parser)
    args = parser.parse_args()
    seeds, size, count = range(args.first, args.first + args.graphs), 1 if args.check else _GRAPHS_IN_A_MODEL, 0
    has_products = args.target in ("cpu", "opencl")  # tensor cores and half images round a product's operands
    with building.runner(args, () if args.check else ("--no-verify",)) as run:
        for start in range(0, len(seeds), size):
            for fault in faults(run, [random_graph(seed, has_products) for seed in seeds[start : start + size]]):
                print(fault, flush=True)
                count += 1
    print(f"{len(seeds) - count} of {len(seeds)} graphs are right")
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
