"""`full_disk.py`, in a mount namespace of its own: build onto a real file system with ever more room, and print how."""

import contextlib
import io
import json
import os
import subprocess
from pathlib import Path

from modelkiln.app.variables import open_session
from modelkiln.frontends.cli.main import main

PAGE = os.sysconf("SC_PAGE_SIZE")


def warp(session, size, output, *more):
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        main(["warp", "--frame", "64x48", "--warp-to", size, "--output", output, *more], session)
    return said.getvalue()


def leave_free(pages):
    Path("disk/filler").write_bytes(b"")
    Path("disk/filler").write_bytes(bytes(max(0, os.statvfs("disk").f_bavail - pages) * PAGE))


def files():
    return {path.name: path.is_file() and path.read_bytes() for path in Path("disk/out").iterdir()}


if __name__ == "__main__":
    os.mkdir("disk")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", "disk"], check=True)
    report = {"failures": []}
    with open_session(dict(os.environ)) as session:
        warp(session, "32x16", "disk/out/w.pkl")
        before = files()
        for pages in (0, 2, *range(4, 200, 3)):
            leave_free(pages)
            if (
                ": compiled" in (said := warp(session, "16x32", "disk/out/w.pkl", "--chunk-size", "4K"))
                or "cache" in said
            ):
                break
            report["failures"].append([said, files() == before])
        report["with room"] = said

    Path("disk/filler").unlink()
    with open_session({**os.environ, "MODELKILN_CACHE": "disk/cache"}) as session:
        warp(session, "32x16", "first.pkl")
        leave_free(0)
        report["full cache"] = warp(session, "16x32", "second.pkl")
    subprocess.run(["mount", "-o", "remount,ro,bind", "disk"], check=True)
    with open_session({**os.environ, "MODELKILN_CACHE": "disk/cache"}) as session:
        report["read-only cache"] = [warp(session, size, f"{size}.pkl") for size in ("32x16", "16x32")]
        report["read-only output"] = warp(session, "32x16", "disk/out/other.pkl")
    print(json.dumps(report))
