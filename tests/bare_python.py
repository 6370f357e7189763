"""An interpreter like a comma device's."""

import importlib.util
import subprocess
import venv
from pathlib import Path


def bare_python(folder):
    """A new environment that has tinygrad and numpy, and no other package."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for name in ("numpy", "tinygrad"):
        installed = Path(importlib.util.find_spec(name).origin).parent.parent
        for path in installed.glob(f"{name}*"):
            (packages / path.name).symlink_to(path)
    absent = ("onnx", "onnxruntime", "ml_dtypes", "SCons", "cryptography")
    probe = f"import importlib.util; assert not any(map(importlib.util.find_spec, {absent}))"
    subprocess.run([folder / "bin/python", "-c", probe], check=True)
    return folder / "bin/python"
