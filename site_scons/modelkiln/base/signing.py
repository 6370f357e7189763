"""Ed25519 signatures. Keys are in OpenSSH's formats, so `ssh-keygen -t ed25519 -N ""` makes usable ones too."""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.base.documents import read_text
from modelkiln.base.errors import KilnError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

VERSION = 1
SIGNING_KEY_VARIABLE = "MODELKILN_SIGNING_KEY"
TRUSTED_KEYS_VARIABLE = "MODELKILN_TRUSTED_KEYS"


def generate_key(path: Path) -> str:
    """Writes a private key to `path` and its public half to `path`.pub, and returns the fingerprint."""
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = Ed25519PrivateKey.generate()
    public_path = Path(f"{path}.pub")
    for taken in filter(os.path.lexists, (path, public_path)):
        raise KilnError("already exists, and a key is never overwritten", "Choose another name.", taken)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
            stream.write(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
        public_path.write_bytes(_public_line(key.public_key()) + b"\n")
    except OSError as error:
        raise KilnError(f"cannot be written: {error.strerror}", "Choose another place.", path) from None
    return fingerprint(key.public_key())


def fingerprint(key: Ed25519PublicKey) -> str:
    """A key's fingerprint, as `ssh-keygen -l` prints it."""
    digest = hashlib.sha256(base64.b64decode(_public_line(key).split()[1])).digest()
    return "SHA256:" + base64.b64encode(digest).decode().rstrip("=")


def load_signing_key(path: Path) -> Ed25519PrivateKey:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key, load_ssh_private_key

    data = "\n".join(_lines(path)).encode() + b"\n"
    key: object
    try:
        key = load_ssh_private_key(data, None) if b"OPENSSH" in data else load_pem_private_key(data, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise KilnError("not an Ed25519 private key without a passphrase", "Make one: modelkiln keygen FILE", path)
    return key


def load_trusted_keys(path: Path) -> dict[str, Ed25519PublicKey]:
    """A file of public keys, one a line, by fingerprint. Blank lines and lines that start with # are skipped."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_ssh_public_key

    keys = {}
    for number, line in enumerate(_lines(path), 1):
        if not line or line.startswith("#"):
            continue
        try:
            key = load_ssh_public_key(line.encode())
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PublicKey):
            raise KilnError(
                f"line {number} is no public key", 'Each line reads "ssh-ed25519 AAAA...", as in KEY.pub.', path
            )
        keys[fingerprint(key)] = key
    if not keys:
        raise KilnError("lists no key, so nothing could be trusted", "Add the line from a KEY.pub file.", path)
    return keys


def own_key_as_trusted(path: Path) -> dict[str, Ed25519PublicKey]:
    """What `load_trusted_keys` gives, for the public half of a private key."""
    return {fingerprint(key := load_signing_key(path).public_key()): key}


def sign(payload: bytes, key: Ed25519PrivateKey, purpose: str) -> dict[str, Any]:
    """A JSON-ready signature. `purpose` is signed too, so a signed cache entry cannot pass as a signed release."""
    signature = base64.b64encode(key.sign(_message(payload, purpose))).decode()
    return {"version": VERSION, "key": fingerprint(key.public_key()), "signature": signature}


def verify(payload: bytes, signature: object, trusted: Mapping[str, Ed25519PublicKey], purpose: str, name: str) -> str:
    """Returns the signer's fingerprint, or raises a KilnError about `name`. `signature` is None if there is none."""
    from cryptography.exceptions import InvalidSignature

    match signature:
        case None:
            raise KilnError("not signed, and only signed ones are accepted", "Sign it with a trusted key.", name)
        case {"version": version, "key": str(signer), "signature": str(encoded)} if version == VERSION:
            if signer not in trusted:
                raise KilnError(f"signed by {signer[:60]!r}, which is not trusted", "Sign it with a trusted key.", name)
            try:
                trusted[signer].verify(base64.b64decode(encoded, validate=True), _message(payload, purpose))
            except (InvalidSignature, ValueError):
                raise KilnError("changed since it was signed", "Get a fresh copy.", name) from None
            return signer
    raise KilnError(f"its signature is not in format {VERSION}", "Get a fresh copy, or upgrade modelkiln.", name)


def _message(payload: bytes, purpose: str) -> bytes:
    return f"modelkiln signature {VERSION}\0{purpose}\0".encode() + payload


def _public_line(key: Ed25519PublicKey) -> bytes:
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)


def _lines(path: Path) -> list[str]:
    return [line.strip("\ufeff \t") for line in read_text(path).splitlines()]
