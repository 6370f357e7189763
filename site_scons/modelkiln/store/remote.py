"""The cache that a team shares: any server that speaks Bazel's HTTP cache protocol.

    /cas/<sha256>   an artifact, or an entry: a receipt and its signature
    /ac/<sha256>    an ActionResult that lists the newest entries for one base key

The server is trusted with nothing. Whatever it does wrong is a miss and, once a build, a warning.
"""

import contextlib
import io
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln.base.errors import KilnError, printable
from modelkiln.base.files import sha256_bytes, sha256_file
from modelkiln.base.signing import TRUSTED_KEYS_VARIABLE
from modelkiln.core.receipt import Receipt
from modelkiln.core.samples import private_files
from modelkiln.core.trust import UNSIGNED_VARIABLE
from modelkiln.store.remote_entry import EntryCodec
from modelkiln.store.remote_protocol import Digest, Unavailable, WrongContent, decode_index, encode_index
from modelkiln.store.remote_settings import read_settings

if TYPE_CHECKING:
    from modelkiln.store.remote_http import Exchange

MOST_ENTRIES = 8
LARGEST_INDEX = 64 << 10
LARGEST_ENTRY = 4 << 20
LARGEST_ARTIFACT = 32 << 30


class RemoteStore:
    name = "remote cache"

    def __init__(self, url: str, variables: Mapping[str, str], warn: Callable[[str], None]) -> None:
        """Read the settings from `variables`. A wrong one raises, and nothing is contacted."""
        self._settings = read_settings(url, variables)
        self._codec = EntryCodec(self._settings)
        self._variables, self._warn = variables, warn
        self._first_warning = threading.Lock()
        self._readable, self._writable = True, not self._settings.read_only
        self._sizes: dict[str, int] = {}

    def candidates(self, base_key: str) -> Iterator[Receipt]:
        """The receipts under a base key. It raises only for a key file that cannot be used."""
        self._codec.load_keys()
        settings = self._settings
        if not (settings.trusted_keys or settings.signing_key or settings.accepts_unsigned):
            self._readable = False
            self._warn_once(
                f"is not used, as its entries hold code and no key is trusted. Set {TRUSTED_KEYS_VARIABLE}, or "
                f"{UNSIGNED_VARIABLE}=1 if you trust all who can write to it."
            )
        if not self._readable:
            return
        exchange, listed = self._exchange(), []
        with self._reading():
            listed = self._index(exchange, base_key)
        for digest in listed:
            receipt = None
            with self._reading():
                receipt = self._entry(exchange, digest, base_key) if self._readable else None
            if receipt:
                self._sizes.update((blob.sha256, blob.size) for blob in receipt.files.values())
                with exchange.paused():
                    yield receipt

    def fetch(self, sha256: str, destination: Path) -> bool:
        if not self._readable:
            return False
        with self._reading(), contextlib.suppress(OSError):
            limit = min(self._sizes.get(sha256, LARGEST_ARTIFACT), LARGEST_ARTIFACT)
            with open(destination, "wb") as file:
                found = self._exchange().get(f"cas/{sha256}", limit, file.write)
            if found and sha256_file(destination) != sha256:
                raise WrongContent(f"cas/{sha256} does not have that hash")
            return found
        return False

    def put(self, base_key: str, receipt: Receipt, files: Mapping[str, Path]) -> None:
        if not (self._readable and self._writable) or private_files(receipt, self._variables):
            return
        if (entry := self._codec.encode(receipt)) is None:
            return
        digest = Digest(sha256_bytes(entry), len(entry))
        try:
            # The index goes last, so that it never lists what is not yet there.
            for sha256, path in files.items():
                with open(path, "rb") as file:
                    self._exchange().put(f"cas/{sha256}", file, path.stat().st_size)
            exchange = self._exchange()
            exchange.put(f"cas/{digest.sha256}", io.BytesIO(entry), digest.size)
            older: list[Digest] = []
            with contextlib.suppress(WrongContent):
                older = self._index(exchange, base_key)
            index = encode_index(list(dict.fromkeys([digest, *older]))[:MOST_ENTRIES])
            exchange.put(index_path(base_key), io.BytesIO(index), len(index))
        except (Unavailable, OSError) as error:
            self._writable = False
            self._warn_once(f"cannot be written: {error}. Nothing more is uploaded in this build.")

    def close(self) -> None:
        """Do nothing, as no connection is kept."""

    def _exchange(self) -> "Exchange":
        from modelkiln.store.remote_http import Exchange  # A build with nothing to do is spared urllib and ssl.

        return Exchange(self._settings)

    def _index(self, exchange: "Exchange", base_key: str) -> list[Digest]:
        message = bytearray()
        exchange.get(index_path(base_key), LARGEST_INDEX, message.extend)
        try:
            return decode_index(bytes(message))[:MOST_ENTRIES]
        except ValueError:
            raise WrongContent(f"{index_path(base_key)} is no ActionResult") from None

    def _entry(self, exchange: "Exchange", digest: Digest, base_key: str) -> Receipt | None:
        path, data = f"cas/{digest.sha256}", bytearray()
        if not exchange.get(path, min(digest.size, LARGEST_ENTRY), data.extend):
            return None
        if sha256_bytes(bytes(data)) != digest.sha256:
            raise WrongContent(f"{path} does not have that hash")
        try:
            return self._codec.decode(bytes(data), base_key, path)
        except KilnError as error:
            raise WrongContent(error.problem) from None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Unavailable as error:
            self._readable = False
            self._warn_once(f"is not used in this build: {error}. Building locally.")
        except WrongContent as error:
            self._warn_once(f"has an entry that is ignored: {error}.")

    def _warn_once(self, text: str) -> None:
        if self._first_warning.acquire(blocking=False):
            self._warn(printable(f"the remote cache at {self._settings.url} {text}"))


def index_path(base_key: str) -> str:
    """The path of a key's index. It is hashed under our own prefix, to stay apart from Bazel's actions."""
    return "ac/" + sha256_bytes(f"modelkiln remote index 1 {base_key}".encode())
