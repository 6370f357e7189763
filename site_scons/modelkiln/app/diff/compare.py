"""Compare a pair of artifacts. The result is one entry of the document that `modelkiln diff --json` prints."""

import platform
import statistics
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from modelkiln.app.diff.pairs import Pair
from modelkiln.app.diff.runs import Run, Settings, run_pair
from modelkiln.app.diff.side import Side
from modelkiln.backends.tensorrt.runtime.cuda import present_gpu
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_file
from modelkiln.base.paths import display_path
from modelkiln.core import budget
from modelkiln.core.job import Json
from modelkiln.core.key import FEW_FILES, UNREAD, Key
from modelkiln.core.session import Session
from modelkiln.onnx.shapes import quoted
from modelkiln.onnx.slices import decode_output_slices
from modelkiln.toolchain.cpu import processor_name
from modelkiln.workers.limits import usable_cores

VERSION = 1
# The verdicts that `--exit-code` fails on.
BAD = ("differs", "failed", "removed")
NOT_COMPARED = "not compared"
FIGURES = (*budget.COUNTS, "size", "memory", "load", "latency")


def document(a: str, b: str, entries: Iterable[Json], settings: Settings) -> Json:
    listed = list(entries)
    ran = [entry["inputs"] for entry in listed if entry.get("inputs", {}).get("from") in ("samples", "made up")]
    if settings.samples and ran and not any(inputs["sampled"] for inputs in ran):
        raise KilnError("names no input of these artifacts", "`modelkiln inspect` lists them.", settings.samples[0])
    samples = [{"file": display_path(path), "sha256": sha256_file(path)} for path in settings.samples]
    uses_cuda = any(entry.get(side, {}).get("device") == "CUDA" for entry in listed for side in "ab")
    return {"version": VERSION, "a": a, "b": b, "host": _host(uses_cuda), "samples": samples, "artifacts": listed}


def _host(uses_cuda: bool) -> Json:
    gpu = present_gpu()[0] if uses_cuda else None
    system = f"{platform.system()} {platform.release()}"
    hardware = {"cpu": processor_name(), "cores": usable_cores(), "gpu": gpu and gpu["name"]}
    return {"name": platform.node(), "system": system, **hardware}


def compare_pair(pair: Pair, settings: Settings, session: Session) -> Json:
    a, b = pair.a, pair.b
    sides = {letter: side for letter, side in (("a", a), ("b", b)) if side}
    hashes = {letter: session.sha256(side.path) for letter, side in sides.items()}
    metrics = {letter: side.metric() for letter, side in sides.items() if not side.is_onnx}
    known = {"name": pair.name, "sha256": hashes, "metrics": metrics}
    if a is None or b is None:
        return {**known, "verdict": "added" if a is None else "removed"}
    changes, tree_files = _key_changes(a, b)
    changes += (other_model := _other_model(a, b, session))
    is_same_file = hashes["a"] == hashes["b"] and not other_model
    if is_same_file and ((a.tree == b.tree and not _changes_how_it_runs(a, b)) or a.is_only_data):
        return {**known, "verdict": "identical", "changes": changes}
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
        runs, outputs = run_pair(a, b, settings, Path(folder), session)
    both_ran = all(run.observed for run in runs)
    interface = _differences(*(_interface(run, both_ran) for run in runs))
    if a.is_onnx or b.is_onnx:  # A pickle also holds values of modelkiln's own, and a plan has no metadata.
        has_metadata = all(side.is_onnx or side.is_pickle for side in (a, b))
        compared = ("input ", "output ", *("metadata ", "slice ") * has_metadata)
        interface = [row for row in interface if row["name"].startswith(compared)]
    uncompared = list(dict.fromkeys(words for run in runs if run.observed for words in run.observed.uncompared))
    if is_same_file and (runner := runs[0].runner) and not (a.tree or runner.is_own_tree) and runner.tree == b.tree:
        uncompared.append("A ran under B's tree, as its own was not found (name it with --tree-a)")
    if unfed := _not_given(runs):
        uncompared.append(f"the artifact does not take the model's {quoted(unfed)}, so it got other inputs")
        outputs = None
    figures = [_figures(run) for run in runs]
    return {
        **known,
        "verdict": _verdict(runs, outputs, interface, uncompared),
        "a": _describe(runs[0], session),
        "b": _describe(runs[1], session),
        "changes": changes,
        "tree_files": tree_files,
        "interface": interface,
        "is_interface_whole": not uncompared and (both_ran or all(run.side.stored_ports() for run in runs)),
        "uncompared": uncompared,
        "inputs": _inputs(runs),
        "outputs": outputs,
        "figures": {
            n: {"a": figures[0].get(n), "b": figures[1].get(n)} for n in FIGURES if n in figures[0] | figures[1]
        },
        "latency": _latency(runs),
        "kernels": _kernels(runs),
    }


def _changes_how_it_runs(a: Side, b: Side) -> bool:
    """Whether equal bytes could still behave differently, under another tree or other settings."""
    keys = [side.receipt.key for side in (a, b) if side.receipt]
    return len(keys) == 2 and any(keys[0].tagged(tag) != keys[1].tagged(tag) for tag in ("compiler", "setting"))


def _key_changes(a: Side, b: Side) -> tuple[list[str], list[str]]:
    """The facts that differ. Where one of them sums up the compiler tree, its files are listed apart."""
    if a.receipt is None or b.receipt is None:
        return [], []
    old, new = a.receipt.key.facts, b.receipt.key.facts
    # That only one of the builds read a file says nothing about the file.
    unknown = {name for name in old.keys() & new.keys() if UNREAD in (old[name], new[name])}
    unknown |= {name for name in old.keys() ^ new.keys() if name.startswith("modelkiln ")}
    before, after = (Key({name: facts[name] for name in facts.keys() - unknown}) for facts in (old, new))
    trees = [
        Key({f"compiler {name}": value for name, value in key.tagged("compiler").items()}) for key in (before, after)
    ]
    files = in_tree[1:] if len(in_tree := trees[0].changes_to(trees[1])) > FEW_FILES else []
    samples = {name: "samples" for name in (*old, *new) if name.startswith("source sample")}  # one row for all
    changes = before.changes_to(after, {"source onnx": "the model", **samples})
    return [change for change in changes if change not in files], files


def _other_model(a: Side, b: Side, session: Session) -> list[str]:
    """Beside an ONNX file, whether the other side has another model. External weights count."""
    old, new = (side.model_hashes(session) for side in (a, b)) if a.is_onnx or b.is_onnx else ({}, {})
    if not (old and new) or old == new:
        return []
    what = "the model" if old.get("") != new.get("") else "the model's external weights"
    built = next((side for side in (a, b) if not side.is_onnx), None)
    return [f"{what} changed since {built.label} was built" if built else f"{what} changed"]


def _not_given(runs: list[Run]) -> list[str]:
    """The inputs of an ONNX file that the other side ran without, as it has none of that name."""
    beside_oracle = [run for run, other in (runs, runs[::-1]) if other.side.is_onnx and other.observed]
    return [name for run in beside_oracle if run.observed for name in run.observed.unused]


def _verdict(runs: list[Run], outputs: Json | None, interface: list[Json], uncompared: list[str]) -> str:
    if any(run.failure for run in runs):
        return "failed"
    agreed = NOT_COMPARED if uncompared else "same"
    if outputs and outputs["parts"]:
        return "differs" if any(part["differs"] for part in outputs["parts"]) else agreed
    if all(run.observed and not run.observed.ports for run in runs):  # With nothing to call, its data is all it has.
        return "differs" if interface else agreed
    lost = [row for row in interface if row["name"].startswith("output ") and row["a"] and not row["b"]]
    return "differs" if lost else NOT_COMPARED


def _describe(run: Run, session: Session) -> Json:
    source = "ran" if run.observed else "stored calls" if run.stored_inputs else "receipt"
    checks = run.side.receipt.checks if run.side.receipt else ()
    return {
        "artifact": run.side.label,
        "sha256": session.sha256(run.side.path),
        "target": run.side.details.get("target"),
        "from": source if run.observed or run.side.receipt else "file",
        "tree": display_path(run.runner.tree) if run.runner and run.runner.tree else None,
        "is_own_tree": run.runner.is_own_tree if run.runner else None,
        "not_run": run.not_run or None,
        "failure": run.failure or None,
        "checks": {check.name: check.status for check in checks},
        "device": run.runner.device if run.runner and run.observed else None,
        "oracle": (run.observed and run.observed.oracle) or None,
    }


def _interface(run: Run, both_ran: bool) -> dict[str, str]:
    """Ports, slices and metadata by name. Unless both sides ran, both are read alike, from their files."""
    if run.observed and (both_ran or run.side.is_onnx):
        found = {**run.observed.ports, **{f"value {name}": value for name, value in run.observed.data.items()}}
        metadata = dict(run.observed.metadata)
    else:
        found, metadata = run.side.stored_ports(), run.side.stored_metadata()
    try:
        slices = decode_output_slices(metadata["output_slices"])
        del metadata["output_slices"]
    except (KeyError, KilnError):
        slices = {}
    for name, span in slices.items():
        ends = (span.start, span.stop, *([span.step] if span.step else []))
        found[f"slice {name}"] = ":".join("" if end is None else str(end) for end in ends)
    return found | {f"metadata {name}": value for name, value in metadata.items()}


def _differences(a: Mapping[str, str], b: Mapping[str, str]) -> list[Json]:
    return [{"name": name, "a": a.get(name), "b": b.get(name)} for name in {**a, **b} if a.get(name) != b.get(name)]


def _inputs(runs: list[Run]) -> Json:
    seen = [run.observed for run in runs if run.observed]
    # The first ONNX file chose the inputs, and the other side got all of them as samples.
    source = [each for each in seen if each.oracle][:1] or seen
    if not all(run.has_outputs for run in runs):
        return {}
    sampled = sorted({name for each in source for name in each.sampled})
    return {
        "from": "stored calls" if len(seen) < 2 else "samples" if sampled else "made up",
        "sampled": sampled,
        "unused": sorted({name for each in source for name in each.unused} - set(sampled)),
        "state": sorted({name for each in seen for name in each.state}),
    }


def _figures(run: Run) -> dict[str, float]:
    """Sizes are in bytes, and times in milliseconds."""
    stored = budget.figures_in(run.side.receipt) if run.side.receipt else {}
    stored = {**(run.observed.counts if run.observed else {}), **stored}
    figures = {name: stored[name] for name in budget.COUNTS if name in stored}
    if not run.side.is_onnx:
        figures["size"] = chunks.joined_size(run.side.path)
    if seen := run.observed:
        latency = statistics.median(seen.turns_ms) if seen.turns_ms else None
        measured = {"memory": seen.memory, "load": seen.load_ms, "latency": latency}
        figures |= {name: value for name, value in measured.items() if value is not None}
    return figures


def _latency(runs: list[Run]) -> Json | None:
    a, b = (run.observed.turns_ms if run.observed else () for run in runs)
    if not (a and b):
        return None
    # Neighbouring turns meet the same load on the machine, so their ratio is steadier than either.
    ratios = sorted(after / before for before, after in zip(a, b, strict=True))
    low, high = ratios[1], ratios[-2]
    return {
        "ratio": statistics.median(ratios),
        "noise": (high - low) / 2,
        "verdict": "slower" if ratios[0] > 1 else "faster" if ratios[-1] < 1 else "within the noise",
        "turns_ms": {"a": list(a), "b": list(b)},
    }


def _kernels(runs: list[Run]) -> list[Json]:
    """Each kernel's time on both sides, those that moved most first. None where a side has no such kernel."""
    a, b = (run.observed.kernels_ms if run.observed else {} for run in runs)
    names = sorted({**a, **b}, key=lambda name: -abs(b.get(name, 0) - a.get(name, 0))) if a and b else []
    return [{"name": name, "a": a.get(name), "b": b.get(name)} for name in names]
