"""An ONNX file that a script runs, and the comparison of its calls with the oracle."""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Device, Tensor

from modelkiln.backends.tinygrad.internals.buffers import Array, dtype_name, numpy_dtype, to_array, to_tensor
from modelkiln.backends.tinygrad.recipes.jobs import Checking, ModelSpec
from modelkiln.backends.tinygrad.worker.jits.bindings import Bindings
from modelkiln.backends.tinygrad.worker.jits.calls import target_precision
from modelkiln.base import chunks
from modelkiln.base.errors import CheckFailed, KilnError
from modelkiln.base.files import stamp
from modelkiln.base.paths import display_path
from modelkiln.core.receipt import Check
from modelkiln.oracles.calls import Arrays
from modelkiln.oracles.samples import Sample
from modelkiln.workers.process import context

Compute = Callable[[Mapping[str, Any]], Mapping[str, Any]]
# For each input: its name, shape, type and device. A numpy array has no device.
Form = tuple[tuple[str, tuple[int, ...], str, str | None], ...]


@dataclass
class _Use:
    """The calls of a model with inputs of one form."""

    compute: Compute
    settings: Bindings
    observed: list[tuple[Arrays, Arrays]] = field(default_factory=list)


class WatchedModel:
    """`source` is the ONNX file, a tensor of its bytes, the spec of a model that modelkiln compiles, or unknown."""

    def __init__(self, runner: Any, source: Any, known_files: Sequence[Path] = ()) -> None:
        self.runner, self._source, self._known_files = runner, source, known_files
        self.uses: dict[Form, _Use] = {}
        if isinstance(source, Path):  # Scripts run temporary copies, which they delete or overwrite.
            self._stamp, self._opened = stamp(source), context.cleanup.enter_context(open(source, "rb"))  # noqa: SIM115
        self._spec: ModelSpec | None = source if isinstance(source, ModelSpec) else None

    def call(self, compute: Compute, inputs: Mapping[str, Any], is_observed: bool) -> Mapping[str, Any]:
        wanted = getattr(self.runner, "graph_inputs", inputs)
        form = tuple((name, *_described(inputs[name])) for name in sorted(inputs) if name in wanted)
        if form not in self.uses:
            self.uses[form] = _Use(compute, Bindings(None))
        if not is_observed:
            return compute(inputs)
        _realize(inputs.values())
        arrays = self._in_declared_types({name: _array(inputs[name]) for name, *_ in form})
        outputs = _run(compute, form, arrays)
        self.uses[form].observed.append((arrays, {name: _array(value) for name, value in outputs.items()}))
        return outputs

    @property
    def has_recording(self) -> bool:
        return isinstance(self._source, ModelSpec) and self._source.expected is not None

    @property
    def spec(self) -> ModelSpec:
        if self._spec is None:
            path = self._file()
            is_named = path is self._source or path in self._known_files
            name = display_path(path) if is_named else "the script's ONNX model"
            self._spec = ModelSpec(path, name, {}, {}, precision=target_precision())
        return self._spec

    def check(self, form: Form, checking: Checking) -> tuple[Check, bool]:
        """Compare the calls of one form with the oracle. Also says whether rounding needed a wider tolerance."""
        from modelkiln.backends.tinygrad.worker.checks.expectation import expectation
        from modelkiln.backends.tinygrad.worker.checks.model import compare_with_oracle, no_oracle, with_edges

        use, spec = self.uses[form], self.spec
        if not isinstance(self._source, ModelSpec):
            shapes = {name: shape for name, shape, *_ in form}
            spec = replace(spec, shapes=shapes, expected=_recording_of(spec, checking.expected), frontend="tinygrad")
            spec = replace(spec, rtol=checking.rtol, atol=checking.atol)
        name = Path(spec.display_name).name
        context.progress(f"comparing {name} with the oracle")
        finite = [inputs for inputs, _ in use.observed if all(map(_is_finite, inputs.values()))]
        live = {name: shape for name, shape, *_ in form}
        try:
            found = expectation(spec, live, {}, observed=[Sample("of the script", inputs) for inputs in finite])
        except KilnError:
            if spec.expected or not finite:
                raise
            found = expectation(spec, live, {})  # the oracle refuses what the function made of made-up inputs
        if not found.expected.has_outputs:
            return no_oracle(name, found.expected, name), True
        with use.settings.restored():
            actual = [_answer(use, form, each.outputs, each.inputs) for each in found.expected.calls]
        try:
            check, is_widened = compare_with_oracle(actual, found, spec, name, "the captured function")
            with use.settings.restored():
                run = functools.partial(_answer, use, form, found.expected.calls[0].outputs)
                check = with_edges(check, run, found, spec, may_differ=not isinstance(self._source, ModelSpec))
        except CheckFailed as error:
            fix = "Nothing was published. If the error is acceptable, give rtol= and atol= (--rtol, --atol)."
            raise CheckFailed(f"{spec.display_name}, as the script runs it: {error.cause}", fix) from None
        return check, is_widened

    def _in_declared_types(self, arrays: Arrays) -> Arrays:
        """Scripts pass float32 for float16, which the oracle does not take."""
        declared = getattr(self.runner, "graph_inputs", {})
        types = {name: numpy_dtype(dtype_name(declared[name].dtype)) for name in arrays if name in declared}
        with np.errstate(all="ignore"):
            return {name: array.astype(types.get(name, array.dtype)) for name, array in arrays.items()}

    def _file(self) -> Path:
        """A file that holds the model: the source of which the script's is a copy, if there is one."""
        if self._source is None:
            raise KilnError("its OnnxRunner is a copy, or comes from a pickle")
        copy = Path(tempfile.mkdtemp(dir=context.scratch), "model.onnx")
        if not isinstance(self._source, Path):
            copy.write_bytes(bytes(self._source.data()))
        elif stamp(self._source) == self._stamp:
            copy = self._source
        elif not self._stamp or os.fstat(self._opened.fileno()).st_mtime_ns != self._stamp[1]:
            raise KilnError("the script overwrote the ONNX file after it ran it")
        else:
            with open(copy, "wb") as file:
                shutil.copyfileobj(self._opened, file)
        twins = (path for path in self._known_files if chunks.joined_size(path) == os.path.getsize(copy))
        return copy if copy in self._known_files else next((p for p in twins if _has_bytes_of(p, copy)), copy)


def _has_bytes_of(source: Path, copy: Path) -> bool:
    return chunks.joined_sha256(source) == chunks.joined_sha256(copy)


def _recording_of(spec: ModelSpec, files: Sequence[Path]) -> Path | None:
    """The expected-outputs file that belongs to this model."""
    from modelkiln.oracles import recording

    digest = chunks.joined_sha256(spec.source) if files else ""
    for file in files:
        if recording.read(file).subject.files.get("onnx") == digest:
            return file
    if files:
        raise KilnError(
            f"none of the expected= files was recorded for {spec.display_name} as it is now", recording.RECORD_AGAIN
        )
    return None


def _answer(use: _Use, form: Form, like: Arrays, inputs: Arrays) -> Arrays:
    """What the script's runner gives, in the types of the oracle's outputs `like`."""
    outputs = next((after for before, after in use.observed if _is_same(before, inputs)), None)
    if outputs is None:
        outputs = {name: _array(value) for name, value in _run(use.compute, form, inputs).items()}
    with np.errstate(all="ignore"):
        return {name: array.astype(like.get(name, array).dtype) for name, array in outputs.items()}


def _run(compute: Compute, form: Form, arrays: Arrays) -> Mapping[str, Any]:
    typed = {name: arrays[name].astype(numpy_dtype(dtype)) for name, _, dtype, _ in form}
    outputs = compute({name: to_tensor(typed[name], device) if device else typed[name] for name, *_, device in form})
    _realize(outputs.values())
    return outputs


def _realize(values: Any) -> None:
    if tensors := [value for value in values if isinstance(value, Tensor)]:
        Tensor.realize(*tensors)


def _described(value: Any) -> tuple[tuple[int, ...], str, str | None]:
    if isinstance(value, Tensor):
        return tuple(value.shape), dtype_name(value.dtype), value.device or Device.DEFAULT
    return (value.shape, value.dtype.name, None) if isinstance(value, np.ndarray) else ((), "object", None)


def _array(value: Any) -> Array:
    return to_array(value) if isinstance(value, Tensor) else np.asarray(value)


def _is_same(first: Arrays, second: Arrays) -> bool:
    return all(np.array_equal(first[name], second[name]) for name in first)


def _is_finite(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())
