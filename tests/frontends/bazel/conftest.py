import contextlib
import shutil

import pytest

from modelkiln.app.variables import open_session
from modelkiln.frontends.cli.main import main
from tests.frontends.bazel.workspace import PRODUCTS, Workspace
from tests.hub.server import hub  # noqa: F401
from tests.support import ROOT


@pytest.fixture
def start_bazel(tmp_path):
    """A server takes many seconds to start, so each test tells a whole story with one."""
    started = []

    def start(version):
        started.append(Workspace(version, tmp_path / "checkout"))
        return started[-1]

    yield start
    for workspace in started:
        workspace.shut_down()


@pytest.fixture(scope="session")
def by_hand(tmp_path_factory, session, new_cache):
    """The example's targets, as the command line builds them. Kernels cached by other tests would add to their keys."""
    variables = {**session.variables, "MODELKILN_CACHE": str(new_cache())}
    folder = tmp_path_factory.mktemp("by-hand")
    shutil.copy(ROOT / "examples/bazel/net.onnx", folder)
    with contextlib.chdir(folder), open_session(variables, jobs=1) as fresh:
        for command in (
            "model net.onnx net.pkl --shape x=1x32 --container frames",
            "warp --frame 64x48 --warp-to 32x16 --border-fill 16 --output warp.pkl",
            "release build release.tar net.pkl warp.pkl",
        ):
            assert main(command.split(), fresh) == 0
    return {name: (folder / name).read_bytes() for name in PRODUCTS}
