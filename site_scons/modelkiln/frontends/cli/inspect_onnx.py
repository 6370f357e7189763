"""`modelkiln inspect` on an ONNX file. No weight is read."""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from modelkiln.base import chunks
from modelkiln.base.quantities import format_size
from modelkiln.core.job import Json
from modelkiln.frontends.cli import common
from modelkiln.onnx.preflight import scan
from modelkiln.onnx.slices import decode_output_slices

LONGEST_VALUE = 100


def inspect_onnx(path: Path, args: argparse.Namespace) -> int:
    model = scan(path)
    encoded = model.metadata.get("output_slices")
    found = {
        "kind": "onnx",
        "size": chunks.joined_size(path),
        "sha256": args.session.sha256(path),
        "opsets": {domain or "ai.onnx": version for domain, version in model.opsets.items()},
        "inputs": [*map(asdict, model.graph.inputs)],
        "outputs": [*map(asdict, model.graph.outputs)],
        "weight_bytes": model.weight_bytes,
        "external_data": model.external_files,
        "operators": dict(Counter(node.kind for node in model.walk()).most_common()),
        "slices": {name: [s.start, s.stop] for name, s in decode_output_slices(encoded).items()} if encoded else {},
        "metadata": {name: value for name, value in model.metadata.items() if name != "output_slices"},
    }
    common.show(args, found, common.table(path, _rows(found, args.verbose)))
    return 0


def _rows(found: Json, verbose: bool) -> Iterator[tuple[str, str]]:
    yield "kind", "ONNX model, opset " + ", ".join(f"{domain} {version}" for domain, version in found["opsets"].items())
    yield "size", format_size(found["size"])
    yield "sha256", found["sha256"]
    for side in ("input", "output"):
        for port in found[f"{side}s"]:
            sizes = ", ".join("?" if size is None else str(size) for size in port["shape"] or ())
            yield side, f"{port['name']} {'(no shape)' if port['shape'] is None else f'[{sizes}]'} {port['dtype']}"
    external = f", with data in {', '.join(found['external_data'])}" * bool(found["external_data"])
    yield "weights", format_size(found["weight_bytes"]) + external
    yield (
        "nodes",
        f"{sum(found['operators'].values())}: " + ", ".join(f"{n} {op}" for op, n in found["operators"].items()),
    )
    for name, ends in found["slices"].items():
        yield "slice", f"{name} " + ":".join("" if end is None else str(end) for end in ends)
    for name, value in found["metadata"].items():
        yield "metadata", f"{name}={value if verbose or len(value) <= LONGEST_VALUE else value[:LONGEST_VALUE] + '...'}"
