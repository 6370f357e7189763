"""What tests share: real projects, run as a user runs them."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).absolute().parent.parent
SITE_SCONS = ROOT / "site_scons"
INSTALLED_TREE = Path(importlib.util.find_spec("tinygrad").origin).parent.parent

PREAMBLE = """\
import SCons.Warnings
import modelkiln
SCons.Warnings.warningAsException(True)
DefaultEnvironment(tools=[])
env = Environment(tools=[modelkiln.generate])
"""
TINY_WARP = "frame=modelkiln.Nv12.for_camera(64, 48), size=(32, 16)"
_PROBING = re.compile(r"^.*: new tinygrad code or settings, so testing .*\n", re.MULTILINE)


def need(condition, reason):
    """Skip for want of software or a download. In CI only hardware may be missing, so there it fails."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def opencl_variables():
    """The variables that choose Intel's OpenCL runtime for CPUs."""
    folder = ROOT / "third_party" / "opencl" / "lib"
    need((folder / "libintelocl.so").exists(), "Intel's OpenCL runtime is missing: run .ci/setup.d/opencl.sh")
    return {
        "OCL_ICD_FILENAMES": str(folder / "libintelocl.so"),
        "OPENCL_PATH": str(folder / "libOpenCL.so.1"),
        "LD_LIBRARY_PATH": str(folder),
    }


def any_clang():
    """The system's, or a script that runs pip's."""
    if found := shutil.which("clang"):
        return found
    zig = Path(importlib.util.find_spec("ziglang").origin).with_name("zig")
    script, text = ROOT / ".cache" / "tests" / "clang", f'#!/bin/sh\nexec {shlex.quote(str(zig))} clang "$@"\n'
    if not script.exists() or script.read_text() != text:
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_text(text)
        script.chmod(0o755)
    return str(script)


def copy_tree(folder):
    """A compiler tree that a test may edit."""
    shutil.copytree(INSTALLED_TREE / "tinygrad", folder / "tinygrad", ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def edit_in_place(path, old, new):
    """An edit that keeps the file's size and mtime."""
    before, data = path.stat(), path.read_bytes()
    assert len(old) == len(new) and old in data
    path.write_bytes(data.replace(old, new, 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


@dataclass
class Ran:
    status: int
    out: str
    err: str

    def __post_init__(self):
        # Whether a tree has been probed before depends on which tests ran earlier.
        self.out, self.err = (_PROBING.sub("", text) for text in (self.out, self.err))

    @property
    def text(self):
        return self.out + self.err

    @property
    def compiled(self):
        """The targets that the build's lines say were compiled."""
        return sorted(re.findall(r"^(.+?): compiled in ", self.out, re.MULTILINE))

    @property
    def cached(self):
        return sorted(re.findall(r"^(.+?): from the (?:remote )?cache", self.out, re.MULTILINE))


class Project:
    def __init__(self, folder, cache):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MODELKILN_")}
        self.environment = {**inherited, "PYTHONPATH": str(SITE_SCONS), "MODELKILN_CACHE": str(cache)}

    def __truediv__(self, name):
        return self.folder / name

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def sconstruct(self, body):
        """`env` and `modelkiln` are ready, and any SCons warning is an error."""
        return self.write("SConstruct", PREAMBLE + textwrap.dedent(body) + "\n")

    def scons(self, *arguments, **options):
        return self.python("-m", "SCons", "-Q", *arguments, **options)

    def modelkiln(self, *arguments, **options):
        return self.python("-m", "modelkiln", *arguments, **options)

    def python(self, *arguments, **options):
        return self.run(sys.executable, *arguments, **options)

    def run(self, *command, fails=False, env=None, **options):
        """Asserts the exit status, and that there is no traceback. In `env`, None removes a variable."""
        with self.start(*command, env=env, **options) as process:
            try:
                out, err = process.communicate(timeout=900)
            finally:
                process.kill()
        ran = Ran(process.returncode, out, err)
        assert "Traceback (most recent call last)" not in ran.text, ran.text
        assert (ran.status != 0) == fails, ran.text
        return ran

    def start(self, *command, env=None, **options):
        merged = {name: str(value) for name, value in {**self.environment, **(env or {})}.items() if value is not None}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*map(str, command)], env=merged, **{"cwd": self.folder, **pipes, **options})
