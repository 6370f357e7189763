"""For the `hub_files` repository rule: copy the files that the Hub's cache has, and say where the others are."""

import json
import shlex
import shutil
import sys
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_file
from modelkiln.core.job import Json
from modelkiln.hub import remote
from modelkiln.hub.files import HubFiles
from modelkiln.hub.request import Request


def describe(asked: Json) -> Json:
    pins = {name: digest.lower() for name, digest in asked["sha256"].items()}
    request = Request(asked["repo"], tuple(asked["patterns"]), asked["revision"], pins)
    if not (files := HubFiles(request, Path(asked["lock"]))).locked():
        pin = ["modelkiln", "hub", request.repo, *request.patterns]
        pin += ["--revision", request.revision, "--lock", asked["lock"]]
        raise KilnError(f"does not pin these files of {request}", f"Run: {shlex.join(pin)}", asked["lock"])
    (commit, hashes), missing = files.pinned_hashes(), {}
    for name, sha256 in hashes.items():
        if cached := remote.in_cache(request, commit, name):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            if sha256_file(shutil.copyfile(cached, name)) == sha256:
                continue
        missing[name] = {"sha256": sha256, "url": remote.url(request, commit, name)}
    return {"files": missing, "token": remote.token()}


if __name__ == "__main__":
    try:
        print(json.dumps(describe(json.loads(sys.argv[1]))))
    except KilnError as error:
        sys.exit(str(error))
