"""tinygrad trees other than the pinned one: PyPI's earlier releases, and a rewritten copy."""

import re
import shutil
import tempfile

from tests.support import ROOT, copy_tree, need
from tools.fetch import fetch_wheel

WHEELS = {
    "0.11.0": "b901d98880f04ad9f796734a013151ba851dbb9a340f1a516099adcd6fd3b3e3",
    "0.12.0": "275c01961e0959579ba99c6ce1ed70a2c2f1a408ed8cfb5c4de8ad1355e66611",
    "0.13.0": "1aad37a742ac5f0bd26d811b9b799fbb08088eaa2e7279ff53b19b8c934a9f1c",
}
INTERNAL_NAMES = """
    Buffer CapturedJit KernelInfo Ops ProgramInfo Scheduler _buffer _linear _opened_devices _pool _prepare_jit_inputs
    all_tensors as_memoryview captured capturing copy_from custom_kernel engine ensure_allocated jit_lower
    lower_and_compile onnx_ops run_linear to_program to_program_cache to_program_key toposort unique_num uop
"""
# A new argument before a buffer's contents, in its constructor and in its pickles.
MOVED_ARGUMENTS = {
    "initial_value:bytes|": "pinned=0, initial_value:bytes|",
    "self.options, None,": "self.options, 0, None,",
    "self.options, buf,": "self.options, 0, buf,",
    "None, None, None, 0,": "None, None, 0, None, 0,",
}


def release(version):
    if not (folder := ROOT / ".cache" / "tests" / WHEELS[version]).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        staged = tempfile.mkdtemp(dir=folder.parent)
        try:
            fetch_wheel({"version": version, "wheel_sha256": WHEELS[version]}, staged)
        except OSError as error:
            need(False, f"tinygrad {version} could not be downloaded: {error}")
        shutil.move(staged, folder)
    return folder


def rewritten(folder):
    """0.14 with its internals renamed, its engine, UOps and ONNX front end moved, and arguments in other places."""
    package = copy_tree(folder) / "tinygrad"
    device = (package / "device.py").read_text()
    for old, new in MOVED_ARGUMENTS.items():
        assert old in device
        device = device.replace(old, new)
    (package / "device.py").write_text(device)
    names = re.compile(rf"\b({'|'.join(INTERNAL_NAMES.split())})\b")
    for path in package.rglob("*.py"):
        if "autogen" not in path.parts:
            text = re.sub(r"(UOp\.|def )from_buffer", r"\1wrap", path.read_text())  # ctypes has one too
            path.write_text(names.sub(r"\1_2", text))
    for name in ("engine", "uop"):
        (package / name).rename(package / f"{name}_2")
    (package / "nn/onnx.py").rename(package / "importer.py")
    return folder
