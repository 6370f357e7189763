"""Runs a release command once for each step at which it touches a file, and kills it there.

Usage: killed_installer.py START FOLDER WORD... For each kill, FOLDER begins as a copy of START. A line of JSON then
gives its status after the kill, its status once the command has been run again, and what lies beside it.
"""

import contextlib
import io
import itertools
import json
import os
import shutil
import signal
import sys

from modelkiln.frontends.cli.main import main

CHANGES = ("open", "os.", "shutil.", "ctypes.dlsym")
start, folder, *words = sys.argv[1:]


def quietly(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        main(["release", *arguments])
    return output.getvalue()


def status():
    found = json.loads(quietly("status", folder, "--json"))
    previous = found["previous"] and found["previous"]["release"]["version"]
    return [found["ok"], found["release"]["version"], previous, os.path.exists(f"{folder}/mine.txt")]


def is_killed_at(step):
    if not (child := os.fork()):
        steps = itertools.count()

        def count(event, arguments):
            is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            is_change = event.startswith(CHANGES) and event not in ("os.kill", "os.listdir", "os.scandir", "os.walk")
            if is_change and not is_read and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        quietly(*words)
        os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


for step in itertools.count():
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(start, folder)
    if not is_killed_at(step):
        break
    after_the_kill = status()
    quietly(*words)
    print(json.dumps([after_the_kill, status(), os.listdir(os.path.dirname(folder))]))
