"""A Remote Execution API server on loopback, whose actions see the system, Python and their inputs alone."""

import contextlib
import sys
from pathlib import Path

from tests.support import ROOT
from tools.loopback import free_port, listening

BUILDBOX = ROOT / "third_party/buildbox/buildstream/subprojects/buildbox"


@contextlib.contextmanager
def buildbox(folder: Path):
    folder.mkdir()
    port = free_port()
    visible = {"/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", sys.prefix, sys.base_prefix}
    mounts = [
        f"--runner-arg=--ro-bind-mount={Path(path).resolve()}:{path}" for path in sorted(visible) if Path(path).exists()
    ]
    command = [
        BUILDBOX / "buildbox-casd",
        f"--bind=127.0.0.1:{port}",
        f"--buildbox-run={BUILDBOX / 'buildbox-run'}",
        "--cache-failures=false",
        "--runner-arg=--staging-mode=copy-or-link",
        *mounts,
        folder / "cas",
    ]
    with listening(command, port, folder / "log"):
        yield f"grpc://127.0.0.1:{port}"
