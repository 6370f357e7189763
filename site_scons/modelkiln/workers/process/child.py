"""Run one job in a newly forked or spawned process, and report how it went."""

import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from modelkiln.base.errors import CheckFailed, KilnError
from modelkiln.core.hidden import ALL
from modelkiln.core.job import OWN_CODE, SCRATCH, Json, from_message, to_message
from modelkiln.workers.process import context

LIBRARIES = ("ml_dtypes", "numpy", "onnx", "onnxruntime")
_LOG_TAIL = 20_000


def run_job(channel: int, log: int, preload_failure: Json | None) -> NoReturn:
    try:
        os.dup2(log, 1)
        os.dup2(log, 2)
        context.channel = socket.socket(fileno=channel)
        request = context.receive()
        try:
            answer = preload_failure or {"result": _call(request)}
        except BaseException as error:
            answer = describe(error)
        assert context.tracer is not None
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        context.send({**answer, "reads": context.tracer.reads})
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # the server's exit handlers are not ours to run


def _call(request: Json) -> Any:
    assert context.tracer is not None
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")  # when memory runs out, lose a compile and nothing else
    scratch = request["scratch"]
    context.scratch = Path(scratch)
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    os.environ.update({name: value.replace(SCRATCH, scratch) for name, value in request["environment"].items()})
    context.tracer.ignore(os.path.dirname(scratch))
    context.tracer.add_import_roots(request["import_roots"])
    os.chdir(request["cwd"])
    with context.cleanup, _watching_users_code(request) if request["import_roots"] else contextlib.nullcontext():
        return to_message(from_message(request["task"]).run())


@contextlib.contextmanager
def _watching_users_code(request: Json) -> Iterator[None]:
    from modelkiln.workers.process import probing
    from modelkiln.workers.process.activity import Activity
    from modelkiln.workers.process.variables import Variables

    tracer, folders = context.tracer, [request["cwd"], *request["import_roots"].values()]
    assert tracer is not None
    context.activity = activity = Activity(tracer, context.scratch, folders, context.blob_cache.folder)
    probing.install(tracer)
    given = request["variables"]
    variables = None if given is None else Variables(tracer, given, request["variables_are_settings"])
    context.variables = variables
    yield
    activity.settle()
    if variables and activity.has_started_a_process:
        variables.note(ALL)  # another process may read any of them
    probing.conceal(tracer, [*request["arguments"], *(variables.values_read() if variables else ())])


def describe(error: BaseException) -> Json:
    """One line for the user, and the traceback for MODELKILN_DEBUG."""
    program = _failed_program(error)
    if isinstance(error, KilnError):
        found = KilnError(f"{error.cause} ({program})" if program else error.cause, error.fix, error.subject)
    elif program:
        found = KilnError(program, "`modelkiln doctor` checks the toolchain.")
    elif isinstance(error, MemoryError):
        found = KilnError("ran out of memory", "Close other programs, or build with fewer jobs.")
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        found = KilnError(str(error.strerror), "Free some disk space and run again.")
    elif isinstance(error, ModuleNotFoundError) and error.name in LIBRARIES:
        fix = "Install it, or check MODELKILN_PYTHON."
        found = KilnError(f"{error.name} is not installed for {sys.executable}", fix)
    else:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith("<")]
        frames = [f for f in frames if not f.filename.startswith(str(OWN_CODE))] or frames
        where = f" at {'/'.join(Path(frames[-1].filename).parts[-3:])}:{frames[-1].lineno}" if frames else ""
        detail = " ".join(str(error).split())[:400]
        cause = f"the worker failed{where} with {type(error).__name__}: {detail}"
        found = KilnError(cause, "MODELKILN_DEBUG=1 shows the traceback.")
    trace = "".join(traceback.format_exception(error))
    kind = {"refusal": isinstance(error, KilnError), "failed_check": isinstance(error, CheckFailed)}
    return {"error": vars(found), **kind, "traceback": trace}


def _failed_program(error: BaseException | None) -> str | None:
    """If a subprocess caused the error, its name, how it ended and what it printed."""
    while error is not None and not isinstance(error, subprocess.CalledProcessError):
        error = error.__cause__ or error.__context__
    if error is None:
        return None
    from modelkiln.base.errors import error_text

    printed = error.stderr
    if printed is None:  # it wrote to our own stderr, which is the log, or to its stdout
        with contextlib.suppress(OSError):
            printed = os.pread(2, _LOG_TAIL, max(0, os.fstat(2).st_size - _LOG_TAIL))
    texts = [each.decode(errors="replace") if isinstance(each, bytes) else each for each in (printed, error.output)]
    text = error_text("\n".join(each for each in texts if each and "\0" not in each))  # not half an object file
    name = error.cmd if isinstance(error.cmd, str | bytes | os.PathLike) else error.cmd[0]
    code = error.returncode
    how = f"failed with status {code}" if code > 0 else f"was stopped ({signal.strsignal(-code)})"
    return f"{os.fsdecode(name)} {how}: {text or 'it printed nothing'}"
