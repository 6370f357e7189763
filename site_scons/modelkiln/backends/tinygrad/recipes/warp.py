"""The recipe of a warp."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

from modelkiln.backends.tinygrad.recipes.common import TinygradResolved
from modelkiln.backends.tinygrad.recipes.geometry import Nv12, Warp
from modelkiln.backends.tinygrad.recipes.tree_scripts import ScriptableRecipe
from modelkiln.base.errors import KilnError
from modelkiln.core.job import Json
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class WarpRecipe(ScriptableRecipe):
    kind = "warp"

    warp: Warp

    def __post_init__(self) -> None:
        super().__post_init__()
        devices = dict.fromkeys((self.target.device, "NPY", "CPU"))
        if self.warp.transform_device not in (None, *devices):
            raise KilnError(
                f'the matrix cannot lie on "{self.warp.transform_device}" for this target',
                f"Choose from {', '.join(devices)}.",
                self.output,
            )

    def options(self) -> Mapping[str, Any]:
        return {**vars(self.warp), "frame": astuple(self.warp.frame)}

    def spec(self, session: Session) -> Warp:
        return self.warp

    def compile(self, resolved: TinygradResolved, work: Workspace) -> Json:
        """The receipt says if the frame is a comma camera's, for the error that a plain frame then gets."""
        frame = self.warp.frame
        padded = Nv12.for_camera(frame.width, frame.height)
        camera = {"comma_camera": [frame.width, frame.height]} if frame in (padded, padded.planes_only()) else {}
        return super().compile(resolved, work) | camera

    def script_command(self, output: str, source: str) -> list[str]:
        warp = self.warp
        flags = {
            "--frame": ",".join(map(str, astuple(warp.frame))),
            "--warp-to": "x".join(map(str, warp.size)),
            "--layout": warp.layout,
            "--frames": warp.frames if warp.frames > 1 else None,
            "--border-fill": warp.border_fill,
            "--transform-device": warp.transform_device,
            "--output": output,
        }
        words = [str(word) for flag in flags.items() if flag[1] is not None for word in flag]
        return ["compile_warp.py", *words, *(["--retargetable"] if self.retargetable else [])]
