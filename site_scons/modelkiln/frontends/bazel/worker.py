"""The program behind every action: run once with `@REQUEST`, or kept by Bazel as a JSON persistent worker."""

import contextlib
import io
import json
import os
import sys
import traceback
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


class Sessions(contextlib.ExitStack):
    """The worker's one session. It is opened again when the user names another cache."""

    _open: tuple[Session, dict[str, str]] | None = None

    def for_action(self, action: Action) -> Session:
        variables = {"MODELKILN_CACHE": DEFAULT_CACHE, **own_variables(), **_personal_variables(action)}
        if self._open is None or self._open[1] != variables:
            self._open = None
            self.close()
            self._open = self.enter_context(open_session(variables)), variables
        return self._open[0]


def _personal_variables(action: Action) -> dict[str, str]:
    """The user's cache settings. Their file is no declared input, so a remote executor finds none."""
    file = Path(action.personal).resolve().with_name("variables.json") if action.personal else None
    return json.loads(file.read_bytes()) if file and file.is_file() else {}


def answer(request: str, sessions: Sessions) -> int:
    """Run one action. Whatever goes wrong, Bazel gets a status and the cause."""
    try:
        action = Action(**json.loads(request))
        session = sessions.for_action(action)
        try:
            return run(action, session)
        finally:
            # What holds "for this run", such as which GPU there is, must not outlive a request.
            session.memo.save()
            session.memo = Memo(session.blob_cache, os.getcwd())
            for store in session.stores:
                store.close()
    except (KilnError, OSError) as error:
        print(error, file=sys.stderr)
    except Exception:
        print(f"modelkiln has a fault of its own. Please report it:\n{traceback.format_exc()}", file=sys.stderr)
    return 1


def serve(sessions: Sessions) -> None:
    # Bazel reads responses from standard output, so nothing that we start may inherit it.
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for request in _requests():
        with io.StringIO() as output, contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            status = answer(request["arguments"][0], sessions)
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
    with Sessions() as sessions:
        if "--persistent_worker" not in sys.argv:
            return answer(Path(sys.argv[1].removeprefix("@")).read_text(encoding="utf-8"), sessions)
        serve(sessions)
    return 0


if __name__ == "__main__":
    sys.exit(main())
