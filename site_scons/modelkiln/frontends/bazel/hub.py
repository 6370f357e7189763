"""Tells the `hub_files` repository rule where each pinned file is. It contacts no server."""

import json
import sys
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.hub import remote
from modelkiln.hub.files import HubFiles
from modelkiln.hub.request import Request


def describe(asked: Json) -> Json:
    pins = {name: digest.lower() for name, digest in asked["sha256"].items()}
    request = Request(asked["repo"], tuple(asked["patterns"]), asked["revision"], pins)
    commit, hashes = HubFiles(request, Path(asked["lock"])).pinned_hashes()
    files = {name: {"sha256": sha256, "urls": remote.urls(request, commit, name)} for name, sha256 in hashes.items()}
    return {"files": files, "token": remote.token()}


if __name__ == "__main__":
    try:
        print(json.dumps(describe(json.loads(sys.argv[1]))))
    except KilnError as error:
        sys.exit(str(error))
