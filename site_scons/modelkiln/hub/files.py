"""Pins a request in the lock file, and hands out files that match the lock."""

import hashlib
import posixpath
from collections.abc import Iterable
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.files import replacing, sha256_file, sha256_stream
from modelkiln.base.paths import display_path, is_inside
from modelkiln.core.overwriting import refuse_to_destroy
from modelkiln.core.session import Session
from modelkiln.hub import remote
from modelkiln.hub.lock import LOCKED_VARIABLE, Entry, LockedFile, add_to_lock, read_lock
from modelkiln.hub.request import Request, is_code, is_pattern


class HubFiles:
    """The files of one request. With a session, unchanged files are not hashed again."""

    def __init__(self, request: Request, lock: Path, session: Session | None = None) -> None:
        self.request, self.lock, self._session = request, lock, session

    def locked(self) -> Entry | None:
        """The lock's entry, if it covers every pattern."""
        entry = read_lock(self.lock).get(str(self.request))
        return entry if entry and entry.patterns.keys() >= set(self.request.patterns) else None

    def require_locked(self) -> None:
        if not self.locked():
            raise KilnError(
                f"does not pin {' '.join(self.request.patterns)} of {self.request}",
                f"Run once without --locked, locked= or {LOCKED_VARIABLE}, and commit the lock file.",
                self.lock,
            )

    def names(self) -> list[str]:
        """The matching files, in the order of the patterns. It downloads no file and leaves the lock alone."""
        request, entry = self.request, read_lock(self.lock).get(str(self.request))
        known = {pattern: [pattern] for pattern in request.patterns if not is_pattern(pattern)}
        known |= entry.patterns if entry else {}
        if unknown := [pattern for pattern in request.patterns if pattern not in known]:
            listed = remote.listing(request, entry.commit if entry else remote.resolve(request))
            known |= {pattern: request.matches(pattern, listed) for pattern in unknown}
        return list(dict.fromkeys(name for pattern in request.patterns for name in known[pattern]))

    def pinned_hashes(self) -> tuple[str, dict[str, str]]:
        """The lock's commit, and the SHA-256 of each file and its external data, for another program to fetch."""
        entry = self._pinned()
        return entry.commit, {name: entry.files[name].sha256 for name in self._with_data(entry, self.names())}

    def cached(self, name: str) -> Path:
        """The file in the Hub's cache, with its external data beside it."""
        entry = self._pinned()
        return [self._fetched(entry, each) for each in self._with_data(entry, [name])][-1]

    def place(self, name: str, folder: Path) -> None:
        """Copies the file and its external data. A link would let an edit here spoil the Hub's cache."""
        entry = self._pinned()
        for each in self._with_data(entry, [name]):
            if self._sha256(folder / each) != entry.files[each].sha256:
                source = self._fetched(entry, each)
                self._make_way(folder / each, each, source)
                (folder / each).parent.mkdir(parents=True, exist_ok=True)
                with open(source, "rb") as file, replacing(folder / each) as copy:
                    if sha256_stream(file, copy) != entry.files[each].sha256:
                        raise KilnError(f"{each} changed while it was copied", "Build again.", self.request)

    def _make_way(self, path: Path, name: str, source: Path) -> None:
        """An earlier copy is known by the file of another commit in the Hub's cache."""
        assert self._session is not None
        commits = source.parents[name.count("/") + 1].iterdir()

        def is_a_copy() -> bool:
            return any(self._sha256(commit / name) == self._sha256(path) for commit in commits)

        refuse_to_destroy(path, is_a_copy, self._session)

    def is_placed(self, name: str, folder: Path) -> bool:
        if (entry := self.locked()) is None:
            return False
        self._check_pins(entry)
        return all(self._sha256(folder / each) == entry.files[each].sha256 for each in self._with_data(entry, [name]))

    def _with_data(self, entry: Entry, names: Iterable[str]) -> list[str]:
        """The names with their external data. Data comes first, so that a model never lies there without it."""
        try:
            return [each for name in names for each in (*entry.files[name].external_data, name)]
        except KeyError as name:
            raise KilnError(f"{name} is not in the pinned commit", "Build again.", self.request) from None

    def _pinned(self) -> Entry:
        if entry := self.locked():
            self._check_pins(entry)
            return entry
        request = self.request
        entry = read_lock(self.lock).get(str(request)) or Entry(remote.resolve(request))
        listed = remote.listing(request, entry.commit)
        entry.patterns |= {pattern: request.matches(pattern, listed) for pattern in request.patterns}
        for name in (name for pattern in request.patterns for name in entry.patterns[pattern]):
            self._add(entry, name, listed)
        self._check_pins(entry)
        add_to_lock(self.lock, str(request), entry)
        return entry

    def _add(self, entry: Entry, name: str, listed: dict[str, remote.Listed]) -> None:
        if name in entry.files:
            return
        for again in (False, True):
            if self._is_as_listed(path := remote.download(self.request, entry.commit, name, again), listed[name]):
                break
        else:
            raise KilnError(f"{name} arrives with another size or hash than the Hub lists", "Try later.", self.request)
        data = self._external_data(name, path) if name.lower().endswith(".onnx") else []
        entry.files[name] = LockedFile(self._sha256(path) or "", listed[name].size, data)
        for each in data:
            if each not in listed:
                raise KilnError(
                    f"the snapshot is partial: {name} keeps weights in {each}, which the repository lacks",
                    "Use a revision that has it.",
                    self.request,
                )
            self._add(entry, each, listed)

    def _external_data(self, name: str, path: Path) -> list[str]:
        from modelkiln.onnx.preflight import parse

        try:
            locations = parse(path).external_files
        except KilnError as error:
            raise KilnError(error.about(path).cause, error.fix, f"{self.request}: {name}") from None
        if outside := [location for location in locations if not is_inside(location)]:
            raise KilnError(f'{name} keeps weights outside its folder, in "{outside[0]}"', "Use another.", self.request)
        return [posixpath.normpath(posixpath.join(posixpath.dirname(name), location)) for location in locations]

    def _is_as_listed(self, path: Path, listed: remote.Listed) -> bool:
        if path.stat().st_size != listed.size:
            return False
        if listed.sha256:
            return self._sha256(path) == listed.sha256
        with open(path, "rb") as file:
            blob = hashlib.file_digest(file, lambda: hashlib.sha1(b"blob %d\0" % listed.size, usedforsecurity=False))
        return blob.hexdigest() == listed.blob_id

    def _fetched(self, entry: Entry, name: str) -> Path:
        for again in (False, True):
            path = remote.download(self.request, entry.commit, name, again)
            if (digest := self._sha256(path)) == entry.files[name].sha256:
                return path
        raise KilnError(
            f"{name} has the SHA-256 {digest}, but {display_path(self.lock)} pins {entry.files[name].sha256}",
            "If the new file is right, delete this repository's entry there.",
            self.request,
        )

    def _check_pins(self, entry: Entry) -> None:
        request = self.request
        names = self._with_data(entry, [name for pattern in request.patterns for name in entry.patterns[pattern]])
        if stray := sorted(request.sha256.keys() - set(names)):
            raise KilnError(f"{stray[0]} is pinned, but no pattern matches it", "Add one, or drop the pin.", request)
        for name in names:
            digest, pin = entry.files[name].sha256, request.sha256.get(name)
            # The lock file trusts what it first saw, which is no review.
            if pin is None and is_code(name):
                raise KilnError(
                    f"{name} is code, which needs a pin",
                    f'Read it, then add sha256={{"{name}": "{digest}"}} or end its address with #sha256={digest}',
                    request,
                )
            if pin not in (None, digest):
                raise KilnError(f"{name} has the SHA-256 {digest}, but is pinned to {pin}", "Check both.", request)

    def _sha256(self, path: Path) -> str | None:
        if self._session:
            return self._session.memo.sha256(path)
        return sha256_file(path) if path.is_file() else None
