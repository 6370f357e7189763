"""The sentences and tables of a diff's report, as plain text."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from modelkiln.base.errors import printable
from modelkiln.base.quantities import counted
from modelkiln.core.budget import format_figure
from modelkiln.core.job import Json

MOST_CHANGES, MOST_KERNELS, MOST_PARTS, LONGEST_CELL = 12, 3, 40, 100
VERDICTS = {
    "identical": "identical",
    "same": "outputs agree",
    "differs": "outputs DIFFER",
    "failed": "FAILED",
    "not compared": "outputs NOT compared",
    "added": "only in B",
    "removed": "only in A",
}
_METRIC_VERDICTS = {"passed": "metric is met", "failed": "metric is NOT met", "not run": "metric was NOT measured"}
# The report's stand-in for infinity is the largest float.
_HUGE = 1e300


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # The columns that are aligned right.
    numbers: Sequence[int] = ()


def title(report: Json) -> str:
    return printable(f"A: {report['a']}, B: {report['b']}")


def tally(report: Json) -> str:
    counts = Counter(VERDICTS[entry["verdict"]] for entry in report["artifacts"])
    line = "; ".join(f"{verdict}: {count}" for verdict, count in counts.items())
    if over := sum(bool(entry.get("over_budget")) for entry in report["artifacts"]):
        line += f"; over budget: {over}"
    if lost := sum(entry.get("old_pickle", {}).get("loads") is False for entry in report["artifacts"]):
        line += f"; pickles of today that B cannot run: {lost}"
    return line


def speed(entry: Json) -> tuple[str, str]:
    """The change of speed: a word to count artifacts by, and a phrase with the figure."""
    if not (latency := entry.get("latency")):
        return "not timed", "not timed"
    ratio, verdict = latency["ratio"], latency["verdict"]
    if verdict not in ("faster", "slower"):
        return "as fast", f"as fast, within the noise ({ratio - 1:+.1%})"
    times = " to ".join(milliseconds(entry["figures"]["latency"][side]) for side in "ab")
    factor = max(ratio, 1 / ratio)
    return verdict, f"B is {f'{factor:.1f} times' if factor >= 2 else f'{factor - 1:.1%}'} {verdict} ({times})"


def metric(entry: Json) -> tuple[str, str]:
    """The verdict of the `metric` that the last artifact's build measured: a word to count by, and a phrase."""
    found = {letter.upper(): each for letter, each in entry.get("metrics", {}).items()}
    if not any(found.values()):
        return "no metric", "no metric was set"
    if (last := found[letter := max(found)]) is None:
        return "metric was dropped", "B has no metric, and A had one"
    return _METRIC_VERDICTS[last["status"]], f"{letter}'s {_METRIC_VERDICTS[last['status']]}"


def heading(entry: Json) -> str:
    return printable(f"{entry['name']}: {VERDICTS[entry['verdict']]}")


def notes(entry: Json) -> list[str]:
    return [printable(note) for note in _notes(entry)]


def _notes(entry: Json) -> Iterator[str]:
    if "build_error" in entry:
        yield f"B does not build: {entry['build_error']}"
    if "not_built" in entry:
        yield f"B was not built: A {entry['not_built']}"
    if "build" in entry:
        yield f"B: {entry['build']}"
    for overrun in entry.get("over_budget", ()):
        yield f"B is OVER BUDGET: {overrun}"
    if old := entry.get("old_pickle"):
        state = {True: "still works", False: "does NOT work", None: "may still work"}[old["loads"]]
        yield f"Today's pickle {state} under B's tree: {old['note']}"
    for letter, side in ((name.upper(), entry[name]) for name in "ab" if name in entry):
        if side["failure"]:
            yield f"{letter} FAILED to run: {side['failure']}"
        elif side["not_run"]:
            yield f"{letter} was NOT run ({side['not_run']}), and is judged by its {side['from']}"
        elif side["oracle"]:
            yield f"{letter} ran on {side['oracle']}, and is not timed"
        elif not side["is_own_tree"]:
            yield f"{letter} ran under {side['tree']}, which is not known to be the tree that built it"
    for letter, found in entry.get("metrics", {}).items():
        if found:
            yield f"{letter.upper()}'s {_METRIC_VERDICTS[found['status']]}, by its receipt: {found['note']}"
    if outputs := entry.get("outputs"):
        inputs, limits = entry["inputs"], outputs["tolerance"]
        source = {"made up": "made-up inputs", "samples": f"samples of {', '.join(inputs['sampled'])}"}
        state = f", carrying {', '.join(inputs['state'])}" if inputs["state"] else ""
        steps = counted(outputs["steps"], "step")
        yield (
            f"{steps} on {source.get(inputs['from'], 'stored inputs')}{state}; "
            f"{limits['precision']}, rtol {limits['rtol']:.3g}, atol {limits['atol']:.3g}"
        )
        if inputs["unused"]:
            yield f"The samples also hold {', '.join(inputs['unused'])}, which neither side takes"
    elif entry.get("inputs"):
        yield "The two sides' stored calls have different inputs"
    for words in entry.get("uncompared", ()):
        yield f"NOT compared: {words}"
    if "interface" in entry and not entry["is_interface_whole"]:
        yield "The interface could not be compared in full"
    elif "interface" in entry and not entry["interface"]:
        yield "The interface is the same"


def tables(entry: Json, whole: bool = False) -> list[Table]:
    """With `whole`, no row is left out."""

    def table(header: Sequence[str], rows: list[list[str]], numbers: Sequence[int] = (), most: int = 0) -> Table:
        if most and not whole and len(rows) > most + 1:
            rows = [*rows[:most], [f"and {len(rows) - most} more", *[""] * (len(header) - 1)]]
        return Table(header, [[_cell(text, whole) for text in row] for row in rows], numbers)

    parts = entry["outputs"]["parts"] if entry.get("outputs") else []
    if len(parts) > MOST_PARTS:
        parts = sorted(parts, key=lambda part: (not part["differs"], -part["share_of_tolerance"]))
    interface = [[row["name"], *(_or_dash(row[side], str) for side in "ab")] for row in entry.get("interface", ())]
    moved, changes = (
        entry.get("kernels", []),
        [*entry.get("changes", ()), *(entry.get("tree_files", ()) if whole else ())],
    )
    if not whole:
        # Both ways: under a new tree few names match, and the slower side would fill the table.
        slower = [row for row in moved if (row["b"] or 0) > (row["a"] or 0)]
        moved = [*slower[:MOST_KERNELS], *[row for row in moved if row not in slower][:MOST_KERNELS]]
    kernels = [[row["name"], *(_or_dash(row[n], milliseconds) for n in "ab")] for row in moved]
    found = [
        table(["what changed"], [[change] for change in changes], most=MOST_CHANGES),
        table(["interface", "A", "B"], interface, most=MOST_PARTS),
        table(["output", "largest error", "of tolerance", "result"], list(map(_part_row, parts)), (1, 2), MOST_PARTS),
        table(["figure", "A", "B", "change"], list(_figure_rows(entry)), (1, 2)),
        table(["kernels that moved most", "A", "B"], kernels, (1, 2)),
    ]
    return [each for each in found if each.rows]


def part_name(part: Json) -> str:
    return printable(part["output"] if part["slice"] is None else f"{part['output']}[{part['slice']}]")


def share(value: float) -> str:
    if value > _HUGE:
        return "inf"
    if value > 10:
        return f"{value:,.0f}x" if value < 1e6 else f"{value:.1e}x"
    return f"{value * 100:.0f}%" if value >= 0.1 else f"{value * 100:.2g}%"


def milliseconds(value: float) -> str:
    return f"{value:.3f} ms"


def _cell(text: str, whole: bool) -> str:
    text = printable(text)
    return text if whole or len(text) <= LONGEST_CELL else f"{text[: LONGEST_CELL - 3]}..."


def _or_dash(value: float | str | None, write: Callable[..., str]) -> str:
    return "-" if value is None else write(value)


def _part_row(part: Json) -> list[str]:
    if fault := part.get("fault"):
        return [part_name(part), "-", "-", f"DIFFERS: {fault}"]
    result = "equal" if part["largest_error"] == 0 else "within"
    result = f"DIFFERS from step {part['first_step_beyond']}" if part["differs"] else result
    result += ", but at some step A has no finite value" if part.get("never_finite") else ""
    error = "inf" if part["largest_error"] > _HUGE else f"{part['largest_error']:.3g}"
    return [part_name(part), error, share(part["share_of_tolerance"]), result]


def _figure_rows(entry: Json) -> Iterator[list[str]]:
    for name, both in entry.get("figures", {}).items():
        a, b = both["a"], both["b"]
        if "read_image" in name and not (a or b):
            continue
        change = f"{b / a - 1:+.1%}" if a and b is not None and a != b else ""
        change += ", timed once" if name == "load" and change else ""
        if name == "latency" and (latency := entry["latency"]):
            change = f"{latency['ratio'] - 1:+.1%} (noise {latency['noise']:.1%}), {latency['verdict']}"
        kind = "latency" if name == "load" else name
        cells = ["-" if value is None else format_figure(kind, value) for value in (a, b)]
        yield [name.replace("gated_", "gated "), *cells, change]
