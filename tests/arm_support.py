"""An arm64 machine for tests: Debian's Python under qemu-user, with numpy and tinygrad and no ONNX library."""

import shlex
import shutil

from tests.support import INSTALLED_TREE, ROOT, need

SYSROOT = ROOT / "third_party" / "arm64-python"


def arm_python(folder, cpu="cortex-a76"):
    """Writes the interpreter, a script, into `folder`. Its `sys.executable` is that script, so workers are Arm too."""
    need((SYSROOT / "site/numpy").is_dir(), "the arm64 Python is missing: run .ci/setup.d/arm64-python.sh")
    need(qemu := shutil.which("qemu-aarch64"), "qemu-user is missing: run .ci/setup.d/qemu.sh")
    (folder / "site").mkdir(parents=True)
    (folder / "site/tinygrad").symlink_to(INSTALLED_TREE / "tinygrad")
    script, root = folder / "python", SYSROOT.resolve()
    command = [qemu, "-cpu", cpu, "-L", root, "-0", script, "-E", f"PYTHONHOME={root}/usr"]
    libraries = shlex.quote(f"{root}/site:{folder}/site")
    script.write_text(
        f"#!/bin/sh\nexport PYTHONPATH=${{PYTHONPATH:+$PYTHONPATH:}}{libraries}\n"
        f'exec {shlex.join(map(str, [*command, root / "usr/bin/python3"]))} "$@"\n'
    )
    script.chmod(0o755)
    return script
