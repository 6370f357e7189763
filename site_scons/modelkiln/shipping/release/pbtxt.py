"""Reads protobuf's text format with no schema. protobuf's own reader needs one, and is not on every device."""

import re
from collections import defaultdict, deque
from typing import Any

# Each field has a list of values, which are texts or messages.
Message = defaultdict[str, list[Any]]

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|\S""")
_WORD = re.compile(r"[\w.+-]+")
_CLOSING = {"{": "}", "<": ">"}


def parse(text: str) -> Message:
    """Raises ValueError for text that is no message."""
    found = [match for match in _TOKEN.finditer(text) if not match[0].startswith("#")]
    tokens = deque([*(match[0] for match in found), ""])
    try:
        return _message(tokens, "")
    except (IndexError, RecursionError):
        raise ValueError("a bracket is not closed") from None
    except ValueError as error:
        line = text.count("\n", 0, found[min(len(found) - len(tokens), len(found) - 1)].start()) + 1
        raise ValueError(f"at line {line}, {error}") from None


def _message(tokens: deque[str], end: str) -> Message:
    message: Message = defaultdict(list)
    while (name := tokens.popleft()) != end:
        if not _WORD.fullmatch(name):
            raise ValueError(f"{name!r:.40} stands where a field's name should" if name else "a bracket is not closed")
        _skip(tokens, ":")
        if _skip(tokens, "["):
            values = message[name]
            while not _skip(tokens, "]"):
                values.append(_value(tokens))
                _skip(tokens, ",")
        else:
            message[name].append(_value(tokens))
        _skip(tokens, ",", ";")
    return message


def _value(tokens: deque[str]) -> Any:
    token = tokens.popleft()
    if token in _CLOSING:
        return _message(tokens, _CLOSING[token])
    if _is_quoted(token):
        text = re.sub(r"\\([\\\"'])", r"\1", token[1:-1])
        return text + _value(tokens) if _is_quoted(tokens[0]) else text
    if not _WORD.fullmatch(token):
        raise ValueError(f"{token!r:.40} stands where a value should")
    return token


def _is_quoted(token: str) -> bool:
    return len(token) > 1 and token[0] in "\"'"


def _skip(tokens: deque[str], *marks: str) -> bool:
    return tokens[0] in marks and bool(tokens.popleft())
