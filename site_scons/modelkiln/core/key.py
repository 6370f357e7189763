"""The key: one line for each fact that an artifact's bytes, or its check, depend on."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from modelkiln.base.files import sha256_bytes

# More changed files than this are summed up as another tree.
FEW_FILES = 3
HEADER = "modelkiln key 1"
UNREAD = "unread"  # a file that is there, and whose name alone counts
ABSENT = "absent"  # a file that was looked for and not found

# Tags by how much their change explains. The others follow.
_ORDER = ("recipe", "target", "compiler", "source", "option", "setting", "hardware", "toolchain", "library")
_HASH = re.compile(r"\s*\b[0-9a-f]{64}\b")
_UNSAFE_IN_NAME = re.compile(r"[%:\n\r\ud800-\udfff]")
_UNSAFE_IN_VALUE = re.compile(r"[%\n\r\ud800-\udfff]")


@dataclass(frozen=True)
class Key:
    """An artifact's facts, each named "tag name", such as "compiler tinygrad/tensor.py"."""

    facts: Mapping[str, str]

    @cached_property
    def text(self) -> str:
        pairs = sorted(self.facts.items())
        if _UNSAFE_IN_NAME.search("".join(self.facts)) or _UNSAFE_IN_VALUE.search("".join(self.facts.values())):
            pairs = [(_UNSAFE_IN_NAME.sub(_escape, name), _UNSAFE_IN_VALUE.sub(_escape, v)) for name, v in pairs]
        return "\n".join([HEADER, *map(": ".join, pairs), ""])

    @cached_property
    def digest(self) -> str:
        return sha256_bytes(self.text.encode())

    @classmethod
    def parse(cls, text: str) -> "Key":
        pairs = (line.partition(": ") for line in text.split("\n")[1:] if line)
        if "%" not in text:
            return cls({name: value for name, _, value in pairs})
        return cls({_unescape(name): _unescape(value) for name, _, value in pairs})

    def tagged(self, tag: str) -> dict[str, str]:
        """The facts under one tag, by their bare names."""
        return {name[len(tag) + 1 :]: value for name, value in self.facts.items() if name.startswith(f"{tag} ")}

    def changes_to(self, new: "Key", labels: Mapping[str, str] | None = None) -> list[str]:
        """How `new` differs, in words, with the target, the tree and the model first.

        `labels` gives some facts a better name, such as a source's path.
        """
        ranked = []
        names = [n for n in sorted({*self.facts, *new.facts}) if self.facts.get(n, ABSENT) != new.facts.get(n, ABSENT)]
        in_tree = sum(name.startswith("compiler ") for name in names)
        if is_another_tree := in_tree > FEW_FILES:
            ranked.append((_ORDER.index("compiler"), f"the compiler tree differs in {in_tree} files"))
        for name in names:
            tag, label = name.partition(" ")[0], (labels or {}).get(name) or _label(name)
            is_last = tag not in _ORDER or (tag == "compiler" and is_another_tree)
            words = _describe(label, self.facts.get(name, ABSENT), new.facts.get(name, ABSENT))
            ranked.append((len(_ORDER) if is_last else _ORDER.index(tag), words))
        return list(dict.fromkeys(words for _, words in sorted(ranked, key=lambda pair: pair[0])))


def _label(name: str) -> str:
    tag, _, bare = name.partition(" ")
    if name == "variable *":
        return "the environment of a program that it starts"
    return {"modelkiln": f"modelkiln/{bare}", "target": tag}.get(tag) or bare or tag


def _describe(label: str, before: str, after: str) -> str:
    old, new = (_HASH.sub("", value).replace(UNREAD, "") for value in (before, after))
    if before == ABSENT:
        return f"{label} set to {new}" if new else f"{label} added"
    if after == ABSENT:
        return f"{label} removed"
    return f"{label} changed" if old == new or not (old and new) else f"{label} {old} -> {new}"


def _escape(match: re.Match[str]) -> str:
    return f"%{ord(match[0]):04x}"


def _unescape(text: str) -> str:
    return re.sub(r"%([0-9a-f]{4})", lambda match: chr(int(match[1], 16)), text)


def option_facts(options: Mapping[str, object]) -> dict[str, str]:
    """The key's facts for a recipe's options, leaving out those that are None."""
    given = {name: value for name, value in options.items() if value is not None}
    return {f"option {name}": v if isinstance(v, str) else json.dumps(v, sort_keys=True) for name, v in given.items()}
