"""A diff's report as aligned text."""

from modelkiln.core.job import Json
from modelkiln.frontends.cli.report import content


def render(report: Json, whole: bool = False) -> str:
    lines = [content.title(report)]
    for entry in report["artifacts"]:
        lines += ["", content.heading(entry), *(f"  {note}." for note in content.notes(entry))]
        for table in content.tables(entry, whole):
            lines += ["", *_lines(table)]
    return "\n".join([*lines, "", content.tally(report)])


def _lines(table: content.Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]

    def line(cells: list[str]) -> str:
        padded = [(str.rjust if n in table.numbers else str.ljust)(cell, widths[n]) for n, cell in enumerate(cells)]
        return f"  {'  '.join(padded)}".rstrip()

    return [line([*row]) for row in (table.header, ["-" * width for width in widths], *table.rows)]
