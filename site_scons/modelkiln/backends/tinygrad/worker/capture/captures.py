"""`modelkiln.Capture`: what a `TinygradCapture` script returns. Its methods run in workers."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.recipes.geometry import Nv12, Warp
from modelkiln.backends.tinygrad.recipes.jobs import ModelSpec
from modelkiln.backends.tinygrad.recipes.model_options import checked_constants, checked_shapes
from modelkiln.backends.tinygrad.worker.jits import watch
from modelkiln.base.errors import KilnError
from modelkiln.core.receipt import Check

Specs = Mapping[str, tuple[Any, ...]]


class Capture:
    """A function of tinygrad tensors, which takes them by keyword and returns a tensor, or a tuple or dict of them.

    `inputs` maps each name to `(shape, numpy dtype)` or `(shape, numpy dtype, device)`. `oracle` computes the same
    results from numpy arrays. `sample(generator)` gives check inputs where random ones would not suit.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Specs,
        *,
        oracle: Callable[..., Any] | None = None,
        sample: Callable[[Any], Mapping[str, Any]] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        self.function, self.oracle, self.sample, self.rtol, self.atol = function, oracle, sample, rtol, atol
        self.input_specs = {name: _full_spec(name, spec) for name, spec in inputs.items()}
        # The inputs and the uncaptured function's results, once it was checked with no oracle.
        self.checked_calls: list[tuple[Any, Any]] = []

    @staticmethod
    def warp(
        frame: Nv12,
        size: tuple[int, int],
        layout: str = "luma",
        *,
        border_fill: int | None = None,
        frames: int = 1,
        transform_device: str | None = None,
    ) -> "Capture":
        """A warp as `TinygradWarp` makes it, checked against numpy."""
        return _WarpCapture(Warp(frame, size, layout, border_fill, frames, transform_device))

    @staticmethod
    def onnx(
        path: str | os.PathLike[str],
        *,
        shapes: Mapping[str, Any] | None = None,
        constants: Mapping[str, Any] | None = None,
        sample: str | os.PathLike[str] | None = None,
        expected: str | os.PathLike[str] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> "Capture":
        """A model as `TinygradModel` makes it, checked against onnxruntime. It has `metadata` and `output_specs`."""
        precision = "float32" if os.environ.get("FLOAT16", "0") == "0" else "float16"
        options = (checked_shapes(shapes), checked_constants(constants))
        sample, expected = (Path(file) if file else None for file in (sample, expected))
        return _OnnxCapture(ModelSpec(Path(path), Path(path).name, *options, sample, expected, rtol, atol, precision))

    def trace(self) -> Any:
        from modelkiln.backends.tinygrad.internals.buffers import allocate
        from modelkiln.backends.tinygrad.internals.portable import capture_with_state

        specs = self.input_specs.items()
        return capture_with_state(self.function, lambda: {name: allocate(*spec) for name, spec in specs})

    def check(self, loaded: Any, name: str) -> list[Check]:
        """The checks that this kind of capture brings with it. With none, it is compared with its function."""
        return []


class _WarpCapture(Capture):
    def __init__(self, warp: Warp) -> None:
        from modelkiln.backends.tinygrad.worker.warp.compile import apply_warp, input_specs

        super().__init__(lambda input_frame, M_inv: apply_warp(warp, input_frame, M_inv), input_specs(warp))
        self._warp = warp

    def check(self, loaded: Any, name: str) -> list[Check]:
        from modelkiln.backends.tinygrad.worker.checks.warp import check_warp

        return [check_warp({"run": loaded, "input_specs": self.input_specs}, self._warp, name)]


class _OnnxCapture(Capture):
    """Called as a model pickle's `run` is. Its `function` is the model on tensors, for use in another capture."""

    def __init__(self, spec: ModelSpec) -> None:
        from modelkiln.backends.tinygrad.worker.model.program import Program

        self._spec, self._program = spec, Program(spec)
        super().__init__(self._compute, self._program.input_specs)
        if watch.current and not self._program.counts_of:  # the oracle's outputs are not padded
            from modelkiln.backends.tinygrad.worker.jits.models import WatchedModel

            watch.current.models.append(WatchedModel(self._program, spec))

    def _compute(self, /, **inputs: Any) -> Any:
        return (
            watch.current.call_model(self._program, self._program, inputs) if watch.current else self._program(inputs)
        )

    @property
    def metadata(self) -> dict[str, Any]:
        return self._program.metadata

    @property
    def output_specs(self) -> dict[str, Any]:
        return self._program.output_specs

    def trace(self) -> Any:
        from modelkiln.backends.tinygrad.worker.model.compile import capture_model

        return capture_model(self._program)[0]["run"]

    def check(self, loaded: Any, name: str) -> list[Check]:
        from modelkiln.backends.tinygrad.worker.checks.model import check_model

        model = {"run": loaded, "input_specs": self.input_specs, "output_specs": self.output_specs}
        model["metadata"] = self.metadata
        return [check_model({**model, "counts_of": self._program.counts_of}, self._spec, name)]


def _full_spec(name: str, spec: Any) -> tuple[tuple[int, ...], str, str]:
    import numpy as np
    from tinygrad import Device

    try:
        shape, dtype, device = (*spec, Device.DEFAULT) if len(spec) == 2 else spec
        return tuple(int(size) for size in shape), dtype if isinstance(dtype, str) else np.dtype(dtype).name, device
    except (TypeError, ValueError):
        raise KilnError(
            f'input "{name}" is {spec!r}', 'Give a shape and a dtype, such as ((1, 3), "float32").'
        ) from None
