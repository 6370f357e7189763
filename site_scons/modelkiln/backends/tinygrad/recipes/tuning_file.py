"""The tuning file: for each device, one line for each kernel."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.files import replacing
from modelkiln.base.locks import locked

HEADER = "modelkiln tuning 1"
MAX_BYTES = 4 << 20

_SECTION = re.compile(r"\[([\w .+-]+)\](?: searched (\d{1,9}(?:\.\d+)?)(?: ?s)?)?", re.ASCII | re.IGNORECASE)
_WORD = r"[A-Z]+=\d{1,9}|[A-Z]+:\d{1,2}:-?\d{1,4}(?:,\d){0,2}"
_ENTRY = re.compile(rf"([0-9A-F]{{12}}) (DEFAULT|NONE|(?:{_WORD})(?: (?:{_WORD})){{0,31}})", re.ASCII)


@dataclass
class Section:
    # Seconds spent on the search so far.
    searched: float = 0
    choices: dict[str, str] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)

    @property
    def names(self) -> dict[str, str]:
        """Each line's kernel name, with which a search starts its comment."""
        return {kernel: comment.partition(":")[0] for kernel, comment in self.comments.items()}


def read_tuning(path: Path) -> dict[str, Section]:
    """Read a tuning file's sections by device, such as "cpu x86-64-v3"."""
    lines = _lines(path)
    if not lines or not lines[0][1].lower().startswith("modelkiln tuning "):
        raise KilnError(f'is no tuning file, as it does not start with "{HEADER}"', "Make one with tune=.", path)
    if lines[0][1].lower() != HEADER:
        raise KilnError(f'is "{lines[0][1]:.40}", and this is "{HEADER}"', "Upgrade modelkiln.", path)
    sections: dict[str, Section] = {}
    section = None
    for number, line, comment in lines[1:]:
        if heading := _SECTION.fullmatch(line):
            section = sections.setdefault(heading[1].strip().lower(), Section(float(heading[2] or 0)))
        elif section is not None and (entry := _ENTRY.fullmatch(line.upper())):
            kernel, choice = entry[1].lower(), entry[2].lower() if entry[2].isalpha() else entry[2]
            if section.choices.setdefault(kernel, choice) != choice:
                raise KilnError(f"line {number} gives kernel {kernel} a second choice", "Keep one.", path)
            section.comments[kernel] = comment
        else:
            raise KilnError(
                f"line {number} is neither a [device] nor a kernel's choice under one: {line!r:.60}",
                "Correct or delete the line.",
                path,
            )
    return sections


def _lines(path: Path) -> list[tuple[int, str, str]]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise KilnError(f"{error.strerror}", "Name a tuning file, or make it with tune=.", path) from None
    if len(data) > MAX_BYTES:
        raise KilnError(f"is over {MAX_BYTES >> 20} MiB, the limit for a tuning file", "Check the path.", path)
    from modelkiln.base.documents import decode_text  # every model's recipe imports this module

    text = decode_text(data)
    parts = [(number, *line.partition("#")) for number, line in enumerate(text.splitlines(), 1)]
    return [(number, " ".join(line.split()), note.strip()) for number, line, _, note in parts if line.strip()]


def _own_comments(path: Path) -> list[str]:
    """The comment lines that a person added."""
    from modelkiln.base.documents import read_text

    lines = map(str.strip, read_text(path).splitlines())
    return [line for line in lines if line.startswith("#")]


def save_section(path: Path, device: str, section: Section, replaced: Collection[str] = ()) -> None:
    """Merge a section into the file, in place of the `replaced` lines. Other devices and kernels are kept."""
    with locked(path.parent, folder=True):
        sections = read_tuning(path) if path.exists() else {}
        old = sections.get(device, Section())
        kept = {kernel: choice for kernel, choice in old.choices.items() if kernel not in replaced}
        sections[device] = Section(section.searched, kept | section.choices, old.comments | section.comments)
        lines = [HEADER, *(_own_comments(path) if path.exists() else ())]
        for name, each in sorted(sections.items()):
            lines += ["", f"[{name}] searched {int(each.searched)} s"]
            for kernel, choice in sorted(each.choices.items()):
                lines.append(f"{kernel} {choice}  # {each.comments.get(kernel, '')}".removesuffix("  # "))
        with replacing(path) as file:
            file.write("\n".join([*lines, ""]).encode())
