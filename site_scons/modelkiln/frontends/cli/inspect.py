"""`modelkiln inspect`: what the receipt and the bytes say, with nothing loaded."""

import argparse
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from modelkiln.base import chunks
from modelkiln.base.errors import KilnError, printable
from modelkiln.base.quantities import format_size
from modelkiln.core import printed
from modelkiln.core.freshness import fault_in_files
from modelkiln.core.job import Json
from modelkiln.core.receipt import Check, Receipt, read_receipt, receipt_path
from modelkiln.frontends.cli.common import artifact_or_model, show, table
from modelkiln.frontends.cli.inspect_onnx import inspect_onnx
from modelkiln.shipping.release.survey import PLAN_SUFFIXES

SHOWN_NODES = 4


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="FILE", help="an artifact, a bundle, or an ONNX model, also as hf://...")
    parser.add_argument("--json", action="store_true", help="print the whole receipt")


def run(args: argparse.Namespace) -> int:
    args.artifact = artifact_or_model(args.artifact, args)
    if args.artifact.is_dir():
        raise KilnError(
            "is a folder", "Name a file in it. `modelkiln release status` describes a release.", args.artifact
        )
    chunks.parts(args.artifact)
    if not receipt_path(args.artifact).exists():
        by_suffix = {".onnx": inspect_onnx, ".tar": _inspect_bundle, **dict.fromkeys(PLAN_SUFFIXES, _refuse_bare_plan)}
        return by_suffix.get(args.artifact.suffix.lower(), _inspect_bare)(args.artifact, args)
    receipt = read_receipt(args.artifact)
    fault = fault_in_files(args.artifact, receipt, args.session)
    if args.json:
        print(json.dumps({**receipt.to_json(), "fault": fault}, indent=1))
    else:
        said = [("printed", line) for line in printed.kept(receipt, args.session)] if args.verbose else []
        _print_table(
            args.artifact, [*_rows(receipt), *_kernel_rows(receipt, args.verbose), ("state", fault or "whole"), *said]
        )
    return 1 if fault else 0


def describe_check(check: Check) -> str:
    error = "" if check.largest_error is None else f", largest error {check.largest_error:.3g}"
    return f"{check.name}: {check.status}{error}" + (f" ({check.note})" if check.note else "")


def _rows(receipt: Receipt) -> Iterator[tuple[str, str]]:
    details, size = receipt.details, receipt.artifact.size
    yield (
        "kind",
        ", ".join(str(part) for part in (receipt.kind, details.get("target"), details.get("container")) if part),
    )
    count = f" in {chunks.chunk_count(size, receipt.chunk_size)} chunks" if receipt.chunk_size else ""
    yield "size", format_size(size) + count
    yield "sha256", receipt.artifact.sha256
    yield "key", receipt.key.digest
    for side in ("input", "output"):
        ports = details.get(f"{side}s")
        for port in ports if isinstance(ports, list) else ():
            yield side, " ".join(str(value) for value in port.values()) if isinstance(port, dict) else str(port)
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):  # details may hold anything
        for name, own in details.get("variants", {}).items():
            yield "variant", f"{name}: " + ", ".join(f"{port['name']} {port['shape']}" for port in own["inputs"])
        yield from (("frame", _describe_frame(name, each)) for name, each in details["preprocess"].items())
    for tag in ("option", "setting", "hardware", "toolchain", "library"):
        if facts := receipt.key.tagged(tag):
            yield tag, ", ".join(f"{name}={_short(value)}" for name, value in facts.items())
    for check in receipt.checks:
        yield "check", describe_check(check)
    if isinstance(peak := receipt.cost.get("peak_memory"), int):
        yield "cost", f"{receipt.cost.get('seconds')} s, peak memory {format_size(peak)}"


def _describe_frame(name: str, frame: Json) -> str:
    """An input that takes a camera's frame, and how a point of the model's input maps back."""
    (scale_x, scale_y), (offset_x, offset_y) = frame["scale"], frame["offset"]
    lens = f", then through the {frame['camera']['distortion_model']} lens" if "camera" in frame else ""
    return (
        f"{name}: {frame['width']}x{frame['height']} {frame['format']}, stride {frame['stride']}, {frame['size']} "
        f"bytes; its point (x, y) is the frame's ((x{-offset_x:+}) / {scale_x:g}, (y{-offset_y:+}) / {scale_y:g}){lens}"
    )


def _kernel_rows(receipt: Receipt, verbose: bool) -> Iterator[tuple[str, str]]:
    with contextlib.suppress(LookupError, TypeError):  # a receipt's details may hold anything
        yield from (("kernel", describe_kernel(kernel, verbose)) for kernel in receipt.details["kernels"])
        yield from (("note", describe_declined(each, verbose)) for each in receipt.details["declined"])


def describe_kernel(kernel: Json, verbose: bool) -> str:
    nodes = f": {_listed(kernel['nodes'], verbose)}" if kernel.get("nodes") else ""
    return f"{kernel['launches']:4} x {kernel['name']}{nodes}"


def describe_declined(declined: Json, verbose: bool) -> str:
    """Heavy nodes that got none of our kernels, and the reason."""
    return f"left to tinygrad: {_listed(declined['nodes'], verbose)}, because {declined['reason']}"


def _listed(nodes: list[str], verbose: bool) -> str:
    shown = nodes if verbose else nodes[:SHOWN_NODES]
    return printable(", ".join(shown)) + (f" and {len(nodes) - len(shown)} more" if nodes[len(shown) :] else "")


def _short(value: str) -> str:
    version, _, last = value.rpartition(" ")
    return version or last[:12] if len(last) == 64 else value


def _inspect_bundle(bundle: Path, args: argparse.Namespace) -> int:
    from modelkiln.frontends.cli.release.describe import contents_json, rows
    from modelkiln.shipping.release.contents import read_bundle

    contents, size, sha256 = read_bundle(bundle), bundle.stat().st_size, args.session.sha256(bundle)
    about = [("kind", "release bundle"), ("size", format_size(size)), ("sha256", sha256)]
    lines = table(bundle, [*about, *rows(contents, is_trusted=False), ("state", "whole")])
    show(args, {"kind": "bundle", "size": size, "sha256": sha256, **contents_json(contents)}, lines)
    return 0


def _refuse_bare_plan(plan: Path, args: argparse.Namespace) -> int:
    fix = f"Copy {receipt_path(plan).name} along with it, or inspect its ONNX file."
    raise KilnError("has no receipt, and only TensorRT on a GPU can read a plan", fix, plan)


def _inspect_bare(artifact: Path, args: argparse.Namespace) -> int:
    """Describe a pickle that has no receipt."""
    from modelkiln.pickles.scan import scan_file

    if artifact.suffix.lower() in (".gz", ".tgz", ".zip", ".npz", ".npy"):
        raise KilnError("is no artifact, bundle or ONNX model", "A bundle is a plain .tar file.", artifact)
    scan = scan_file(artifact)
    found = {"container": scan.layout.container, "devices": sorted(scan.devices), "keys": [*map(str, scan.keys or ())]}
    if args.json:
        print(json.dumps({**found, "size": chunks.joined_size(artifact), "receipt": None}, indent=1))
    else:
        rows = [(name, value if isinstance(value, str) else ", ".join(value)) for name, value in found.items()]
        _print_table(artifact, [*rows, ("size", format_size(chunks.joined_size(artifact))), ("receipt", "none")])
    return 0


def _print_table(artifact: Path, rows: list[tuple[str, str]]) -> None:
    print("\n".join(table(artifact, rows)))
