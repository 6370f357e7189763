import base64
import dataclasses
import itertools
import os
import socket
import struct

import pytest

from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes
from modelkiln.base.signing import generate_key
from modelkiln.core.key import Key
from modelkiln.core.receipt import Blob, Check, Receipt
from modelkiln.store.remote import MOST_ENTRIES, RemoteStore
from modelkiln.store.remote_settings import read_settings
from tests.store.servers import PASSWORD, USER, nginx, nginx_with_tls, respond, scripted
from tests.support import TINY_WARP, Project, need
from tools.loopback import NGINX, free_port

DATA, BASE = b"kernels and weights" * 999, "b" * 64
RECEIPT = Receipt(
    "warp", "tinygrad", Key({"a b": "c"}), BASE, {}, Blob(sha256_bytes(DATA), len(DATA)), (Check("x", "passed"),), {}
)


@pytest.fixture
def server(tmp_path):
    need(NGINX, "nginx is not installed: run .ci/setup.d/nginx.sh")
    with nginx(tmp_path / "nginx") as running:
        yield running


@pytest.fixture
def client(tmp_path):
    generate_key(tmp_path / "key")

    class Client:
        """It signs with a key that all clients share, unless its variables say otherwise."""

        def __init__(self, url, **variables):
            self.warnings, variables = [], {"MODELKILN_SIGNING_KEY": tmp_path / "key", **variables}
            self.store = RemoteStore(url, {name: str(value) for name, value in variables.items()}, self.warnings.append)

        def put(self, receipt=RECEIPT):
            (tmp_path / "up").write_bytes(DATA)
            self.store.put(BASE, receipt, {receipt.artifact.sha256: tmp_path / "up"})
            return self

        def hits(self):
            found = any(self.store.fetch(r.artifact.sha256, tmp_path / "down") for r in self.store.candidates(BASE))
            assert not found or (tmp_path / "down").read_bytes() == DATA
            return found

    return Client


def test_a_fresh_checkout_compiles_nothing(project, server, tmp_path, new_cache):
    def checkout(name):
        (fresh := Project(tmp_path / name, new_cache())).sconstruct(f'env.TinygradWarp("warp.pkl", {TINY_WARP})')
        fresh.environment |= {"MODELKILN_REMOTE_CACHE": server.url(), "MODELKILN_SIGNING_KEY": tmp_path / "ci"}
        return fresh

    generate_key(tmp_path / "ci"), generate_key(tmp_path / "next")
    first, second, third = map(checkout, ("first", "second", "third"))
    assert first.scons().compiled == ["warp.pkl"]
    assert second.scons().text == "warp.pkl: from the remote cache (new)\n"
    assert (second / "warp.pkl").read_bytes() == (first / "warp.pkl").read_bytes()
    asked = len(server.requests())
    second.scons()
    assert len(server.requests()) == asked

    # Neither the published download nor the local cache's copy outlives its signer's place on the list.
    offline = {"MODELKILN_REMOTE_CACHE": None, "MODELKILN_TRUSTED_KEYS": tmp_path / "ci.pub"}
    assert "warp.pkl" not in second.scons(env=offline).text
    second.scons("-q", env={"MODELKILN_SIGNING_KEY": tmp_path / "next"}, fails=True)
    ran = second.scons(env={**offline, "MODELKILN_TRUSTED_KEYS": tmp_path / "next.pub"})
    assert ran.compiled == ["warp.pkl"] and "a download that no trusted key signed" in ran.out

    blob = next(path for path in server.stored("cas") if path.read_bytes() == (first / "warp.pkl").read_bytes())
    blob.write_bytes(blob.read_bytes()[::-1])
    ran = third.modelkiln("warp", "--frame", "64x48", "--warp-to", "32x16", "--output", "warp.pkl")
    assert ran.compiled == ["warp.pkl"]
    assert ran.err.count("warning") == 1 and "does not have that hash" in ran.err
    assert blob.read_bytes() == (third / "warp.pkl").read_bytes() == (first / "warp.pkl").read_bytes()


def test_the_index_is_an_action_result_and_keeps_the_newest_entries(server, client):
    from google.protobuf import empty_pb2, unknown_fields

    def fields(data):
        return [(f.field_number, f.data) for f in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data))]

    for number in range(MOST_ENTRIES + 2):
        client(server.url()).put(dataclasses.replace(RECEIPT, cost={"number": number}))
    found = [receipt.cost["number"] for receipt in client(server.url()).store.candidates(BASE)]
    assert found == list(range(MOST_ENTRIES + 1, 1, -1))
    stored = {path.name.encode(): path.read_bytes() for path in server.stored("cas")}
    assert all(sha256_bytes(data).encode() == name for name, data in stored.items())
    (index,) = server.stored("ac")
    # It lists no output file, as bazel-remote would hide the whole index once one of those is evicted.
    ((number, text),) = fields(index.read_bytes())
    listed = [line.split() for line in text.splitlines()[1:]]
    assert number == 5 and [len(stored[name]) for name, _ in listed] == [int(size) for _, size in listed]
    (index.parent.with_name("cas") / listed[0][0].decode()).unlink()
    assert [receipt.cost["number"] for receipt in client(server.url()).store.candidates(BASE)] == found[1:]


def test_read_only_mode_uploads_nothing(server, client):
    assert not client(server.url(), MODELKILN_REMOTE_CACHE_MODE="Read_Only").put().warnings
    assert not server.stored("cas")
    client(server.url()).put()
    assert client(server.url(), MODELKILN_REMOTE_CACHE_MODE="read-only").hits()
    frozen = client(server.url("frozen")).put().put()
    assert frozen.hits() and len(frozen.warnings) == 1 and "cannot be written" in frozen.warnings[0]


def test_credentials_come_from_the_url_and_are_never_shown(server, client, tmp_path):
    url = server.url("private")
    (tmp_path / ".netrc").write_text(f"machine 127.0.0.1\r\n  login {USER}\r\n  password {PASSWORD}\r\n")
    assert client(url.replace("//", f"//{USER}:{PASSWORD}@")).put().hits()
    for refused in (
        client(url, HOME=tmp_path),  # its netrc is not sent over http
        client(url.replace("//", f"//{USER}:hunter2@")),
        client(url, MODELKILN_REMOTE_CACHE_TOKEN="hunter2"),
    ):
        assert not refused.hits()
        (warning,) = refused.warnings
        assert "check the credentials" in warning and "hunter2" not in warning


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbfmachine 127.0.0.1 login me password s3cret",
        "machine 127.0.0.1\r\nlogin me\r\npassword s3cret\r\n".encode("utf-16"),
        b'# caf\xe9\nmachine other login a password b\nmachine 127.0.0.1 login me password "s3cret"\n',
    ],
)
def test_a_netrc_is_read_as_people_save_it(tmp_path, saved):
    (tmp_path / "netrc").write_bytes(saved)
    secure, plain = (read_settings(f"{s}://127.0.0.1", {"NETRC": str(tmp_path / "netrc")}) for s in ("https", "http"))
    assert secure.headers == {"Authorization": "Basic " + base64.b64encode(b"me:s3cret").decode()} and not plain.headers


def test_an_upload_is_not_sent_on_to_another_origin(server, client):
    with scripted(lambda handler: respond(handler, 307, Location=server.url() + handler.path)) as (url, _):
        assert "redirects an upload" in client(url).put().warnings[0]
    assert not server.requests()


def test_with_no_key_the_server_is_used_only_on_request(server, client):
    keyless = {"MODELKILN_SIGNING_KEY": ""}
    assert client(server.url(), MODELKILN_REMOTE_CACHE_UNSIGNED=1, **keyless).put().hits()
    asked, wary = len(server.requests()), client(server.url(), **keyless)
    assert not wary.hits() and not wary.put().hits() and "no key is trusted" in wary.warnings[0]
    assert len(server.requests()) == asked and not client(server.url()).hits()


def test_credentials_stop_at_a_redirect_to_another_origin(server, client):
    client(server.url()).put()
    with scripted(lambda handler: respond(handler, 307, Location=server.url() + handler.path)) as (other, elsewhere):

        def redirect(handler):
            moved = handler.path.startswith("/moved")
            respond(handler, 302, Location=other + handler.path[6:] if moved else f"/moved{handler.path}")

        with scripted(redirect) as (url, at_home):
            assert client(url, MODELKILN_REMOTE_CACHE_TOKEN="hunter2").hits()
    assert {header for _, header in at_home} == {"Bearer hunter2"}
    assert {header for _, header in elsewhere} == {None}


def test_https_needs_a_certificate_that_is_trusted(client, tmp_path, monkeypatch):
    need(NGINX, "nginx is not installed: run .ci/setup.d/nginx.sh")
    with nginx_with_tls(tmp_path / "nginx") as (url, certificate):
        wary = client(url)
        assert not wary.hits() and "certificate verify failed" in wary.warnings[0]
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert client(url).put().hits()


def test_with_trusted_keys_only_signed_entries_count(server, client, tmp_path):
    generate_key(tmp_path / "ours")
    generate_key(tmp_path / "theirs")
    trust = {"MODELKILN_TRUSTED_KEYS": tmp_path / "ours.pub"}
    for signing, cause in (
        ({"MODELKILN_SIGNING_KEY": ""}, "not signed"),
        ({"MODELKILN_SIGNING_KEY": tmp_path / "theirs"}, "not trusted"),
    ):
        client(server.url(), **signing).put()
        wary = client(server.url(), **trust)
        assert not wary.hits() and len(wary.warnings) == 1 and cause in wary.warnings[0]
    client(server.url(), MODELKILN_SIGNING_KEY=tmp_path / "ours").put()
    assert client(server.url(), **trust).hits()


@pytest.mark.parametrize(
    "changes", [{"base_key": "c" * 64}, {"checks": (Check("x", "failed"),)}, {"reads": {"compiler \0": None}}]
)
def test_an_entry_that_cannot_be_right_is_ignored(server, client, changes):
    reader = client(server.url()).put(dataclasses.replace(RECEIPT, **changes))
    assert not reader.hits() and len(reader.warnings) == 1


@pytest.mark.parametrize("status", [429, 500, 502, 503, 504])
def test_a_busy_server_is_asked_again_and_gets_the_custom_headers(client, status):
    stored, refused, keys = {}, set(), set()

    def answer(handler):
        keys.add((handler.headers["X-Api-Key"], handler.headers["X-Team"]))
        if (request := (handler.command, handler.path)) not in refused:
            refused.add(request)
            return respond(handler, status)
        if handler.command == "PUT":
            stored[handler.path] = handler.body
        respond(handler, 200 if handler.path in stored else 404, stored.get(handler.path, b""))

    with scripted(answer) as (url, _):
        build = client(url, MODELKILN_REMOTE_CACHE_HEADERS="x-api-key=a2V5==, X-Team: a,b\r\n")
        assert build.put().hits() and not build.warnings
    assert keys == {("a2V5==", "a,b")}


def test_a_reset_connection_is_tried_again_and_see_other_ends_an_upload(client):
    stored, broken, answers = {}, set(), []

    def answer(handler):
        if (request := (handler.command, handler.path)) not in broken:
            broken.add(request)
            handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return handler.connection.close()
        if handler.path == "/done":
            answers.append((handler.command, handler.body))
            return respond(handler, 200)
        if handler.command == "PUT":
            stored[handler.path] = handler.body
            return respond(handler, 303, Location="/done")
        respond(handler, 200 if handler.path in stored else 404, stored.get(handler.path, b""))

    with scripted(answer) as (url, _):
        assert (build := client(url)).put().hits() and not build.warnings
    assert answers == [("GET", b"")] * 3


def test_a_retry_that_would_come_too_late_is_not_made(client):
    with scripted(lambda handler: respond(handler, 429, **{"Retry-After": 600})) as (url, seen):
        assert not (build := client(url)).hits()
    assert len(seen) == 1 and "HTTP 429" in build.warnings[0]


def test_an_upload_that_is_cut_off_reports_its_status(client, tmp_path):
    (large := tmp_path / "large").write_bytes(bytes(32 << 20))
    with scripted(lambda handler: respond(handler, 413), reads_body=False) as (url, _):
        (build := client(url)).store.put(BASE, RECEIPT, {RECEIPT.artifact.sha256: large})
    assert "HTTP 413" in build.warnings[0]


def trickle(handler):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\n")
    while not handler.closing.wait(0.02):
        handler.wfile.write(b"X")


def flood(handler):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
    handler.wfile.writelines(itertools.repeat(bytes(1 << 16)))


MISBEHAVIOUR = {
    "silent": lambda handler: handler.closing.wait(),
    "trickles": trickle,
    "floods": flood,
    "hangs up": lambda handler: None,
    "no HTTP": lambda handler: handler.wfile.write(os.urandom(99)),
    "error": lambda handler: respond(handler, 500),
    "login page": lambda handler: respond(handler, 200, b"<html>Sign in</html>"),
    "redirect loop": lambda handler: respond(handler, 302, Location=handler.path),
    "redirect to a file": lambda handler: respond(handler, 302, Location="file:///no-such-file"),
}


@pytest.mark.parametrize("answer", MISBEHAVIOUR.values(), ids=MISBEHAVIOUR)
def test_a_bad_server_costs_one_warning(client, answer):
    with scripted(answer) as (url, _):
        build = client(url, MODELKILN_REMOTE_CACHE_TIMEOUT=0.3)
        assert not any(build.hits() or build.put().hits() for _ in range(3))
    assert len(build.warnings) == 1


def test_a_slow_or_dead_server_is_asked_once(client):
    with scripted(MISBEHAVIOUR["silent"]) as (url, seen):
        slow = client(url, MODELKILN_REMOTE_CACHE_TIMEOUT=0.3)
        assert not any(slow.hits() or slow.put().hits() for _ in range(3))
    assert len(seen) <= 1 and "too slow" in slow.warnings[0]
    dead = client(f"http://127.0.0.1:{free_port()}")
    assert not dead.hits() and "Connection refused" in dead.warnings[0]


@pytest.mark.parametrize(
    ("url", "variables"),
    [
        ("grpc://127.0.0.1", {}),
        ("http://me:hunter2/x@127.0.0.1", {}),
        ("http://127.0.0.1", {"MODELKILN_REMOTE_CACHE_MODE": "sometimes"}),
        ("http://127.0.0.1", {"MODELKILN_REMOTE_CACHE_TIMEOUT": "nan"}),
        ("http://127.0.0.1", {"MODELKILN_REMOTE_CACHE_TOKEN": "Bearer hunter2"}),
        ("http://127.0.0.1", {"MODELKILN_REMOTE_CACHE_HEADERS": "hunter2"}),
        ("http://127.0.0.1", {"MODELKILN_REMOTE_CACHE_HEADERS": "host=hunter2"}),
    ],
)
def test_a_wrong_setting_is_named_without_its_secret(client, url, variables):
    with pytest.raises(KilnError, match=r"^MODELKILN_REMOTE_CACHE") as raised:
        client(url, **variables)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(("kind", "companions"), [("expected", {}), ("model", {".calls.npz": RECEIPT.artifact})])
def test_files_that_hold_a_sample_are_uploaded_only_on_request(server, client, kind, companions):
    receipt = dataclasses.replace(RECEIPT, kind=kind, companions=companions, key=Key({"source sample": "0" * 64}))
    assert not client(server.url()).put(receipt).warnings and not server.requests()
    assert client(server.url(), MODELKILN_SHARE_SAMPLES=1).put(receipt).hits()
