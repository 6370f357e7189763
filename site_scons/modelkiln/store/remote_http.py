"""GET and PUT that end in bounded time whatever the server does, and keep credentials and uploads to one origin."""

import contextlib
import http.client
import random
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar
from urllib.parse import urljoin, urlsplit

from modelkiln.store.remote_protocol import Unavailable, WrongContent
from modelkiln.store.remote_settings import RemoteSettings

BLOCK = 1 << 18
MOST_REDIRECTS = 5
RETRIED = (429, 500, 502, 503, 504)
MOST_RETRIES = 5
FIRST_PAUSE = 0.1  # Seconds. It doubles with each retry.
# The ways in which a connection breaks, which are retried. A refused connection is not: that server is down.
_BREAKS = (ConnectionResetError, ConnectionAbortedError, BrokenPipeError, ssl.SSLEOFError, http.client.IncompleteRead)
Headers = dict[str, str]
T = TypeVar("T")


class Exchange:
    """One or more requests that share a time allowance."""

    def __init__(self, settings: RemoteSettings) -> None:
        self._settings = settings
        self._progress = time.monotonic()
        self._deadline = self._progress + settings.timeout
        self._abandoned = False
        # The connections that have broken since one last brought new bytes.
        self._breaks = 0
        self._lock = threading.Lock()

    def get(self, path: str, limit: int, write: Callable[[bytes], object], start: int = 0) -> bool:
        """Pass the body from byte `start` on to `write`. False if the server does not have it.

        The whole body may have `limit` bytes. After a broken connection, only the rest is asked for.
        """

        def download() -> bool:
            nonlocal start
            with self._open("GET", path, {"Range": f"bytes={start}-"} if start else {}, None) as response:
                if response.status in (204, 404):
                    return False
                if response.status == 416:
                    raise WrongContent(f"{path} is shorter than it should be")
                _expect_success(response)
                position = _first_byte(response, start)
                while block := response.read1(BLOCK):
                    if (position := position + len(block)) > limit:
                        raise WrongContent(f"{path} is longer than it should be")
                    with self._lock:  # Once the caller has given up, its file is not touched again.
                        self._moved(len(block))
                        if position > start:
                            write(block[start - position :])
                            start, self._breaks = position, 0
                if response.length:
                    raise http.client.IncompleteRead(b"")
                return True

        return self._bounded(download)

    def put(self, path: str, body: BinaryIO, size: int) -> None:
        def upload() -> None:
            headers = {"Content-Length": str(size), "Content-Type": "application/octet-stream"}
            with self._open("PUT", path, headers, body) as response:
                _expect_success(response)

        self._bounded(upload)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock while the caller does other work."""
        started = time.monotonic()
        yield
        self._progress = time.monotonic()
        self._deadline += self._progress - started

    def _bounded(self, request: Callable[[], T]) -> T:
        """Run a request in a thread with a deadline. Socket timeouts cover neither DNS nor a slow trickle."""
        results: list[T] = []
        errors: list[Exception] = []

        def attempt() -> None:
            try:
                results.append(self._despite_breaks(request))
            except (OSError, http.client.HTTPException, ValueError) as error:
                errors.append(Unavailable(_cause(error)))
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        while thread.is_alive():
            if (left := self._time_left()) <= 0:
                with self._lock:
                    self._abandoned = True
                raise Unavailable("it is too slow")
            thread.join(left)
        if errors:
            raise errors[0]
        return results[0]

    def _despite_breaks(self, request: Callable[[], T]) -> T:
        while True:
            try:
                return request()
            except (OSError, http.client.HTTPException) as error:
                is_break = isinstance(getattr(error, "reason", error), _BREAKS)
                if not (is_break and self._breaks < MOST_RETRIES and self._pause(self._breaks)):
                    raise
                self._breaks += 1

    def _pause(self, retry: int, least: float = 0) -> bool:
        """Wait before a retry, and say whether there is time for one."""
        pause = max(FIRST_PAUSE * 2**retry * random.uniform(0.9, 1.1), least)
        # Leave time for the answer, so that the warning gives the cause and not "too slow".
        if pause + FIRST_PAUSE >= self._time_left():
            return False
        time.sleep(pause)
        return True

    def _moved(self, count: int) -> None:
        if self._abandoned:
            raise Unavailable("it is too slow")
        self._progress = time.monotonic()
        self._deadline += count / self._settings.slowest_rate

    def _blocks(self, body: BinaryIO) -> Iterator[bytes]:
        body.seek(0)
        while block := body.read(BLOCK):
            self._moved(len(block))
            yield block

    def _open(self, method: str, path: str, headers: Headers, body: BinaryIO | None) -> http.client.HTTPResponse:
        """Send a request, and again while the server is busy and there is time. Return the last answer."""
        for retry in range(MOST_RETRIES):
            response = self._follow(method, path, headers, body)
            asked = response.headers.get("Retry-After", "").strip()
            if response.status not in RETRIED or not self._pause(retry, float(asked) if asked.isdecimal() else 0):
                return response
            response.close()
        return self._follow(method, path, headers, body)

    def _time_left(self) -> float:
        return min(self._deadline, self._progress + self._settings.timeout) - time.monotonic()

    def _follow(self, method: str, path: str, headers: Headers, body: BinaryIO | None) -> http.client.HTTPResponse:
        url, private = f"{self._settings.url}/{path}", self._settings.headers
        opener = urllib.request.OpenerDirector()  # No redirect, file or FTP handler: redirects are followed below.
        opener.add_handler(urllib.request.ProxyHandler())
        for _ in range(MOST_REDIRECTS + 1):
            scheme = urlsplit(url).scheme
            if scheme not in ("http", "https"):
                raise Unavailable("it redirects to something other than HTTP")
            opener.add_handler(_HttpsHandler() if scheme == "https" else _HttpHandler())
            if _origin(url) != _origin(self._settings.url):
                if body:
                    raise Unavailable("it redirects an upload to another scheme, host or port")
                private = {}
            sent = {"User-Agent": "modelkiln", **private, **headers}
            request = urllib.request.Request(url, body and self._blocks(body), sent, method=method)
            response: http.client.HTTPResponse = opener.open(request, timeout=self._settings.timeout)
            if response.status not in (301, 302, 303, 307, 308):
                return response
            response.close()
            if response.status == 303 and body:  # "See other": the upload was taken, and its answer is there.
                method, headers, body = "GET", {}, None
            url = urljoin(url, response.headers.get("Location", ""))
        raise Unavailable("it redirects too often")


class _Connection(http.client.HTTPConnection):
    _is_connected = False

    def request(self, *arguments: Any, **options: Any) -> None:
        """Go on to read the answer when a server refuses an upload and hangs up before its end."""
        try:
            super().request(*arguments, **options)
        except OSError as error:
            if isinstance(error, TimeoutError) or not self._is_connected:
                raise

    def connect(self) -> None:
        super().connect()
        self._is_connected = True


class _SecureConnection(_Connection, http.client.HTTPSConnection):
    pass


class _HttpHandler(urllib.request.HTTPHandler):
    def http_open(self, req: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(_Connection, req)


class _HttpsHandler(urllib.request.HTTPSHandler):
    def https_open(self, req: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(_SecureConnection, req)


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _first_byte(response: http.client.HTTPResponse, asked: int) -> int:
    """Where in the file a body starts. A server may ignore the range, and send it all."""
    if response.status != 206:
        return 0
    found = re.match(r"bytes (\d{1,18})-", response.headers.get("Content-Range", ""))
    if not found or int(found[1]) > asked:
        raise Unavailable("it sends another part of the file than was asked for")
    return int(found[1])


def _expect_success(response: http.client.HTTPResponse) -> None:
    if not 200 <= response.status < 300:
        hint = ", so check the credentials (netrc is read only for https)" if response.status in (401, 403) else ""
        raise Unavailable(f"it answers HTTP {response.status}{hint}")


def _cause(error: Exception) -> str:
    """Describe a failure without the server's own words, which could echo a credential."""
    reason = getattr(error, "reason", error)
    if isinstance(reason, TimeoutError):
        return "it is too slow"
    if isinstance(reason, _BREAKS):
        return "the connection keeps breaking"
    return (isinstance(reason, OSError) and reason.strerror) or "its answer is not valid HTTP"
