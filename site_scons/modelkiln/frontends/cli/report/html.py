"""A diff's report as one page with charts. It holds no script, and fetches nothing."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from modelkiln.app.diff.compare import BAD, NOT_COMPARED
from modelkiln.base.errors import printable
from modelkiln.core.job import Json
from modelkiln.frontends.cli.report import content

MOST_BARS, MOST_LINES = 6, 5
# Errors are drawn on a logarithmic scale, as shares of the tolerance.
_TICKS = {1e-4: "0.01%", 1e-2: "1%", 1.0: "tolerance", 1e2: "100x"}
_LOWEST, _HIGHEST = -5, 3
_LINE_COLOURS = ("#2f6fd0", "#e08a1e", "#1d9a78", "#b558b5", "#7a8493")
_WIDTH, _LEFT, _RIGHT, _ROW = 860, 270, 770, 24
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --bad: #d33c3c; --good: #1d9a78; --a: #98a2b3; --b: #2f6fd0 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin-bottom: 0 } h2 { font-size: 1.15rem } h3 { font-size: 1rem; margin: 1.5rem 0 .3rem }
h2, p, li, td { overflow-wrap: anywhere }
section { border-left: 4px solid var(--good); padding-left: 1.2rem; margin: 2.2rem 0 }
section.bad { border-color: var(--bad) } section.unknown { border-color: #e08a1e }
table { border-collapse: collapse; margin: 1.2rem 0; min-width: 60%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid var(--line) }
.number { text-align: right; white-space: nowrap }
svg { width: 100%; font-size: 13px; overflow: visible; margin-top: .4rem }
text { fill: currentColor } line { stroke: var(--line) }
line.limit { stroke: var(--bad); stroke-dasharray: 4 3 } polyline { fill: none; stroke-width: 2 }
"""


def render(report: Json) -> str:
    title = escape(content.title(report))
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>modelkiln diff, {title}</title><style>{_STYLE}</style>",
            f"<h1>modelkiln diff</h1><p>{title}<br><strong>{escape(content.tally(report))}</strong></p>",
            *(line for entry in report["artifacts"] for line in _section(entry)),
            "</html>\n",
        ]
    )


def _section(entry: Json) -> Iterator[str]:
    is_bad = entry["verdict"] in BAD or entry.get("over_budget")
    yield f'<section class="{"bad" if is_bad else "unknown" if entry["verdict"] == NOT_COMPARED else "good"}">'
    yield f"<h2>{escape(content.heading(entry))}</h2>"
    yield f"<ul>{''.join(f'<li>{escape(note)}.</li>' for note in content.notes(entry))}</ul>"
    yield from map(_table, content.tables(entry))
    parts = [part for part in (entry.get("outputs") or {}).get("parts", ()) if part["by_step"]]
    parts.sort(key=lambda part: -part["share_of_tolerance"])
    if parts and parts[0]["share_of_tolerance"]:
        yield _error_chart(parts[: content.MOST_PARTS])
        if len(parts[0]["by_step"]) > 2:
            yield _drift_chart([part for part in parts[:MOST_LINES] if part["share_of_tolerance"]])
    if kernels := entry.get("kernels"):
        slowest = [row for side in "ab" for row in _slowest(kernels, side)]
        yield _kernel_chart(list({row["name"]: row for row in slowest}.values()))
    yield "</section>"


def _slowest(kernels: list[Json], side: str) -> list[Json]:
    return sorted((row for row in kernels if row[side] is not None), key=lambda row: -row[side])[:MOST_BARS]


def _table(table: content.Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        starts = [f'<{tag} class="number">' if n in table.numbers else f"<{tag}>" for n in range(len(cells))]
        return f"<tr>{''.join(f'{starts[n]}{escape(cell)}</{tag}>' for n, cell in enumerate(cells))}</tr>"

    return f"<table>{row('th', table.header)}{''.join(row('td', cells) for cells in table.rows)}</table>"


def _chart(title: str, height: float, shapes: list[str]) -> str:
    opening = f'<svg role="img" aria-label="{title}" viewBox="0 0 {_WIDTH} {height}">'
    return f"<h3>{title}</h3>{opening}{''.join(shapes)}</svg>"


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    shown = text if len(text) <= 34 else f"{text[:31]}..."
    position = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" dominant-baseline="central"'
    return f"<text {position}>{escape(shown)}<title>{escape(text)}</title></text>"


def _bar(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y:.1f}" width="{width:.1f}" height="{height}" rx="2" style="fill:{colour}"/>'


def _rule(x1: float, y1: float, x2: float, y2: float, is_limit: bool) -> str:
    return f'<line class="{"limit" if is_limit else "grid"}" x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _scaled(share: float) -> float:
    """From 0 to 1."""
    return min(1, (math.log10(max(share, 10**_LOWEST)) - _LOWEST) / (_HIGHEST - _LOWEST))


def _error_chart(parts: list[Json]) -> str:
    shapes, bottom = list[str](), len(parts) * _ROW
    for value, label in _TICKS.items():
        x = _LEFT + _scaled(value) * (_RIGHT - _LEFT)
        shapes += [_rule(x, 0, x, bottom, value == 1), _text(x, bottom + 12, label, "middle")]
    for index, part in enumerate(parts):
        y, width = (index + 0.5) * _ROW, _scaled(part["share_of_tolerance"]) * (_RIGHT - _LEFT)
        shapes += [
            _text(_LEFT - 10, y, content.part_name(part), "end"),
            _bar(_LEFT, y - 8, width, 16, "var(--bad)" if part["differs"] else "var(--good)"),
            _text(_LEFT + width + 6, y, content.share(part["share_of_tolerance"])),
        ]
    return _chart("Error by output and slice, as a share of the tolerance", bottom + _ROW, shapes)


def _drift_chart(parts: list[Json]) -> str:
    shapes, left, right, height, steps = list[str](), 80, 570, 200, len(parts[0]["by_step"])
    for value, label in _TICKS.items():
        y = height * (1 - _scaled(value))
        shapes += [_rule(left, y, right, y, value == 1), _text(left - 8, y, label, "end")]
    shapes += [_text(left, height + 14, "step 1"), _text(right, height + 14, f"step {steps}", "end")]
    for index, (part, colour) in enumerate(zip(parts, _LINE_COLOURS, strict=False)):
        points = " ".join(
            f"{left + (right - left) * step / (steps - 1):.1f},{height * (1 - _scaled(share)):.1f}"
            for step, share in enumerate(part["by_step"])
        )
        y = (index + 1) * _ROW
        shapes += [f'<polyline points="{points}" stroke="{colour}"/>', _bar(right + 20, y - 2, 16, 4, colour)]
        shapes.append(_text(right + 42, y, content.part_name(part)))
    return _chart("Error by step", height + 28, shapes)


def _kernel_chart(kernels: list[Json]) -> str:
    longest, shapes, row = max(each[side] or 0 for each in kernels for side in "ab") or 1, list[str](), 36
    for index, kernel in enumerate(kernels):
        shapes.append(_text(_LEFT - 10, index * row + 15, printable(kernel["name"]), "end"))
        for offset, side in ((1, "a"), (16, "b")):
            width, y = (kernel[side] or 0) / longest * (_RIGHT - _LEFT - 20), index * row + offset
            figure = "no such kernel" if kernel[side] is None else content.milliseconds(kernel[side])
            shapes += [_bar(_LEFT, y, width, 13, f"var(--{side})")]
            shapes += [_text(_LEFT + width + 6, y + 7, f"{side.upper()}: {figure}")]
    return _chart("Time by kernel, each launched alone", len(kernels) * row, shapes)
