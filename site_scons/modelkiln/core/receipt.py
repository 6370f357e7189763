"""`<artifact>.receipt.json`: what an artifact was made from and how it was checked."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from modelkiln.base.errors import KilnError
from modelkiln.base.files import SHA256, sha256_bytes
from modelkiln.base.paths import display_path, without_home
from modelkiln.core.job import Json
from modelkiln.core.key import HEADER, Key

VERSION = 1
SUFFIX = ".receipt.json"
LARGEST = 16 << 20
# Why a check did not run. WAIVED means that the user turned it off, or gave none for a file that holds only data.
NEEDS_HARDWARE, WAIVED, NO_ORACLE = "hardware", "waived", "no oracle"
_AS_BUILT = "checks_as_built"

_COMPANION = re.compile(r"(?!\.chunk|\.receipt\.json$)\.[\w.-]{1,100}")


@dataclass(frozen=True)
class Check:
    """The result of one check. A failed build publishes nothing, so only `verify` records "failed"."""

    name: str
    status: Literal["passed", "not run", "failed"]
    # The oracle and the inputs, or why the check did not run.
    note: str = ""
    largest_error: float | None = None
    # For a check that passed: the parts of the outputs in which it could have missed a fault, and why.
    weak: str = ""
    # For a check that did not run: NEEDS_HARDWARE, WAIVED, NO_ORACLE, or empty for any other cause.
    gap: str = ""


@dataclass(frozen=True)
class Hashed:
    """An environment variable's value as a receipt knows it."""

    sha256: str


Environment = Mapping[str, str | Hashed]


@dataclass(frozen=True)
class Blob:
    sha256: str
    size: int


@dataclass(frozen=True)
class Receipt:
    kind: str
    backend: str
    key: Key
    # The digest of the facts known before compiling, under which caches file the artifact.
    base_key: str
    # The SHA-256 of the exact bytes of each file that was read; the key has their comment-blind hashes.
    reads: Mapping[str, str | None]
    artifact: Blob
    checks: tuple[Check, ...]
    details: Json
    # Files published beside the artifact, by the suffix that they add to its name.
    companions: Mapping[str, Blob] = field(default_factory=dict)
    cost: Json = field(default_factory=dict)
    chunk_size: int | None = None
    recipe: Json = field(default_factory=dict)
    # How the front end was told to find its tools, which `why` cannot learn from the shell.
    variables: Mapping[str, str] = field(default_factory=dict)
    # For a download from the remote cache: its signer's fingerprint, or "unsigned".
    signer: str = ""

    @cached_property
    def files(self) -> dict[str, Blob]:
        """The artifact, under the empty suffix, and its companions."""
        return {"": self.artifact, **self.companions}

    def to_json(self) -> Json:
        return {
            "version": VERSION,
            "kind": self.kind,
            "backend": self.backend,
            **vars(self.artifact),
            "chunk_size": self.chunk_size,
            "companions": {suffix: vars(blob) for suffix, blob in self.companions.items()},
            "checks": _checks_as_json(self.checks),
            "details": self.details,
            "cost": self.cost,
            "recipe": self.recipe,
            "variables": dict(self.variables),
            "key": self.key.digest,
            "base_key": self.base_key,
            "key_text": self.key.text,
            "reads": dict(sorted(self.reads.items())),
            **({"signer": self.signer} if self.signer else {}),
        }

    def to_bytes(self) -> bytes:
        return _as_bytes(self.to_json())

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "Receipt":
        try:
            if len(data) > LARGEST:
                raise ValueError(f"it is over {LARGEST >> 20} MiB")
            stored = _typed(json.loads(data, parse_int=_integer), dict)
            if (version := _typed(stored["version"], int)) != VERSION:
                raise KilnError(f"receipt version {version} is not {VERSION}", "Upgrade modelkiln.", name)
            return _from_json(stored)
        except KeyError as missing:
            raise KilnError(f"the receipt is damaged (no {missing})", "Build the artifact again.", name) from None
        except (ValueError, TypeError, RecursionError) as error:
            raise KilnError(f"the receipt is damaged ({error})", "Build the artifact again.", name) from None


def weaknesses(checks: Iterable[Check]) -> str:
    """What the weak checks could have missed, each said once. It is empty if none is weak."""
    return "; ".join(dict.fromkeys(check.weak for check in checks if check.weak))


def with_later_checks(data: bytes, checks: Iterable[Check]) -> bytes:
    """A receipt's bytes with new results. The first ones are kept, as a release's manifest has the hash of those."""
    stored = json.loads(data)
    return _as_bytes({**stored, "checks": _checks_as_json(checks), _AS_BUILT: stored.get(_AS_BUILT, stored["checks"])})


def as_built(data: bytes) -> bytes:
    """The reverse of `with_later_checks`."""
    stored = json.loads(data)
    if _AS_BUILT not in stored:
        return data
    stored["checks"] = stored.pop(_AS_BUILT)
    return _as_bytes(stored)


def receipt_path(artifact: Path) -> Path:
    return artifact.with_name(artifact.name + SUFFIX)


def read_receipt(artifact: Path) -> Receipt:
    path = receipt_path(artifact)
    try:
        with open(path, "rb") as file:
            return Receipt.from_bytes(file.read(LARGEST + 1), display_path(path))
    except OSError as error:
        raise KilnError(f"{error.strerror}", "Build the artifact with modelkiln.", path) from None


def _as_bytes(stored: Json) -> bytes:
    return json.dumps(stored, indent=1).encode() + b"\n"


def _checks_as_json(checks: Iterable[Check]) -> Any:
    return without_home([{k: v for k, v in vars(c).items() if v or k not in ("weak", "gap")} for c in checks])


def _from_json(stored: Json) -> Receipt:
    text = _typed(stored["key_text"], str)
    if not text.startswith(f"{HEADER}\n") or sha256_bytes(text.encode()) != stored["key"]:
        raise ValueError("its key does not match its key text")
    chunk_size = stored["chunk_size"]
    if chunk_size is not None and _typed(chunk_size, int) < 1:
        raise ValueError("its chunk size is not positive")
    return Receipt(
        kind=_typed(stored["kind"], str),
        backend=_typed(stored["backend"], str),
        key=Key.parse(text),
        base_key=_matching(stored["base_key"], SHA256),
        reads={name: seen and _matching(seen, SHA256) for name, seen in _typed(stored["reads"], dict).items()},
        artifact=_blob(stored),
        checks=tuple(_check(check) for check in _typed(stored["checks"], list)),
        details=_typed(stored["details"], dict),
        companions={_matching(s, _COMPANION): _blob(blob) for s, blob in _typed(stored["companions"], dict).items()},
        cost=_typed(stored["cost"], dict),
        chunk_size=chunk_size,
        recipe=_typed(stored["recipe"], dict),
        variables={name: _typed(value, str) for name, value in _typed(stored.get("variables", {}), dict).items()},
        signer=_typed(stored.get("signer", ""), str),
    )


def _integer(text: str) -> int:
    if len(text) > 300:  # more than a float holds
        raise ValueError("a number is too large")
    return int(text)


def _blob(stored: Json) -> Blob:
    if _typed(stored["size"], int) < 0:
        raise ValueError("a size is negative")
    return Blob(_matching(stored["sha256"], SHA256), stored["size"])


def _check(stored: Json) -> Check:
    if stored["status"] not in ("passed", "not run", "failed"):
        raise ValueError("a check has an unknown status")
    error = _typed(stored["largest_error"], float, int, type(None))
    weak, gap = (_typed(stored.get(name, ""), str) for name in ("weak", "gap"))
    return Check(_typed(stored["name"], str), stored["status"], _typed(stored["note"], str), error, weak, gap)


def _typed(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise TypeError(f"{value!r:.40} is no {types[0].__name__}")
    return value


def _matching(value: Any, pattern: re.Pattern[str]) -> str:
    if not pattern.fullmatch(_typed(value, str)):
        raise ValueError(f"{value!r:.40} is malformed")
    return str(value)
