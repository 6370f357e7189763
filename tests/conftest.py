import compileall
import importlib.util
import os
import shutil
import tempfile

import pytest

from modelkiln.app.variables import open_session
from modelkiln.frontends.cli.main import main
from modelkiln.store.local import LAYOUT
from tests.support import ROOT, SITE_SCONS, Project, Ran, any_clang

# Tests that load artifacts in this process do so on the CPU, whatever else the machine has.
os.environ["DEV"] = "CPU"
if not shutil.which("clang") and importlib.util.find_spec("ziglang"):
    os.environ["CC"] = any_clang()
# Under PYTHONDONTWRITEBYTECODE, each of the many processes that the tests start would compile the package anew.
compileall.compile_dir(SITE_SCONS / "modelkiln", quiet=1)


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder(tmp_path_factory):
    """Builds take turns through locks in this folder. Sharing it would make parallel tests wait for each other."""
    folder = str(tmp_path_factory.mktemp("tmp"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        patch.setattr(tempfile, "tempdir", folder)
        yield


@pytest.fixture(scope="session")
def new_cache(tmp_path_factory):
    """Makes caches with no artifact or kernel. They share bytecode and code hashes, which saves seconds each."""

    def make():
        folder = tmp_path_factory.mktemp("cache")
        (folder / LAYOUT).mkdir()
        for section in ("bytecode", "code"):
            (shared := ROOT / ".cache" / "tests" / section).mkdir(parents=True, exist_ok=True)
            (folder / LAYOUT / section).symlink_to(shared)
        return folder

    return make


@pytest.fixture
def project(tmp_path, new_cache):
    """An empty project with a cache of its own, in a folder whose name has a space."""
    return Project(tmp_path / "my project", new_cache())


@pytest.fixture(scope="session")
def session(new_cache):
    """One session for all tests: its warm workers make a small build cost a fraction of a new process's."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("MODELKILN_")}
    with open_session({**variables, "MODELKILN_CACHE": str(new_cache())}, jobs=1) as opened:
        yield opened


@pytest.fixture
def cli(session, capsys, tmp_path, monkeypatch):
    """The command line, run in this process on the shared session, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        capsys.readouterr()
        ran = Ran(main([*map(str, arguments)], session), *capsys.readouterr())
        assert (ran.status != 0) == fails, ran.text
        return ran

    return run
