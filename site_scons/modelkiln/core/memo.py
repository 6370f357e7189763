"""A cache of results that stay valid while the files behind them are untouched."""

import copy
import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from modelkiln.base.blob_cache import BlobCache
from modelkiln.base.files import sha256_file, stamp

T = TypeVar("T")
Watch = Callable[[Path | str | None], None]

MOST_ENTRIES = 20_000
THIS_RUN = ""
SECOND = 1_000_000_000


class Memo:
    def __init__(self, blob_cache: BlobCache, name: str) -> None:
        self._blob_cache, self._name = blob_cache, name
        self._entries: dict[str, Any] = json.loads(blob_cache.get("memo", name) or "{}")
        self._locks: dict[str, threading.Lock] = {}
        self._unsaved: set[str] = set()
        self._stamp: Callable[[str], list[int] | None] = stamp

    def with_stamps(self, source: Callable[[str], list[int] | None]) -> "Memo":
        """The same entries, judged by stamps that may have been taken earlier."""
        view = copy.copy(self)
        view._stamp = source
        return view

    def remember(self, name: str, compute: Callable[[Watch], T]) -> T:
        """The cached JSON result of `compute`, which calls `watch(path)` before it reads a file or folder.

        `watch(None)` says that the answer also rests on something with no path, so it holds for this run only.
        """
        if entry := self._valid(name):
            return cast(T, entry[1])
        with self._locks.setdefault(name, threading.Lock()):
            if entry := self._valid(name):  # another thread has just computed it
                return cast(T, entry[1])
            watched: dict[str, list[int] | None] = {}

            def watch(path: Path | str | None) -> None:
                watched.setdefault(text := os.fspath(path or THIS_RUN), self._stamp(text))

            started = time.time_ns()
            value = compute(watch)
            if not any(then is not None and _too_recent(then[0], started) for then in watched.values()):
                self._entries.pop(name, None)
                self._entries[name] = [watched, value]
                if THIS_RUN not in watched:
                    self._unsaved.add(name)
            return value

    def sha256(self, path: Path | str) -> str | None:
        """The hash of a file's bytes, or None where there is no such file."""

        def compute(watch: Watch) -> str | None:
            watch(path)
            return sha256_file(path) if os.path.isfile(path) else None

        return self.remember(f"sha256 {path}", compute)

    def _valid(self, name: str) -> Any:
        entry = self._entries.get(name)
        return entry if entry and list(map(self._stamp, entry[0])) == list(entry[0].values()) else None

    def save(self) -> None:
        if self._unsaved:
            lasting = [(name, entry) for name, entry in list(self._entries.items()) if THIS_RUN not in entry[0]]
            self._blob_cache.put("memo", self._name, json.dumps(dict(lasting[-MOST_ENTRIES:])).encode())
            self._unsaved.clear()


def _too_recent(ctime: int, started: int) -> bool:
    """Whether a file changed so recently that a second write could leave the same stamp."""
    tick = 2 * SECOND if ctime % (SECOND // 100) == 0 else SECOND // 50
    return started - tick < ctime < time.time_ns() + tick
