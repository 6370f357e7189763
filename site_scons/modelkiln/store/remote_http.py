"""GET and PUT that end in bounded time whatever the server does, and keep credentials and uploads to one origin."""

import contextlib
import http.client
import random
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar
from urllib.parse import urljoin, urlsplit

from modelkiln.store.remote_protocol import Unavailable, WrongContent
from modelkiln.store.remote_settings import RemoteSettings

BLOCK = 1 << 18
SLOWEST_RATE = 256 << 10  # Bytes a second. Each byte moved earns time at this rate.
MOST_REDIRECTS = 5
RETRIED = (429, 500, 502, 503, 504)
MOST_RETRIES = 5
FIRST_PAUSE = 0.1  # Seconds. It doubles with each retry.
T = TypeVar("T")


class Exchange:
    """One or more requests that share a time allowance."""

    def __init__(self, settings: RemoteSettings) -> None:
        self._settings = settings
        self._progress = time.monotonic()
        self._deadline = self._progress + settings.timeout
        self._abandoned = False
        self._lock = threading.Lock()

    def get(self, path: str, limit: int, write: Callable[[bytes], object]) -> bool:
        """Passes the body to `write`, at most `limit` bytes of it. False if the server does not have it."""

        def download() -> bool:
            with self._open("GET", path, None, 0) as response:
                if response.status in (204, 404):
                    return False
                _expect_success(response)
                received = 0
                while block := response.read1(BLOCK):
                    received += len(block)
                    if received > limit:
                        raise WrongContent(f"{path} is longer than it should be")
                    with self._lock:  # Once the caller has given up, its file is not touched again.
                        self._moved(len(block))
                        write(block)
                return True

        return self._bounded(download)

    def put(self, path: str, body: BinaryIO, size: int) -> None:
        def upload() -> None:
            with self._open("PUT", path, body, size) as response:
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
                results.append(request())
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

    def _moved(self, count: int) -> None:
        if self._abandoned:
            raise Unavailable("it is too slow")
        self._progress = time.monotonic()
        self._deadline += count / SLOWEST_RATE

    def _blocks(self, body: BinaryIO) -> Iterator[bytes]:
        body.seek(0)
        while block := body.read(BLOCK):
            self._moved(len(block))
            yield block

    def _open(self, method: str, path: str, body: BinaryIO | None, size: int) -> http.client.HTTPResponse:
        """Send a request, and again while the server is busy and there is time. Return the last answer."""
        for retry in range(MOST_RETRIES):
            response = self._follow(method, path, body, size)
            if response.status not in RETRIED:
                return response
            asked = response.headers.get("Retry-After", "").strip()
            pause = max(FIRST_PAUSE * 2**retry * random.uniform(0.9, 1.1), float(asked) if asked.isdecimal() else 0)
            # Leave time for the answer, so that the warning gives the status and not "too slow".
            if pause + FIRST_PAUSE >= self._time_left():
                return response
            response.close()
            time.sleep(pause)
        return self._follow(method, path, body, size)

    def _time_left(self) -> float:
        return min(self._deadline, self._progress + self._settings.timeout) - time.monotonic()

    def _follow(self, method: str, path: str, body: BinaryIO | None, size: int) -> http.client.HTTPResponse:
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
            headers = {"User-Agent": "modelkiln", **private}
            if body:
                headers |= {"Content-Length": str(size), "Content-Type": "application/octet-stream"}
            request = urllib.request.Request(url, body and self._blocks(body), headers, method=method)
            response: http.client.HTTPResponse = opener.open(request, timeout=self._settings.timeout)
            if response.status not in (301, 302, 303, 307, 308):
                return response
            response.close()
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


def _expect_success(response: http.client.HTTPResponse) -> None:
    if not 200 <= response.status < 300:
        hint = ", so check the credentials (netrc is read only for https)" if response.status in (401, 403) else ""
        raise Unavailable(f"it answers HTTP {response.status}{hint}")


def _cause(error: Exception) -> str:
    """Describe a failure without the server's own words, which could echo a credential."""
    reason = getattr(error, "reason", error)
    if isinstance(reason, TimeoutError):
        return "it is too slow"
    return (isinstance(reason, OSError) and reason.strerror) or "its answer is not valid HTTP"
