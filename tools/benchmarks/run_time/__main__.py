"""Latency of modelkiln's artifacts beside the plain scripts' and the peers', in one run.

    python -m tools.benchmarks.run_time [--target cpu|cuda] [--report FILE] [CASE ...]

The contenders of a case each have a process, and take turns of 50 ms. All must give the same result.
The report is saved after every case, and when the run is stopped.
"""

import argparse
import importlib.util
import json
import signal
import sys
import tempfile
from pathlib import Path

from modelkiln.base.files import replacing
from modelkiln.core.job import Json
from tools.benchmarks import subjects
from tools.benchmarks.run_time.cases import Cases
from tools.benchmarks.run_time.turns import measure
from tools.benchmarks.sampling import Failed

PEER_LIBRARIES = {"cpu": ("cv2", "onnxruntime"), "cuda": ("torch", "torchvision")}


def show(case: str, figures: Json) -> None:
    print(case)
    for name, each in figures.items():
        ours = [other for other in figures if other.startswith("modelkiln") and not name.startswith("modelkiln")]
        ratios = "".join(f"  {other} {figures[other]['median_ms'] / each['median_ms']:.2f}" for other in ours)
        gpu = "" if each["gpu_bytes"] is None else f", GPU {each['gpu_bytes'] >> 20} MiB"
        memory = f"host {each['host_bytes'] >> 20} MiB{gpu}"
        print(f"  {name:19}{each['median_ms']:9.3f} ms (p99 {each['p99_ms']:.3f}; {memory}){ratios}", flush=True)


def obstacle(target: str, provenance: Json) -> str | None:
    if target == "cuda" and not provenance["gpu"]:
        return "this machine has no NVIDIA GPU"
    missing = [name for name in PEER_LIBRARIES[target] if not importlib.util.find_spec(name)]
    return f"install {' and '.join(missing)}" if missing else None


def run(args: argparse.Namespace, report: Json) -> None:
    if reason := obstacle(args.target, report["provenance"]):
        report.update(status="infeasible", reason=reason)
        return
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
        makers = Cases(args.target, Path(folder)).makers()
        for name in args.cases or makers:
            if name not in makers:
                raise Failed(f"there is no case {name}. Choose from {', '.join(makers)}")
            save(args.report, report)
            report["cases"][name] = measure(makers[name](name), args.rounds, args.target == "cuda", Path(folder))
            show(name, report["cases"][name])
    report["status"] = "ok"


def save(path: Path, report: Json) -> None:
    with replacing(path) as file:
        file.write(json.dumps(report, indent=1).encode() + b"\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="by default, all")
    parser.add_argument("--target", choices=PEER_LIBRARIES, default="cpu")
    parser.add_argument("--report", type=Path, default=Path("run_time.json"))
    parser.add_argument("--rounds", type=int, default=40, help="turns for each contender")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    method = {"target": args.target, "rounds": args.rounds, "threads": 1, "precision": "fp32"}
    # So it stays if the process is killed outright.
    report: Json = {"version": 1, "status": "interrupted", **method, "provenance": subjects.provenance(), "cases": {}}
    try:
        run(args, report)
    except KeyboardInterrupt:
        pass
    except Exception as error:  # whatever it was, the cases so far are kept
        report.update(status="error", reason=str(error))
    save(args.report, report)
    print(f"{args.report}: {report['status']}", report.get("reason", ""))
    sys.exit(report["status"] != "ok")


if __name__ == "__main__":
    main()
