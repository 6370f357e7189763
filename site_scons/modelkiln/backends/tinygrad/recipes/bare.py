"""What `abi="jit"` changes in a model's recipe: one output, and a side file."""

import dataclasses
from pathlib import Path

from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.memo import Watch
from modelkiln.core.session import Session
from modelkiln.onnx.interface import Interface


def metadata_path(output: Path) -> Path:
    """`driving_metadata.pkl`, for `driving_tinygrad.pkl` or `driving.pkl`."""
    return output.with_name(f"{output.stem.removesuffix('_tinygrad')}_metadata.pkl")


def first_output_only(interface: Interface, source: Path, session: Session) -> Interface:
    if interface.state:
        raise KilnError('with abi="jit" only the first output is returned, so there is no state', "Leave out state=.")

    def compute(watch: Watch) -> str:
        from modelkiln.onnx.preflight import scan

        for path in (source, chunks.manifest_path(source), *chunks.parts(source)):
            watch(path)
        return scan(source, display_path(source), interface).graph.outputs[0].name

    first = session.remember(f"first output {source} {interface.outputs}", compute)
    return dataclasses.replace(interface, outputs=(first,))
