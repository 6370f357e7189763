"""The program behind `modelkiln_test`: run commands on runfiles that are laid out like the workspace."""

import contextlib
import json
import os
import sys
from pathlib import Path

from modelkiln.app.variables import open_session
from modelkiln.frontends.bazel.action import Action, staged
from modelkiln.frontends.bazel.facts import own_variables
from modelkiln.frontends.cli.main import main as command


def main() -> int:
    request, scratch = json.loads(Path(sys.argv[1]).read_bytes()), os.environ["TEST_TMPDIR"]
    tree = [f"--compiler-tree={os.path.abspath(request['tree'])}"] if request["tree"] else []
    # `verify` records its results, so it gets copies of what was built.
    layout = Action([], "test", request["links"], request["copies"], {"test": f"{scratch}/test"}, None, None, [], {})
    session = open_session({"MODELKILN_CACHE": f"{scratch}/cache", **own_variables()})
    with session, staged(layout) as stage, contextlib.chdir(stage):
        return max(command([*words, *tree], session) for words in request["commands"])


if __name__ == "__main__":
    sys.exit(main())
