"""A diff's report as one page with charts. It holds no script, and fetches nothing."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape

from modelkiln.app.diff.compare import BAD, NOT_COMPARED
from modelkiln.base.errors import printable
from modelkiln.base.quantities import counted
from modelkiln.core.job import Json
from modelkiln.frontends.cli.report import charts, content

MOST_SAMPLES = 5
_TONES = {"faster": "good", "metric is met": "good", "metric is NOT met": "bad"}
_TONES |= dict.fromkeys(("slower", "metric was dropped", "metric was NOT measured"), "unknown")
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --bad: #d33c3c; --good: #1d9a78; --a: #98a2b3; --b: #2f6fd0 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 1.5rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1.15rem } h3 { font-size: 1rem; margin: 1.5rem 0 .3rem }
h2, p, li, td, dd { overflow-wrap: anywhere } ul { padding-left: 1.1rem }
.good { --tone: var(--good) } .bad { --tone: var(--bad) } .unknown { --tone: #e08a1e }
section, .headline div { border-left: 4px solid var(--tone, var(--a)); padding-left: .8rem } section { margin: 2rem 0 }
.headline { display: grid; grid-template-columns: repeat(auto-fit, minmax(16rem, 1fr)); gap: .7rem; margin: 1rem 0 }
.headline dd { font-weight: 600; font-size: 1.05rem } dt { opacity: .7 } dd { margin: 0 }
.facts { display: grid; grid-template-columns: auto 1fr; gap: .1rem .8rem; font-size: 13px }
table { border-collapse: collapse; margin: 1.2rem 0; min-width: 60%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem .9rem .2rem 0; border-bottom: 1px solid var(--line) }
td:first-child { min-width: 4.5rem } .number { text-align: right } td.number { white-space: nowrap }
@media (max-width: 600px) { table { width: 100%; font-size: 14px } th, td { padding-right: .5rem } }
"""


def render(report: Json) -> str:
    title, entries = escape(content.title(report)), report["artifacts"]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>modelkiln diff, {title}</title><style>{_STYLE}{charts.STYLE}</style>",
            f"<h1>modelkiln diff</h1><p>{title}</p>",
            f'<dl class="headline">{"".join(_headline(report))}</dl>',
            _facts([("host", _host(report["host"])), *_samples(report["samples"])]),
            *([_overview(entries)] if len(entries) > 1 else []),
            *(line for entry in entries for line in _section(entry)),
            "</html>\n",
        ]
    )


def _headline(report: Json) -> Iterator[str]:
    """The three verdicts. For several artifacts, each is a count."""
    entries = report["artifacts"]
    tally = content.tally(report).replace("outputs ", "")
    yield _card("Outputs", tally.replace(": 1", "") if len(entries) == 1 else tally, [*map(_tone, entries)])
    speed, tones = _summary([*map(content.speed, entries)])
    timed = [entry for entry in entries if content.speed(entry)[0] in ("faster", "slower")]
    if len(entries) > 1 and timed:
        most = max(timed, key=lambda entry: abs(math.log(entry["latency"]["ratio"])))
        speed += f". In {printable(most['name'])}, {content.speed(most)[1]}"
    yield _card("Speed", speed, tones)
    yield _card("Accuracy", *_summary([*map(content.metric, entries)]))


def _summary(verdicts: list[tuple[str, str]]) -> tuple[str, list[str]]:
    """A lone verdict's phrase, or a count of each word. Also returns their tones."""
    words = Counter(word for word, _ in verdicts)
    counts = "; ".join(f"{word}: {count}" for word, count in words.items())
    return verdicts[0][1] if len(verdicts) == 1 else counts, [_TONES.get(word, "") for word in words]


def _card(title: str, text: str, tones: list[str]) -> str:
    worst = next((tone for tone in ("bad", "unknown", "good") if tone in tones), "")
    return f'<div class="{worst}"><dt>{title}</dt><dd>{escape(text)}</dd></div>'


def _tone(entry: Json) -> str:
    is_bad = entry["verdict"] in BAD or entry.get("over_budget")
    return "bad" if is_bad else "unknown" if entry["verdict"] == NOT_COMPARED else "good"


def _host(host: Json) -> str:
    return ", ".join(
        filter(None, [host["name"], host["cpu"], counted(host["cores"], "core"), host["gpu"], host["system"]])
    )


def _samples(samples: list[Json]) -> Iterator[tuple[str, str]]:
    yield from (("sample", f"{each['file']}, SHA-256 {each['sha256']:.16}") for each in samples[:MOST_SAMPLES])
    if rest := samples[MOST_SAMPLES:]:
        yield "", f"and {len(rest)} more, up to {rest[-1]['file']}"
    if not samples:
        yield "samples", "none were given"


def _facts(rows: Sequence[tuple[str, str]]) -> str:
    return (
        f'<dl class="facts">{"".join(f"<dt>{name}</dt><dd>{escape(printable(text))}</dd>" for name, text in rows)}</dl>'
    )


def _overview(entries: list[Json]) -> str:
    rows = [
        [printable(e["name"]), content.VERDICTS[e["verdict"]], content.speed(e)[1], content.metric(e)[1]]
        for e in entries
    ]
    return _table(content.Table(["artifact", "outputs", "speed", "accuracy"], rows))


def _section(entry: Json) -> Iterator[str]:
    yield f'<section class="{_tone(entry)}"><h2>{escape(content.heading(entry))}</h2>'
    yield _facts([(side.upper(), f"SHA-256 {sha256}") for side, sha256 in entry.get("sha256", {}).items()])
    yield f"<ul>{''.join(f'<li>{escape(note)}.</li>' for note in content.notes(entry))}</ul>"
    yield from map(_table, content.tables(entry))
    yield from charts.charts_of(entry)
    yield "</section>"


def _table(table: content.Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        starts = [f'<{tag} class="number">' if n in table.numbers else f"<{tag}>" for n in range(len(cells))]
        return f"<tr>{''.join(f'{starts[n]}{escape(cell)}</{tag}>' for n, cell in enumerate(cells))}</tr>"

    return f"<table>{row('th', table.header)}{''.join(row('td', cells) for cells in table.rows)}</table>"
