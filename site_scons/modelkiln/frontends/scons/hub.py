"""`env.HubFiles`."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import SCons.Action
import SCons.Node

from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.frontends.scons import environment
from modelkiln.frontends.scons.actions import BuildAction, add_action
from modelkiln.hub.files import HubFiles
from modelkiln.hub.lock import LOCK_NAME, is_frozen
from modelkiln.hub.remote import UnreachableError
from modelkiln.hub.request import Request

# The files of one call are pinned together, by whichever of their actions comes first.
_one_at_a_time = threading.Lock()


@dataclass
class _Wanted:
    """What `node.attributes.modelkiln_hub` holds. Several calls may want one file, each with its own pins."""

    name: str
    folder: Path
    calls: list[tuple[Request, Path]]
    variables: Mapping[str, str]

    def sources(self) -> list[HubFiles]:
        session = environment.session_for(self.variables)
        return [HubFiles(request, lock, session) for request, lock in self.calls]

    def is_stale(self) -> bool:
        try:
            return not all(source.is_placed(self.name, self.folder) for source in self.sources())
        except (KilnError, OSError):
            return True

    def announce(self) -> str | None:
        verb = "would be fetched" if environment.is_dry_run() else "fetching"
        return f"{display_path(self.folder / self.name)}: {verb} from {self.calls[0][0]}" if self.is_stale() else None

    def fetch(self) -> None:
        with _one_at_a_time:
            for files in self.sources():
                files.place(self.name, self.folder)


def hub_files(
    env: Any,
    repo: str,
    patterns: Any,
    *,
    revision: str = "main",
    sha256: Mapping[str, str] | None = None,
    lock: Any = None,
    locked: bool = False,
    folder: Any = None,
) -> Any:
    if not isinstance(sha256 or {}, Mapping):
        raise KilnError(f"sha256 is {sha256!r}", 'Write it as {"plugin.py": "<sha256>"}.', repo)
    pins = {name: str(digest).strip().lower() for name, digest in (sha256 or {}).items()}
    request = Request(str(repo), tuple(map(str, env.Flatten([patterns]))), str(revision), pins)
    named = environment.lookup(env, "MODELKILN_HUB_LOCK") or LOCK_NAME
    lock_path = environment.any_path(env, lock) if lock else Path(env.Dir("#").abspath, str(named).removeprefix("#"))
    place = Path(env.Dir(str(folder) if isinstance(folder, Path) else folder or f"#{request.folder}").abspath)

    if locked or is_frozen(environment.variables_of(env)):
        HubFiles(request, lock_path).require_locked()
    nodes = []
    for name in _names(HubFiles(request, lock_path)):
        node = env.fs.File(str(place / name))
        if (wanted := getattr(node.attributes, "modelkiln_hub", None)) is None:
            wanted = node.attributes.modelkiln_hub = _Wanted(name, place, [], environment.variables_of(env))
            add_action(env, [node], [], BuildAction(wanted.fetch, wanted.announce, wanted.is_stale, place / name))
            env.NoClean(node)
        elif (str(wanted.calls[0][0]), wanted.calls[0][1]) != (str(request), lock_path):
            raise KilnError("two HubFiles calls put different files here", "Give each a folder.", place / name)
        wanted.calls.append((request, lock_path))
        nodes.append(node)
    return SCons.Node.NodeList(nodes)


def _names(files: HubFiles) -> list[str]:
    try:
        return files.names()
    except UnreachableError:
        if not environment.is_dry_run():
            raise
        return list(files.request.patterns)  # -c, -h and -n need no network: each pattern stands for its files
