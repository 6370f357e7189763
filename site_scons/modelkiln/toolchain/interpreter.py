"""The Python that workers run under, and what is installed for it."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes
from modelkiln.base.paths import stored_path, without_home
from modelkiln.core.job import OWN_CODE, Json
from modelkiln.core.memo import Watch
from modelkiln.core.session import Session
from modelkiln.toolchain.programs import ProbeStopped, find_program, output_of

# Where things are found. What is found there goes in the key; these do not.
SEARCH_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONPATH", "PYTHONUSERBASE")
# What marks the top folder of a checkout.
_TOPS = ("SConstruct", ".git")
_TOLD_APART_BY_BUILD = ("numpy", "onnx", "onnxruntime")

# Folder names give the versions: importlib.metadata would take longer than the rest of a no-change build.
_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)  # as -P does, which Python 3.10 lacks
import importlib.util, json, os, site
versions, records = {}, {}
for folder in sys.path:
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        stem, suffix = os.path.splitext(name)
        if suffix in (".dist-info", ".egg-info") and "-" in stem:
            versions.setdefault(stem.split("-")[0].lower(), stem.split("-")[1])
            records.setdefault(stem.split("-")[0].lower(), os.path.join(folder, name, "RECORD"))
specs = {name: importlib.util.find_spec(name) for name in ("tinygrad", "ziglang")}
folders = {name: os.path.dirname(spec.origin) for name, spec in specs.items() if spec and spec.origin}
watch = [*sys.path, site.getusersitepackages(), sys.executable]
found = dict(version=sys.version_info[:3], versions=versions, folders=folders, path=sys.path)
print(json.dumps(dict(found, records=records, watch=watch)))
"""


@dataclass(frozen=True)
class Interpreter:
    executable: str
    version: str
    # By distribution name, in lower case with underscores.
    versions: Mapping[str, str]
    # The folders of the `tinygrad` and `ziglang` packages, where installed.
    folders: Mapping[str, str]
    path: tuple[str, ...]
    # The start of every worker's environment.
    environment: Mapping[str, str]
    # For some distributions, a hash that tells two builds of one version apart.
    builds: Mapping[str, str] = field(default_factory=dict)

    def facts(self, *libraries: str) -> dict[str, str]:
        """Python's version and those of `libraries`, forks such as onnxruntime_gpu included."""
        found = {
            f"library {name}": f"{version} {self.builds.get(name, '')}".strip()
            for name, version in self.versions.items()
            if name in libraries or (name.partition("_")[0] == "onnxruntime" and "onnxruntime" in libraries)
        }
        return {"library Python": self.version, **found}

    def search_path_fact(self, roots: Sequence[Path]) -> dict[str, str]:
        """For a user's code: the folders of PYTHONPATH, as they decide what it imports.

        `roots` are searched anyway. So are modelkiln's own folder and those that pip filled, which are the machine's.
        """
        folders = map(Path, filter(None, self.environment.get("PYTHONPATH", "").split(os.pathsep)))
        own = [f for f in folders if f not in (*roots, OWN_CODE.parent) and not any(f.glob("*.dist-info"))]
        # Those in the checkout move with it, and the others stay where they are.
        checkouts = [*roots, *(top for top in roots[0].parents if any(map(Path.exists, map(top.joinpath, _TOPS))))]
        names = os.pathsep.join(
            stored_path(f, roots[0]) if any(map(f.is_relative_to, checkouts)) else without_home(str(f)) for f in own
        )
        return {"search PYTHONPATH": sha256_bytes(os.fsencode(names))} if own else {}


def find_interpreter(python: str | Path | None, session: Session, oldest: tuple[int, int] = (3, 11)) -> Interpreter:
    """Find a Python and its libraries. None means the one that runs the build."""
    name, environment = os.fspath(python or sys.executable), _environment(session.variables)

    wanted = f"Python {oldest[0]}.{oldest[1]} or later"

    def probe(watch: Watch) -> Json:
        if (executable := find_program(name, environment["PATH"], watch)) is None:
            raise KilnError(f"there is no Python at {name}", "Check MODELKILN_PYTHON.")
        try:
            found: Json = json.loads(output_of([executable, "-B", "-c", _PROBE], environment))
        except ProbeStopped:
            raise
        except (KilnError, ValueError) as error:
            raise KilnError(f"{name} is not a working {wanted}: {error}", "Check MODELKILN_PYTHON.") from None
        for path in found.pop("watch"):
            watch(path)
        found["builds"] = {
            name: _build_of(Path(record), watch)
            for name, record in found.pop("records").items()
            if name.partition("_")[0] in _TOLD_APART_BY_BUILD
        }
        return {**found, "executable": executable}

    found = session.remember(f"python 2 {name} {environment}", probe)
    version = ".".join(map(str, found["version"]))
    if tuple(found["version"]) < oldest:
        raise KilnError(f"{name} is not a working {wanted}: it is {version}", "Check MODELKILN_PYTHON.")
    return Interpreter(
        found["executable"],
        version,
        found["versions"],
        found["folders"],
        (*found["path"],),
        environment,
        found["builds"],
    )


def _build_of(record: Path, watch: Watch) -> str:
    """A hash of the hashes that the installer lists for a library's code. Empty if it left no list."""
    watch(record)
    if not record.is_file():
        return ""
    rows = record.read_text(errors="replace").splitlines()
    # Scripts and metadata differ between two installations of one wheel.
    code = [row for row in rows if ",sha256=" in row and not row.startswith("..") and ".dist-info/" not in row]
    return sha256_bytes("\n".join(sorted(row for row in code if "__pycache__" not in row)).encode())


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    environment = {
        "PATH": os.defpath,
        **{name: variables[name] for name in SEARCH_VARIABLES if variables.get(name)},
        # tinygrad calls brew on macOS, and brew needs a home.
        "HOME": variables.get("HOME") or os.path.expanduser("~").replace("~", "/"),
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        # Servers fork, which thread pools do not survive; and the job limit counts one core a job.
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    if "PYTHONPATH" in environment:
        folders = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(folder) for folder in folders if folder)
    return environment
