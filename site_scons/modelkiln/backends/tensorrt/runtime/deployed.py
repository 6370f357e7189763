"""Compare the machine that a plan was copied to with the plan's receipt."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from modelkiln.backends.tensorrt.runtime.packages import LEAN, RTX, TF32_OVERRIDE
from modelkiln.backends.tensorrt.runtime.plugins import Plugin, plugin_folders
from modelkiln.base import chunks
from modelkiln.base.blob_cache import BlobCache
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path, is_inside
from modelkiln.core.code_digest import code_digest
from modelkiln.core.job import Json
from modelkiln.core.receipt import Receipt

_AMPERE = 8


class Built:
    """What a plan's receipt says it needs."""

    def __init__(self, receipt: Receipt, plan: Path, sha256: Callable[[Path], str]) -> None:
        self._facts, self._folder, self._sha256 = receipt.key.facts, plan.parent, sha256
        self._reads, details = receipt.reads, receipt.details
        try:
            self.package, self._version, self._gpu = (details[name] for name in ("package", "version", "gpu"))
            self._settings = details["settings"]
            # The first release recorded no environment, and set the variable for every plan without TF32.
            implied = {} if self._settings["tf32"] else {TF32_OVERRIDE: "0"}
        except KeyError as missing:
            raise KilnError(f"its receipt is damaged (no {missing})", "Build the plan again") from None
        # TensorRT is reported to refuse a context where this differs from the build's.
        self.tf32_override: str | None = details.get("environment", implied).get(TF32_OVERRIDE)

    def check_tensorrt(self, package: str, version: str) -> None:
        compatible = self._settings["version_compatible"]
        if package == LEAN and not compatible:
            raise KilnError(
                f"will not load here: {LEAN} loads only version-compatible plans",
                "Build with version_compatible=True, or install tensorrt",
            )
        if not version_fits(version, self._version, compatible):
            loads_with = "that version or a later one" if compatible else "that version alone"
            raise KilnError(
                f"will not load here: it was built with {self.package} {self._version} and loads with {loads_with}, "
                f"but this machine has {version}",
                "Install that version, or build the plan here",
            )

    def check_gpu(self, gpu: Json) -> None:
        """Refuse a GPU that cannot load the plan. For tensorrt-rtx, the worker asks the library instead."""
        if self.package == RTX:
            return
        any_recent = self._settings["hardware_compatibility"] == "ampere_plus"
        if _numbers(gpu["capability"])[0] < _AMPERE if any_recent else gpu["capability"] != self._gpu["capability"]:
            built_for = "8.0 and later" if any_recent else f"{self._gpu['capability']} ({self._gpu['name']})"
            raise KilnError(
                f"will not load here: it was built for compute capability {built_for}, but this GPU is "
                f"{gpu['capability']} ({gpu['name']})",
                "Build the plan here",
            )

    def find(self, role: str, path: Path) -> Path | None:
        """Find an unchanged source, at its place in the build or beside the plan."""
        return next((place for place in (path, self._folder / path.name) if self._is_same(role, place)), None)

    def find_onnx(self, path: Path) -> tuple[Path | None, str]:
        """The model, or why there is none."""
        data = [role.removeprefix("source data ") for role in self._facts if role.startswith("source data ")]
        found = self.find("onnx", path)
        if found and all(self._is_same(f"data {name}", found.parent / name) for name in data):
            return found, ""
        what = f"{path.name} with its external data" if data else path.name
        return None, f"{what} is not here as it was at the build; put it beside the plan"

    def find_plugins(self, plugins: Sequence[Plugin], module_sha256: Callable[[str], str]) -> list[Plugin]:
        found: list[Plugin] = []
        for number, plugin in enumerate(plugins):
            if isinstance(plugin, str):
                if module_sha256(plugin) != self._facts.get(f"library plugin {plugin}"):
                    raise KilnError(
                        f"will not load here: the plugin {plugin} has changed since the build", "Install the build's"
                    )
                found.append(plugin)
            elif (place := self.find(f"plugin {number}", plugin)) is None:
                fault = "has changed since the build" if plugin.exists() else "is missing"
                raise KilnError(
                    f"will not load here: the plugin {display_path(plugin)} {fault}",
                    "Put the build's copy beside the plan",
                )
            else:
                self._require_same_neighbours(plugin, place, plugins)
                found.append(place)
        return found

    def neighbours(self, plugin: Path, plugins: Sequence[Plugin]) -> dict[str, str]:
        """The files that a Python plugin read in its folder: each one's path from there, and its name in the key."""
        if plugin.parent not in (folders := plugin_folders(plugins)):
            return {}
        tag = f"plugins{folders.index(plugin.parent) or ''} "
        hooks = {self._facts.get(f"source {role}") for role in ("config_hook", "loader")}
        read = [fact for fact, digest in self._reads.items() if fact.startswith(tag) and digest and digest not in hooks]
        return {fact.removeprefix(tag): fact for fact in read if is_inside(fact.removeprefix(tag))}

    def _require_same_neighbours(self, plugin: Path, place: Path, plugins: Sequence[Plugin]) -> None:
        """Refuse a changed file that the plugin read at the build.

        A missing file passes, as perhaps only the check read it. A plugin that needs it fails when it loads.
        """
        for name, fact in self.neighbours(plugin, plugins).items():
            if not (file := place.parent / name).is_file() or self._sha256(file) == self._reads[fact]:
                continue
            if file.suffix != ".py" or code_digest(file.read_bytes(), BlobCache(None)) != self._facts.get(fact):
                cause = f"will not load here: {display_path(file)}, which a plugin reads, has changed since the build"
                raise KilnError(cause, "Put the build's copy there")

    def _is_same(self, role: str, path: Path) -> bool:
        return chunks.exists(path) and self._sha256(path) == self._facts.get(f"source {role}")


def version_fits(here: str, built: str, is_version_compatible: bool) -> bool:
    """Whether TensorRT of the version `here` loads a plan that the version `built` made."""
    return _numbers(here) >= _numbers(built) if is_version_compatible else _numbers(here) == _numbers(built)


def _numbers(version: str) -> list[int]:
    """Parse a version. ".post1" is dropped: it marks a repackaged wheel of the same TensorRT."""
    return [int(number) for number in re.findall(r"\d+", version.partition(".post")[0])]
