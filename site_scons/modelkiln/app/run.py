"""`modelkiln run`: one call of a pickle, a plan or an ONNX model, from one .npz file to another."""

import shutil
import tempfile
import zipfile
from pathlib import Path

from modelkiln.app.diff.side import find_runner, open_side, oracle_runtime
from modelkiln.backends.tinygrad.recipes.diff_jobs import Call, CallOnnx
from modelkiln.backends.tinygrad.recipes.footprint import memory_to_run
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.files import replacing, sha256_bytes
from modelkiln.core.job import Job
from modelkiln.core.overwriting import refuse_to_destroy
from modelkiln.core.pipeline import naming
from modelkiln.core.session import Session


def run_once(
    path: Path, inputs: Path, output: Path, target: Target, tree: Path | None, session: Session
) -> dict[str, str]:
    """Each output's type and shape. `target` is for a pickle with no receipt, and `tree` replaces the build's."""
    if not inputs.is_file():
        raise KilnError("no such file", "Write it with numpy.savez(file, name=array).", inputs)
    refuse_to_destroy(output, lambda: _is_marked(output), session, inputs=(path, inputs))
    side = open_side(path, session, tree=tree)
    for check in side.receipt.checks if side.receipt else ():
        if check.status == "failed":
            raise KilnError(f"failed a later check ({check.note})", "Build it again.", path)
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
        call = Call(path, side.details.get("captures"), inputs, Path(folder, "outputs.npz"))
        memory = memory_to_run(chunks.joined_size(path))
        with naming(path):
            if side.is_onnx:
                outputs = session.run(Job(oracle_runtime(target, session), CallOnnx(call), memory))
            else:
                runner = find_runner(side, side, target, Path(folder, "plan"), session)
                device = None if runner.device == "CPU" else runner.device
                outputs = session.run(Job(runner.runtime, runner.task_for(call), memory, device))
        with zipfile.ZipFile(call.outputs, "a") as archive:
            archive.comment = _mark(archive)
        with naming(output), open(call.outputs, "rb") as written:
            output.parent.mkdir(parents=True, exist_ok=True)
            with replacing(output) as file:
                shutil.copyfileobj(written, file)
    return dict(outputs)


def _is_marked(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.comment == _mark(archive)


def _mark(archive: zipfile.ZipFile) -> bytes:
    """The zip file's comment, by which a later run knows that it wrote these arrays and nobody changed them."""
    members = [(member.filename, member.CRC) for member in archive.infolist()]
    return f"Written by `modelkiln run`. {sha256_bytes(ascii(members).encode())}".encode()
