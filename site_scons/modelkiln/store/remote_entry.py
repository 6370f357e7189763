"""An entry of the remote cache: `{"version": 1, "receipt": TEXT, "signature": ...}`.

The receipt holds the key and the hash of each file, so its signature covers them all.
"""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from modelkiln.base import signing
from modelkiln.base.documents import canonical, parse_object
from modelkiln.base.errors import KilnError
from modelkiln.core.receipt import Receipt
from modelkiln.core.trust import UNSIGNED
from modelkiln.store.remote_settings import RemoteSettings

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

VERSION = 1
PURPOSE = "cache entry"


class EntryCodec:
    def __init__(self, settings: RemoteSettings) -> None:
        self._settings = settings

    @cached_property
    def _signing_key(self) -> "Ed25519PrivateKey | None":
        path = None if self._settings.read_only else self._settings.signing_key
        return signing.load_signing_key(path) if path else None

    @cached_property
    def _trusted(self) -> "dict[str, Ed25519PublicKey] | None":
        """The listed keys, or else this machine's own. None where signatures are not checked."""
        settings = self._settings
        if settings.trusted_keys:
            return signing.load_trusted_keys(settings.trusted_keys)
        if settings.signing_key and not settings.accepts_unsigned:
            return signing.own_key_as_trusted(settings.signing_key)
        return None

    def load_keys(self) -> None:
        """Find a bad key file before a compile rather than after it."""
        _ = self._signing_key, self._trusted

    def encode(self, receipt: Receipt) -> bytes | None:
        """The entry to upload, or None if it would be unsigned where signatures are required."""
        if self._trusted and not self._signing_key:
            return None
        text = receipt.to_bytes()
        signature = self._signing_key and signing.sign(text, self._signing_key, PURPOSE)
        return canonical({"version": VERSION, "receipt": text.decode(), "signature": signature})

    def decode(self, data: bytes, base_key: str, name: str) -> Receipt:
        entry = parse_object(data, name)
        if entry.get("version") != VERSION or not isinstance(entry.get("receipt"), str):
            raise KilnError(f"not a cache entry of version {VERSION}", "Upgrade modelkiln.", name)
        text = entry["receipt"].encode(errors="replace")
        signer = UNSIGNED
        if self._trusted:
            signer = signing.verify(text, entry.get("signature"), self._trusted, PURPOSE, name)
        receipt = Receipt.from_bytes(text, name)
        if receipt.base_key != base_key:
            raise KilnError("is the receipt of another build", "Remove it from the server.", name)
        if not all(read.isprintable() for read in receipt.reads):
            raise KilnError("names a file that cannot exist", "Remove it from the server.", name)
        if any(check.status == "failed" for check in receipt.checks):
            raise KilnError("records a failed check", "Remove it from the server.", name)
        return replace(receipt, signer=signer)
