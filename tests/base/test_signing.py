import argparse
import stat

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from modelkiln.base import signing
from modelkiln.base.errors import KilnError
from modelkiln.frontends.cli import keygen


@pytest.fixture
def key(tmp_path):
    signing.generate_key(tmp_path / "key")
    return signing.load_signing_key(tmp_path / "key")


@pytest.fixture
def trusted(key, tmp_path):
    return signing.load_trusted_keys(tmp_path / "key.pub")


def test_keygen_keeps_the_key_private_and_never_overwrites(tmp_path, capsys):
    path = tmp_path / "my keys" / "ci"
    assert keygen.run(argparse.Namespace(key=path)) == 0
    (fingerprint,) = signing.load_trusted_keys(tmp_path / "my keys/ci.pub")
    assert fingerprint in capsys.readouterr().out
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(KilnError, match="never overwritten"):
        keygen.run(argparse.Namespace(key=path))


def test_only_the_signed_bytes_purpose_and_key_verify(key, trusted, tmp_path):
    signature = signing.sign(b"payload", key, "release")
    assert [signing.verify(b"payload", signature, trusted, "release", "f")] == list(trusted)
    signing.generate_key(tmp_path / "other")
    by_other = signing.sign(b"payload", signing.load_signing_key(tmp_path / "other"), "release")
    for payload, offered, purpose, message in [
        (b"payloae", signature, "release", "changed since it was signed"),
        (b"payload", signature, "cache entry", "changed since it was signed"),
        (b"payload", {**signature, "signature": "é"}, "release", "changed since it was signed"),
        (b"payload", by_other, "release", "not trusted"),
        (b"payload", {**signature, "version": 2}, "release", "not in format 1"),
        (b"payload", None, "release", "not signed"),
    ]:  # fmt: skip
        with pytest.raises(KilnError, match=message):
            signing.verify(payload, offered, trusted, purpose, "f")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_key_files_as_windows_saves_them(trusted, tmp_path, encoding):
    public = "# the build farm\n\n  " + (tmp_path / "key.pub").read_text().strip() + " ci runner \n"
    for name, text in {"listed": public, "secret": (tmp_path / "key").read_text()}.items():
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert list(signing.load_trusted_keys(tmp_path / "listed")) == list(trusted)
    assert signing.fingerprint(signing.load_signing_key(tmp_path / "secret").public_key()) in trusted


def test_an_openssl_style_private_key(key, trusted, tmp_path):
    (tmp_path / "key.pem").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    assert signing.fingerprint(signing.load_signing_key(tmp_path / "key.pem").public_key()) in trusted


def test_wrong_key_files(key, tmp_path):
    (tmp_path / "empty").write_text("# nobody\n")
    with pytest.raises(KilnError, match="lists no key"):
        signing.load_trusted_keys(tmp_path / "empty")
    with pytest.raises(KilnError, match="line 1 is no public key"):
        signing.load_trusted_keys(tmp_path / "key")
    with pytest.raises(KilnError, match="not an Ed25519 private key"):
        signing.load_signing_key(tmp_path / "key.pub")
