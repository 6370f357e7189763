"""A fresh checkout served by the remote cache, beside a cold build, on four warps and ResNet-18.

    python -m tools.benchmarks.remote_cache [--repeats 3]

Every build is `scons -j8` in a new folder with an empty local cache. The server is nginx on loopback.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from modelkiln.base.signing import generate_key
from tools.benchmarks import subjects
from tools.benchmarks.sampling import Sampled, run_sampled
from tools.loopback import free_port, nginx_cache

_START = """\
import modelkiln
from modelkiln import Nv12
DefaultEnvironment(tools=[])
env = Environment(tools=[modelkiln.generate], MODELKILN_COMPILER_TREE=Dir("tinygrad_repo"))
env.TinygradModel("resnet18.pkl", "resnet18.onnx", container="frames")
"""


def write_project(folder: Path) -> None:
    generate_key(folder.with_name("key"))
    subjects.copy_compiler_tree(folder)
    subjects.write_resnet18(folder / "resnet18.onnx")
    (folder / "SConstruct").write_text(_START + subjects.warp_declarations())


def fresh_build(project: Path, url: str) -> Sampled:
    with tempfile.TemporaryDirectory(dir=project.parent) as name:
        checkout = shutil.copytree(project, Path(name, "checkout"))
        caches = {"MODELKILN_CACHE": str(Path(name, "cache")), "MODELKILN_REMOTE_CACHE": url}
        caches["MODELKILN_SIGNING_KEY"] = str(project.with_name("key"))
        command = [sys.executable, "-m", "SCons", "-Q", "-j8"]
        return run_sampled(command, subjects.clean_environment() | caches, checkout, every=60)


def medians(runs: list[Sampled]) -> tuple[float, float]:
    return statistics.median(run.wall_seconds for run in runs), statistics.median(run.cpu_seconds for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3, help="of the cold and the served build; the median counts")
    repeats = range(parser.parse_args().repeats)
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as name, nginx_cache(Path(name, "nginx")) as port:
        write_project(project := Path(name, "project"))
        rows = {
            "cold, no remote cache": [fresh_build(project, "off") for _ in repeats],
            "cold, uploading": [fresh_build(project, f"http://127.0.0.1:{port}")],
            "served by the remote cache": [fresh_build(project, f"http://127.0.0.1:{port}") for _ in repeats],
            "server down": [fresh_build(project, f"http://127.0.0.1:{free_port()}")],
        }
    cold_wall, cold_cpu = medians(next(iter(rows.values())))
    print("| fresh checkout | compiles | wall s | of cold | CPU s | of cold |\n" + "|---" * 6 + "|")
    for scenario, runs in rows.items():
        wall, cpu = medians(runs)
        compiles = max(run.compiles for run in runs)
        print(f"| {scenario} | {compiles} | {wall:.2f} | {wall / cold_wall:.3f} | {cpu:.2f} | {cpu / cold_cpu:.3f} |")


if __name__ == "__main__":
    main()
