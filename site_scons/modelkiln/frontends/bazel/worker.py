"""The program behind every action: run once with `@REQUEST`, or kept by Bazel as a JSON persistent worker."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from modelkiln.app.variables import open_session
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.core.memo import Memo
from modelkiln.core.session import Session
from modelkiln.frontends.bazel.action import Action, run
from modelkiln.frontends.bazel.facts import own_variables

# It outlives a worker, so kernels and comment-only edits are not compiled again. `bazel clean` removes it.
DEFAULT_CACHE = "bazel-out/modelkiln-cache"


def answer(request: str, session: Session) -> int:
    try:
        return run(Action(**json.loads(request)), session)
    except (KilnError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    finally:
        # What holds "for this run", such as which GPU there is, must not outlive a request.
        session.memo.save()
        session.memo = Memo(session.blob_cache, os.getcwd())
        for store in session.stores:
            store.close()


def serve(session: Session) -> None:
    # Bazel reads responses from standard output, so nothing that we start may inherit it.
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for request in _requests():
        with io.StringIO() as output, contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            status = answer(request["arguments"][0], session)
            response = {"exitCode": status, "output": output.getvalue(), "requestId": request.get("requestId", 0)}
        print(json.dumps(response), file=responses, flush=True)


def _requests() -> Iterator[Json]:
    """Read the work requests. Some versions of Bazel end one with no newline."""
    pending, decoder = b"", json.JSONDecoder()
    while block := os.read(sys.stdin.fileno(), 1 << 20):
        pending += block
        with contextlib.suppress(ValueError):  # not all of it is here yet
            request, end = decoder.raw_decode(text := pending.decode().lstrip())
            pending = text[end:].encode()
            yield request


def main() -> int:
    try:
        session = open_session({"MODELKILN_CACHE": DEFAULT_CACHE, **own_variables()})
    except KilnError as error:
        sys.exit(str(error))
    with session:
        if "--persistent_worker" not in sys.argv:
            return answer(Path(sys.argv[1].removeprefix("@")).read_text(encoding="utf-8"), session)
        serve(session)
    return 0


if __name__ == "__main__":
    sys.exit(main())
