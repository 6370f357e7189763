"""A Hub on this machine, for the real huggingface_hub client."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

REPO = "acme/net"


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.requests, self.downloads = {}, [], []
        self.token, self.corrupts, self.is_dataset = None, False, False
        self.lists = threading.Event()
        self.lists.set()

    def push(self, files):
        self.main = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        prefix = "(?:/api)?/datasets" if hub.is_dataset else "(?:/api/models)?"
        match = re.fullmatch(rf"{prefix}/{REPO}/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        if not match or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        action, revision, name = match.groups()
        commit = hub.main if revision == "main" else revision
        if (files := hub.commits.get(commit)) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            return self.answer(200, {}, json.dumps({"id": REPO, "sha": commit}).encode())
        if action == "tree":
            hub.lists.wait()
            return self.answer(200, {}, json.dumps([self.listed(*file) for file in files.items()]).encode())
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        hub.downloads += [name] * (self.command == "GET")
        headers = {"X-Repo-Commit": commit, "ETag": f'"{blob_id(files[name])}"'}
        return self.answer(200, headers, files[name][::-1] if hub.corrupts else files[name])

    do_HEAD = do_GET

    def listed(self, name, data):
        entry = {"type": "file", "path": name, "size": len(data), "oid": blob_id(data)}
        if name.endswith((".onnx", ".bin")):
            entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        return entry

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(project, tmp_path, monkeypatch):
    """Both `cli` and `project` talk to it, and share an empty Hub cache with no token."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.home = home = tmp_path / "hf"
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN_PATH"):
            monkeypatch.delenv(name, raising=False)
            project.environment.pop(name, None)
        project.environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(home)}
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        server.lists.set()
        server.shutdown()
