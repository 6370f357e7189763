"""pip installs, used outside the checkout. The first runs on a machine with nothing but Python."""

import shutil
import site
import sys
import tomllib
import venv

import pytest

from modelkiln.core.receipt import read_receipt
from tests.kit import write_model
from tests.support import ROOT, SITE_SCONS, TINY_WARP, Project

CALL = """
import numpy, modelkiln
assert "venv" in modelkiln.__file__
print(modelkiln.run("m.pkl", x=numpy.ones((1, 24), "f"))["y"].shape)
"""


@pytest.fixture
def user(project, tmp_path):
    """A project with a new virtual environment, which borrows this one's libraries and has no modelkiln."""
    venv.create(project / "venv", symlinks=True)
    (packages,) = project.folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    project.environment["PYTHONPATH"] = None
    assert project.run(project / "venv/bin/python", "-m", "modelkiln", fails=True).err.endswith("named modelkiln\n")
    source = Project(tmp_path / "source", "off")
    shutil.copytree(SITE_SCONS, source / "site_scons", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source.folder)
    project.source = source
    return project


def install(user, what):
    user.run(user / "venv/bin/python", "-m", "pip", "install", "--no-deps", "--no-compile", "--ignore-installed", what)
    shutil.rmtree(user.source.folder)


@pytest.mark.slow
def test_a_wheel_on_a_machine_with_no_compiler(user):
    user.run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", user.source.folder)
    install(user, *user.folder.glob("dist/*.whl"))
    # No program is on this PATH. A library cannot be hidden that way, so LLVM is turned off.
    user.environment |= {"PATH": user / "venv/bin", "CC": None, "MODELKILN_LLVM": "off"}
    write_model(user / "m.onnx")
    user.sconstruct(f'env.TinygradModel("m.pkl", "m.onnx")\nenv.TinygradWarp("w.pkl", {TINY_WARP})')
    assert user.run("python", "-m", "SCons", "-Q", "-j8").out.count(", verified (new)") == 2
    assert "CPU:CLANG" in read_receipt(user / "m.pkl").key.facts["setting DEV"]
    assert user.run("modelkiln", "why", "m.pkl").out == "m.pkl: up to date\n"
    assert user.run("python", "-c", CALL).out == "(1, 20)\n"


@pytest.mark.slow
def test_an_install_from_git(user):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Add the package")):
        user.source.run("git", *command)
    install(user, f"git+{user.source.folder.as_uri()}")
    user.sconstruct(f'env.TinygradWarp("w.pkl", {TINY_WARP})')
    assert user.run(user / "venv/bin/python", "-m", "SCons", "-Q").compiled == ["w.pkl"]
    assert "state      whole" in user.run(user / "venv/bin/modelkiln", "inspect", "w.pkl").out


def test_an_install_leaves_a_projects_own_tinygrad_alone():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert "numpy" in "".join(needed) and "tinygrad" not in "".join(needed)
