"""A diff's report as GitHub's Markdown, for a pull request."""

import re
from collections.abc import Sequence

from modelkiln.core.job import Json
from modelkiln.frontends.cli.report import content

# Words and figures that can start no link, mention, emphasis or tag.
_HARMLESS = re.compile(r"[(+-]?[A-Za-z0-9]+(?:['-][a-z]+|[.,][0-9]+|e[-+][0-9]+)*[%x]?[).,:;]*|->?|")


def render(report: Json) -> str:
    lines = [f"## modelkiln diff, {_text(content.title(report))}", "", f"**{_text(content.tally(report))}**"]
    for entry in report["artifacts"]:
        lines += ["", f"### {_text(content.heading(entry))}", ""]
        lines += [f"- {_text(note)}." for note in content.notes(entry)]
        for table in content.tables(entry):
            rule = "|".join("---:" if n in table.numbers else "---" for n in range(len(table.header)))
            lines += ["", _row(table.header), f"|{rule}|", *map(_row, table.rows)]
    return "\n".join([*lines, ""])


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"


def _text(text: str) -> str:
    return " ".join(map(_word, text.split(" ")))


def _word(word: str) -> str:
    """Any other word is set as code, in which GitHub makes no links or mentions."""
    if _HARMLESS.fullmatch(word):
        return word
    if not re.search(r"[`|\\<>]", word):
        body = word.rstrip(",:;") or word
        return f"`{body}`{word[len(body) :]}"
    return f"<code>{''.join(each if each.isalnum() else f'&#{ord(each)};' for each in word)}</code>"
