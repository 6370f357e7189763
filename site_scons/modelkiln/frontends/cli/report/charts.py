"""The charts of the HTML report. Their text is HTML, as text in a drawing would shrink with a narrow window."""

import math
from collections.abc import Iterator
from html import escape

from modelkiln.base.errors import printable
from modelkiln.core.job import Json
from modelkiln.frontends.cli.report import content

MOST_BARS, MOST_LINES = 6, 5
# Errors are drawn on a logarithmic scale, as shares of the tolerance.
_TICKS = {1e-4: "0.01%", 1e-2: "1%", 1.0: "tolerance", 1e2: "100x"}
_LOWEST, _HIGHEST = -5, 3
_LINE_COLOURS = ("#2f6fd0", "#e08a1e", "#1d9a78", "#b558b5", "#7a8493")
STYLE = """
.chart { position: relative; font-size: 13px; overflow-wrap: anywhere; margin-bottom: 2.2rem }
.chart svg { position: absolute; inset: 0; width: 100%; height: 100%; overflow: visible }
line, polyline { vector-effect: non-scaling-stroke; fill: none } line { stroke: var(--line) }
line.limit { stroke: var(--bad); stroke-dasharray: 4 3 } polyline { stroke-width: 2 }
.row { position: relative; padding: .15rem 0 } .pair { display: flex; gap: .4rem; align-items: center }
.bar { height: .7rem; min-width: 1px; border-radius: 2px; flex: none } .pair span { white-space: nowrap }
.tick { position: absolute; top: 100%; white-space: nowrap; transform: translateX(-50%) }
.plot { height: 200px; margin-left: 4.5rem } .plot .tick { transform: none }
.plot .level { right: calc(100% + .4rem); transform: translateY(-50%) }
.key { display: inline-block; width: 1rem; height: 4px; margin: 0 .3rem .2rem 0 }
"""


def charts_of(entry: Json) -> Iterator[str]:
    parts = [part for part in (entry.get("outputs") or {}).get("parts", ()) if part["by_step"]]
    parts.sort(key=lambda part: -part["share_of_tolerance"])
    if parts and parts[0]["share_of_tolerance"]:
        yield _error_chart(parts[: content.MOST_PARTS])
        if len(parts[0]["by_step"]) > 2:
            yield _drift_chart([part for part in parts[:MOST_LINES] if part["share_of_tolerance"]])
    if kernels := entry.get("kernels"):
        slowest = [row for side in "ab" for row in _slowest(kernels, side)]
        yield _kernel_chart(list({row["name"]: row for row in slowest}.values()))


def _slowest(kernels: list[Json], side: str) -> list[Json]:
    return sorted((row for row in kernels if row[side] is not None), key=lambda row: -row[side])[:MOST_BARS]


def _percent(share: float) -> float:
    """A share's place on the scale, from 0 to 100."""
    return round(100 * min(1, (math.log10(max(share, 10**_LOWEST)) - _LOWEST) / (_HIGHEST - _LOWEST)), 1)


def _bar(percent: float, colour: str) -> str:
    return f'<div class="bar" style="width:{percent:.1f}%;background:var(--{colour})"></div>'


def _drawing(shapes: list[str]) -> str:
    """Lines that are stretched over their chart, in percent of its size."""
    return f'<svg aria-hidden="true" viewBox="0 0 100 100" preserveAspectRatio="none">{"".join(shapes)}</svg>'


def _rule(x1: float, y1: float, x2: float, y2: float, share: float) -> str:
    return f'<line class="{"limit" if share == 1 else "grid"}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>'


def _error_chart(parts: list[Json]) -> str:
    items = [_drawing([_rule(_percent(share), 0, _percent(share), 100, share) for share in _TICKS])]
    for part in parts:
        share = part["share_of_tolerance"]
        label = escape(f"{content.part_name(part)}: {content.share(share)}")
        items.append(f'<div class="row">{label}{_bar(_percent(share), "bad" if part["differs"] else "good")}</div>')
    items += [f'<span class="tick" style="left:{_percent(share)}%">{label}</span>' for share, label in _TICKS.items()]
    return f'<h3>Error by output and slice, as a share of the tolerance</h3><div class="chart">{"".join(items)}</div>'


def _drift_chart(parts: list[Json]) -> str:
    steps, heights = len(parts[0]["by_step"]), {share: 100 - _percent(share) for share in _TICKS}
    shapes, keys = [_rule(0, y, 100, y, share) for share, y in heights.items()], []
    for part, colour in zip(parts, _LINE_COLOURS, strict=False):
        points = (f"{100 * n / (steps - 1):.1f},{100 - _percent(share):.1f}" for n, share in enumerate(part["by_step"]))
        shapes.append(f'<polyline points="{" ".join(points)}" stroke="{colour}"/>')
        keys.append(f'<span class="key" style="background:{colour}"></span>{escape(content.part_name(part))}')
    labels = [f'<span class="tick level" style="top:{y}%">{_TICKS[share]}</span>' for share, y in heights.items()]
    labels.append(f'<span class="tick">step 1</span><span class="tick" style="right:0">step {steps}</span>')
    plot = f'<div class="chart plot">{_drawing(shapes)}{"".join(labels)}</div>'
    return f'<h3>Error by step</h3>{plot}<div class="chart">{"<br>".join(keys)}</div>'


def _kernel_chart(kernels: list[Json]) -> str:
    longest, rows = max(each[side] or 0 for each in kernels for side in "ab") or 1, []
    for kernel in kernels:
        rows.append(f'<div class="row">{escape(printable(kernel["name"]))}</div>')
        for side in (side for side in "ab" if kernel[side] is not None):
            label = f"<span>{side.upper()}: {content.milliseconds(kernel[side])}</span>"
            rows.append(f'<div class="pair">{_bar(70 * kernel[side] / longest, side)}{label}</div>')
    return f'<h3>Time by kernel, each launched alone</h3><div class="chart">{"".join(rows)}</div>'
