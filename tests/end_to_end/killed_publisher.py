"""`killed_publisher.py`: replace one warp by another, killed at each change to the file system in turn.

For each kill it prints what a reader then finds, and what is there after the next build.
"""

import hashlib
import itertools
import json
import os
import signal
import sys
from pathlib import Path

from modelkiln.app.variables import open_session
from modelkiln.base import chunks
from modelkiln.frontends.cli.main import main

OUTPUT = Path("out/w.pkl")


def make(size, chunk_size):
    words = ["warp", "--frame", "64x48", "--warp-to", size, "--output", str(OUTPUT)]
    with open_session(dict(os.environ)) as session:
        session.report = lambda line: None
        assert main([*words, *(["--chunk-size", chunk_size] if chunk_size else [])], session) == 0


def killed_at(step, *form):
    def count(event, arguments):
        changes = event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")
        if (changes or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    if (pid := os.fork()) == 0:
        steps = itertools.count()
        sys.addaudithook(count)
        make(*form)
        os._exit(0)
    return os.waitpid(pid, 0)[1] == signal.SIGKILL


def found():
    with chunks.open_joined(OUTPUT) as file:
        return hashlib.sha256(file.read()).hexdigest()


if __name__ == "__main__":
    old, new = json.loads(sys.argv[1])
    make(*new)
    report = {"new": found(), "files": sorted(os.listdir("out")), "kills": []}
    for step in itertools.count():
        make(*old)
        report["old"] = found()
        if not killed_at(step, *new):
            break
        meanwhile = found()
        make(*new)
        report["kills"].append([meanwhile, found(), sorted(os.listdir("out"))])
    print(json.dumps(report))
