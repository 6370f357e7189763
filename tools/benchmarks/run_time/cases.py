"""Build what each case compares: our artifacts first, then the plain script's and the peers."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmarks import subjects
from tools.benchmarks.sampling import Failed

_LEAVING = "_leaving"


@dataclass
class Entrant:
    # A key of contenders.KINDS or THREADED, and what it is given.
    kind: str
    subject: str | Path
    settings: dict[str, str] = field(default_factory=dict)
    # Whether the case goes on without this entrant, if the entrant cannot load or run its subject.
    optional: bool = False


@dataclass
class Case:
    inputs: dict[str, Any]
    entrants: dict[str, Entrant]
    # How closely their outputs must agree.
    tolerance: float = 1e-3
    # For a quantized model, in place of `tolerance`: the norm of the outputs' difference, over the output's norm.
    noise: float | None = None
    threads: int = 1
    # Whether the contenders load as soon as they start, beside those of other cases.
    starts_early: bool = False


class Cases:
    def __init__(self, target: str, folder: Path) -> None:
        self._target, self._folder, self._random = target, folder, np.random.default_rng(0)
        self._plain_settings = {**subjects.plain_settings(target), "NUM_CPU_THREADS": "1"}

    def makers(self) -> dict[str, Callable[[str], Case]]:
        warps = [name + suffix for suffix in ("", _LEAVING) for name in subjects.warps()]
        models = {"resnet18": self._resnet18, "minilm": self._minilm, "policy": self._policy}
        return {**dict.fromkeys(warps, self._warp), **models}

    def _warp(self, case: str) -> Case:
        warp = subjects.warps()[name := case.removesuffix(_LEAVING)]
        arguments = [*subjects.warp_arguments(warp), "--output"]
        entrants = {"modelkiln": self._ours(name, "warp", *arguments)}
        entrants["plain script"] = self._plain(name, "compile_warp.py", *arguments)
        if self._target == "cpu":
            entrants["OpenCV"] = Entrant("opencv", name)
        # The whole picture, a little turned and tilted, as a camera's calibration leaves it.
        fitted = np.diag([warp.frame.width / warp.size[0], warp.frame.height / warp.size[1], 1])
        matrix = fitted @ np.array([[0.98, 0.02, 3], [-0.02, 0.98, 5], [1e-5, 1e-5, 1]])
        if case != name:  # from a fifth further away, so that both ends of every line are outside
            matrix = matrix @ np.array([[1.2, 0, -0.1 * warp.size[0]], [0, 1.2, -0.1 * warp.size[1]], [0, 0, 1]])
        frames = self._random.integers(0, 256, (*warp.batch, warp.frame.size), np.uint8)
        return Case({"input_frame": frames, "M_inv": np.tile(matrix, (*warp.batch, 1, 1)).astype("f4")}, entrants)

    def _resnet18(self, name: str) -> Case:
        entrants = self._model(name, subjects.write_resnet18)
        if self._target == "cuda":
            entrants["PyTorch eager"] = Entrant("torch", subjects.resnet18_weights())
            entrants["PyTorch CUDA graph"] = Entrant("torch-graph", subjects.resnet18_weights())
        return Case({"image": self._random.standard_normal((1, 3, 224, 224), np.float32)}, entrants)

    def _minilm(self, name: str) -> Case:
        tokens = self._random.integers(1000, 30000, (1, subjects.TOKENS))
        inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
        return Case(inputs, self._model(name, subjects.write_minilm))

    def _policy(self, name: str) -> Case:
        subjects.write_policy(source := self._folder / f"{name}.onnx")
        ours = self._ours(name, "model", source)
        entrants = {"modelkiln": ours, "one kernel": Entrant("one-kernel", ours.subject, ours.settings)}
        return Case({"x": self._random.standard_normal((1, subjects.POLICY_WIDTHS[0]), np.float32)}, entrants)

    def _model(self, name: str, write: Callable[[Path], None]) -> dict[str, Entrant]:
        write(source := self._folder / f"{name}.onnx")
        tuning = subjects.TUNING / f"{name}.tuning"
        entrants = {"modelkiln": self._ours(name, "model", source)}
        entrants["modelkiln tuned"] = self._ours(f"{name}_tuned", "model", "--tuning", tuning, source)
        entrants["plain script"] = self._plain(name, "compile_onnx.py", source)
        return entrants | ({"onnxruntime": Entrant("onnxruntime", source)} if self._target == "cpu" else {})

    def _ours(self, name: str, command: str, *arguments: str | Path) -> Entrant:
        output = self._folder / f"{name}.pkl"
        self._run({}, "-m", "modelkiln", command, "--target", self._target, *arguments, output)
        return Entrant("pickle", output, self._plain_settings)

    def _plain(self, name: str, script: str, *arguments: str | Path) -> Entrant:
        output = self._folder / f"{name}_plain.pkl"
        if not output.exists():
            self._run(self._plain_settings, subjects.PLAIN / script, *arguments, output)
        return Entrant("pickle", output, self._plain_settings)

    def _run(self, settings: dict[str, str], *arguments: str | Path) -> None:
        environment = subjects.clean_environment() | settings
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        if done.returncode:
            raise Failed(f"the build failed: {done.stderr.strip()[-600:]}")
