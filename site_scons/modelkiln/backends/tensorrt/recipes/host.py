"""The machine that builds or checks a plan: its interpreter, library overlay, TensorRT and GPU."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from modelkiln.backends.tensorrt.recipes import jobs
from modelkiln.backends.tensorrt.runtime.packages import TF32_OVERRIDE
from modelkiln.backends.tensorrt.runtime.plugins import code_sha256
from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes
from modelkiln.base.paths import display_path
from modelkiln.core.job import Job, Json, Result, Runtime, Task
from modelkiln.core.memo import Watch
from modelkiln.core.session import Session
from modelkiln.toolchain.interpreter import find_interpreter
from modelkiln.toolchain.programs import PROBE_SECONDS

_MODULES = ("tensorrt", "tensorrt.py", "tensorrt_rtx", "tensorrt_rtx.py", "tensorrt_lean", "tensorrt_lean.py")
# Jetson Orin has no later one.
_OLDEST_PYTHON = (3, 10)
_PASSED_ON = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
# Workers inherit no variable, but they have a home, where huggingface_hub would find a saved token.
_NO_HUB = {"HF_HUB_OFFLINE": "1", "HF_TOKEN_PATH": os.devnull, "TRANSFORMERS_OFFLINE": "1"}


class Host:
    def __init__(
        self, python: Path | str | None, overlay: Sequence[str], tf32_override: int | str | None, session: Session
    ) -> None:
        self._session = session
        self.environment = {} if tf32_override is None else {TF32_OVERRIDE: str(tf32_override)}
        self.interpreter = find_interpreter(python, session, _OLDEST_PYTHON)
        self._sites = [Path(folder) for folder in self.interpreter.path if folder.endswith("-packages")]
        self._overlay = {
            name: next((site / name for site in self._sites or [Path(os.devnull)] if (site / name).is_dir()), None)
            for name in overlay
        }

    def check_overlay(self) -> None:
        if missing := [name for name, folder in self._overlay.items() if folder is None]:
            sites = " or ".join(map(display_path, self._sites)) or "site-packages"
            raise KilnError(
                f"the library overlay names folders that do not exist, or not under {sites}: {', '.join(missing)}",
                "Install the packages that hold them",
            )

    def runtime(self, links: Path | None = None) -> Runtime:
        """The worker's runtime. Each job gets a new process, so no CUDA state or plugin passes between jobs."""
        variables = self._session.variables
        environment = {**self.interpreter.environment, **_NO_HUB, **self.environment}
        environment |= {name: variables[name] for name in _PASSED_ON if name in variables}
        if folders := [*filter(None, [*self._overlay.values(), environment.get("LD_LIBRARY_PATH"), links])]:
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, folders))
        return Runtime(self.interpreter.executable, environment)

    def tensorrt(self, package: str | None, loads_only: bool = False) -> jobs.Installation:
        runtime = self.runtime()

        def probe(watch: Watch) -> Json:
            searched = runtime.environment.get("LD_LIBRARY_PATH", "").split(os.pathsep)
            for place in filter(None, [*map(str, self._sites), *searched, "/etc/ld.so.cache"]):
                watch(place)
            # The project's own folder may be on the path, and that changes with every build.
            for place, name in itertools.product(self.interpreter.path, _MODULES):
                watch(Path(place, name))
            found = self._ask(jobs.FindTensorRT(package, loads_only))
            for path in (found.module, *found.libraries):
                watch(path)
            return vars(found)

        return jobs.Installation(**self._session.remember(f"tensorrt {package} {loads_only} {runtime}", probe))

    def gpu(self) -> Json:
        """The GPU's description under "gpu", or None there and the cause under "reason"."""

        def probe(watch: Watch) -> Json:
            watch(None)  # a card can be swapped with no file changing
            return dict(zip(("gpu", "reason"), self._ask(jobs.FindGpu()), strict=True))

        return self._session.remember(f"tensorrt gpu {self.runtime()}", probe)

    def overlay_facts(self) -> dict[str, str]:
        facts = {}
        for number, (name, folder) in enumerate(self._overlay.items()):
            libraries = sorted(folder.glob("*.so*")) if folder else []
            contents = [(library.name, self._session.memo.sha256(library)) for library in libraries]
            label = "(absolute)" if os.path.isabs(name) else name  # a key holds no absolute path
            facts[f"library overlay {number}"] = f"{label} {sha256_bytes(ascii(contents).encode())}"
        return facts

    def module_sha256(self, name: str) -> str:
        """Hash all the code in a module's top-level package, since an edit changes no version number."""

        def probe(watch: Watch) -> Json:
            for place in self.interpreter.path:
                watch(place)
            return {"places": self._ask(jobs.FindModule(name))}

        places = self._session.remember(f"plugin module {name} {self.runtime()}", probe)["places"]
        return code_sha256(places, self._session.memo.sha256)

    def _ask(self, task: Task[Result]) -> Result:
        return self._session.run(Job(self.runtime(), task, memory=0, timeout=PROBE_SECONDS))
