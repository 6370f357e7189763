"""Where the remote cache is and how to use it. No message made here holds a secret."""

import base64
import io
import math
import netrc
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

from modelkiln.base.documents import read_text
from modelkiln.base.errors import KilnError
from modelkiln.base.signing import SIGNING_KEY_VARIABLE, TRUSTED_KEYS_VARIABLE
from modelkiln.core.trust import accepts_unsigned

URL_VARIABLE = "MODELKILN_REMOTE_CACHE"
MODE_VARIABLE = f"{URL_VARIABLE}_MODE"
TIMEOUT_VARIABLE = f"{URL_VARIABLE}_TIMEOUT"
TOKEN_VARIABLE = f"{URL_VARIABLE}_TOKEN"
HEADERS_VARIABLE = f"{URL_VARIABLE}_HEADERS"
MODES = ("read-write", "read-only")
DEFAULT_TIMEOUT = 5.0
LONGEST_TIMEOUT = 3600.0
# These frame a request, so only the client may set them.
_OWN_HEADERS = ("Connection", "Content-Length", "Host", "Transfer-Encoding")


@dataclass(frozen=True)
class RemoteSettings:
    url: str  # Without credentials or a trailing slash.
    read_only: bool = False
    timeout: float = DEFAULT_TIMEOUT
    # In bytes a second. Each byte that is moved earns time at this rate.
    slowest_rate: int = 256 << 10
    signing_key: Path | None = None
    trusted_keys: Path | None = None
    accepts_unsigned: bool = False
    # Authorization and the custom headers, all of which may be secret.
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


def read_settings(url: str, variables: Mapping[str, str]) -> RemoteSettings:
    parts = _split(url.strip(), URL_VARIABLE)
    mode = variables.get(MODE_VARIABLE, "").strip().lower().replace("_", "-") or MODES[0]
    if mode not in MODES:
        raise KilnError(f'"{mode}" is no mode', f"Use {' or '.join(MODES)}.", MODE_VARIABLE)
    signing_key, trusted_keys = (variables.get(name) for name in (SIGNING_KEY_VARIABLE, TRUSTED_KEYS_VARIABLE))
    authorization = _authorization(parts, variables)
    return RemoteSettings(
        url=_without_login(parts),
        read_only=mode == "read-only",
        timeout=_timeout(variables.get(TIMEOUT_VARIABLE)),
        signing_key=Path(signing_key).expanduser() if signing_key else None,
        trusted_keys=Path(trusted_keys).expanduser() if trusted_keys else None,
        accepts_unsigned=accepts_unsigned(variables),
        headers=({"Authorization": authorization} if authorization else {}) | _headers(variables),
    )


def download_settings(url: str, variables: Mapping[str, str]) -> RemoteSettings:
    """For a server of plain files. None of the cache's secrets go there, and a slow mobile link is no fault."""
    parts = _split(url.strip(), "the index's address")
    headers = {"Authorization": login} if (login := _basic_login(parts, variables)) else {}
    return RemoteSettings(_without_login(parts), read_only=True, timeout=30, slowest_rate=1 << 10, headers=headers)


def _without_login(parts: SplitResult) -> str:
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def _split(url: str, subject: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        # An "@" after the host is a password with a bare "/" in it.
        plain = parts.port != 0 and not (parts.query or parts.fragment or "@" in parts.path)
        if parts.scheme in ("http", "https") and parts.hostname and plain and _is_visible_ascii(url):
            return parts
    except ValueError:
        pass
    raise KilnError(
        "not a usable URL",
        "Give http://HOST[:PORT][/PATH] or https://..., with special characters percent-encoded.",
        subject,
    )


def _is_visible_ascii(text: str) -> bool:
    return re.fullmatch(r"[!-~]+", text) is not None


def _timeout(text: str | None) -> float:
    try:
        seconds = float(text or DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= LONGEST_TIMEOUT:
        raise KilnError(f'"{text}" is no timeout', f"Give seconds, up to {LONGEST_TIMEOUT:g}.", TIMEOUT_VARIABLE)
    return seconds


def _headers(variables: Mapping[str, str]) -> dict[str, str]:
    """Read NAME=VALUE or NAME: VALUE entries. A line break ends one, and so does a comma before the next."""
    headers = {}
    entries = re.split(r"[\r\n]+|,(?=\s*[\w-]+[=:])", variables.get(HEADERS_VARIABLE, ""))
    for number, entry in enumerate(filter(str.strip, entries), 1):
        if not (match := re.fullmatch(r"([\w-]+) *[=:] *([ -~]+)", entry.strip(), re.ASCII)):
            raise KilnError(f"entry {number} is no header", "Write NAME=VALUE,NAME=VALUE in ASCII.", HEADERS_VARIABLE)
        if (name := match[1].title()) in _OWN_HEADERS:
            raise KilnError(f"{name} is set by modelkiln", "Leave it out.", HEADERS_VARIABLE)
        headers[name] = match[2]
    return headers


def _authorization(parts: SplitResult, variables: Mapping[str, str]) -> str | None:
    if token := variables.get(TOKEN_VARIABLE, "").strip():
        if not _is_visible_ascii(token):
            raise KilnError("holds a space or a character that no token has", "Set the bare token.", TOKEN_VARIABLE)
        return f"Bearer {token}"
    return _basic_login(parts, variables)


def _basic_login(parts: SplitResult, variables: Mapping[str, str]) -> str | None:
    login: tuple[str, str] | None
    if parts.username is not None:
        login = unquote(parts.username), unquote(parts.password or "")
    else:
        # A netrc login may have been saved for another service of that host, so it never travels in the clear.
        login = _netrc_login(parts.hostname or "", variables) if parts.scheme == "https" else None
    return login and "Basic " + base64.b64encode(":".join(login).encode()).decode()


class _Netrc(netrc.netrc):
    """A .netrc parser that accepts a byte order mark."""

    def __init__(self, text: str) -> None:
        self.hosts, self.macros = {}, {}
        self._parse("netrc", io.StringIO(text), False)  # type: ignore[attr-defined]


def _netrc_login(host: str, variables: Mapping[str, str]) -> tuple[str, str] | None:
    home = variables.get("HOME")
    path = variables.get("NETRC") or (home and str(Path(home, ".netrc")))
    if not path or not Path(path).is_file():
        return None
    try:
        machines = _Netrc(read_text(Path(path))).hosts
    except netrc.NetrcParseError:
        # The parser's own message quotes the file, which may be the password.
        raise KilnError(
            "cannot be read as netrc",
            f'Write it as "machine HOST login USER password SECRET" lines, or set {TOKEN_VARIABLE}.',
            path,
        ) from None
    # The "default" entry is for other services: it is not offered to a cache.
    entry = next((entry for machine, entry in machines.items() if machine.lower() == host), None)
    return entry and (entry[0], entry[2] or "")
