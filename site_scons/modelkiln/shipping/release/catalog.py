"""A catalog in a folder or on a web server: its index, and the bundles that it lists."""

import contextlib
import glob
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from modelkiln.base.documents import LARGEST_DOCUMENT, read_small
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_file
from modelkiln.base.locks import locked, remove_unlocked
from modelkiln.base.paths import absolute, display_path
from modelkiln.base.quantities import format_size
from modelkiln.core.session import Session
from modelkiln.shipping.release import index
from modelkiln.shipping.release.index import Index, Listing
from modelkiln.store.remote_http import Exchange
from modelkiln.store.remote_protocol import Unavailable, WrongContent
from modelkiln.store.remote_settings import download_settings

_OUT_OF_DATE = "Write the index again, or wait until the catalog's upload has finished."


def open_catalog(place: str, session: Session) -> "FolderCatalog | WebCatalog":
    """`place` is the path or the URL of an index, or of the folder that holds index.json."""
    return WebCatalog(place, session) if is_url(place) else FolderCatalog(absolute(place))


def is_url(place: str) -> bool:
    return re.match(r"\w+://", place) is not None


class FolderCatalog:
    def __init__(self, path: Path) -> None:
        self._index = path / index.NAME if path.is_dir() else path
        self.name = display_path(self._index)

    def read(self, trusted_keys: Path | None) -> Index:
        return Index.from_bytes(read_small(self._index), self.name, trusted_keys)

    @contextlib.contextmanager
    def bundle(self, listing: Listing, folder: Path) -> Iterator[Path]:
        path = self._index.parent / listing.file
        if not path.is_file() or sha256_file(path) != listing.sha256:
            raise KilnError("is missing, or is not the file that the index lists", _OUT_OF_DATE, path)
        yield path


class WebCatalog:
    def __init__(self, url: str, session: Session) -> None:
        settings, self._session = download_settings(url, session.variables), session
        above, _, self._index = settings.url.rpartition("/")
        if not self._index.lower().endswith(".json"):
            above, self._index = settings.url, index.NAME
        self._settings, self.name = replace(settings, url=above), f"{above}/{self._index}"

    def read(self, trusted_keys: Path | None) -> Index:
        data = bytearray()
        try:
            if not Exchange(self._settings).get(self._index, LARGEST_DOCUMENT, data.extend):
                raise Unavailable("it answers HTTP 404")
        except (Unavailable, WrongContent) as error:
            raise KilnError(f"cannot be fetched: {error}", "Check the address and the network.", self.name) from None
        return Index.from_bytes(bytes(data), self.name, trusted_keys)

    @contextlib.contextmanager
    def bundle(self, listing: Listing, folder: Path) -> Iterator[Path]:
        """Download a bundle to a hidden file beside `folder`. If the install fails, the file stays for a retry."""
        part, tick = folder.with_name(f".{folder.name}.{listing.sha256:.16}.part"), self._session.reporting_waits()
        for other in folder.parent.glob(f".{glob.escape(folder.name)}.{'[0-9a-f]' * 16}.part"):
            if other != part:
                remove_unlocked(other)

        def waiting(holder: str) -> None:
            tick(f"waiting for the same download, by {holder}")

        with locked(part, waiting=waiting, patience=self._session.patience):
            # A power cut can leave wrong bytes in a part, so a resumed download that turns out wrong starts again.
            for _ in range(2 if part.stat().st_size else 1):
                self._complete(part, listing)
                if sha256_file(part) == listing.sha256:
                    break
                part.write_bytes(b"")
            else:
                part.unlink()
                raise KilnError("is not the file that the index lists", _OUT_OF_DATE, self._url_of(listing))
            try:
                yield part
            except KilnError as error:
                raise KilnError(str(error).replace(display_path(part), self._url_of(listing))) from None
            part.unlink()

    def _complete(self, part: Path, listing: Listing) -> None:
        url, start = self._url_of(listing), part.stat().st_size
        if start >= listing.size:
            return
        resumed = f", from {format_size(start)} on" if start else ""
        self._session.report(f"{url}: downloading {format_size(listing.size)}{resumed}")
        try:
            while start < listing.size:  # With no Content-Length, a broken body looks like a whole one.
                with open(part, "ab", buffering=0) as file:
                    if not Exchange(self._settings).get(quote(listing.file), listing.size, file.write, start):
                        raise Unavailable("it answers HTTP 404")
                if (reached := part.stat().st_size) == start:
                    raise Unavailable("the server sends no more of it")
                start = reached
        except WrongContent:
            pass  # It has another length, and the hash will say so.
        except Unavailable as error:
            if not (done := part.stat().st_size):
                part.unlink()
                raise KilnError(f"cannot be fetched: {error}", "Check the server and the network.", url) from None
            cause = f"the download stopped at {format_size(done)}: {error}"
            raise KilnError(cause, "When the command is run again, it goes on from there.", url) from None

    def _url_of(self, listing: Listing) -> str:
        return f"{self._settings.url}/{quote(listing.file)}"
