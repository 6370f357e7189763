"""Capture a function on any tinygrad tree, with what `import tinygrad` gives and no more."""

import contextlib
import functools
import gc
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Context, Device, Tensor, TinyJit

from modelkiln.backends.tinygrad.internals import contract, generation
from modelkiln.backends.tinygrad.internals.buffers import copy_in, to_array, to_tensor
from modelkiln.backends.tinygrad.internals.graphs import without_views_of
from modelkiln.backends.tinygrad.loader import move_counters
from modelkiln.base.files import sha256_bytes

# An older TinyJit does not look into a dict for its inputs, so each tensor of one gets a keyword of its own.
_FLATTEN = (
    "lambda jit, /, **inputs: jit(**{name if key is None else f'{name}[{key}]': tensor for name, value in "
    "inputs.items() for key, tensor in (value.items() if isinstance(value, dict) else [(None, value)])})"
)


class Reduced:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return self.function, self.arguments


def wrapped(source: str, jit: Any) -> Reduced:
    """Unpickles as the lambda in `source` with `jit` as its first argument, which needs no module of ours."""
    return Reduced(functools.partial, Reduced(eval, source, {}), jit)


def capture(function: Callable[..., Any], observe: Any = None, /, **inputs: Any) -> Any:
    """A captured TinyJit of a function that keeps no state. `inputs` are realized tensors, or dicts of them."""
    if contract.uses(contract.CAPTURE):
        from modelkiln.backends.tinygrad.internals import trace

        return trace.capture(function, observe, **inputs)
    return _by_running(function, inputs, keeps_state=False)


def capture_with_state(function: Callable[..., Any], inputs: Callable[[], dict[str, Any]]) -> Any:
    """The same for a function that may write to tensors of its own. They keep their first values."""
    if contract.uses(contract.CAPTURE):
        from modelkiln.backends.tinygrad.internals import trace

        trace.realize_lazy_state()
        return trace.capture(function, **inputs())
    with _restoring_tensors():
        return _by_running(function, inputs(), keeps_state=True)


def runs_twice() -> bool:
    """Whether `capture` calls its function twice, as a TinyJit usually does."""
    # Until April 2026 only a launch outside a GPU's graph searches for its group size.
    needs_first_run = os.environ.get("NOLOCALS", "0") != "0" and generation.has_records()
    return not contract.uses(contract.CAPTURE) and (needs_first_run or not contract.uses(contract.LINKING))


def _by_running(function: Callable[..., Any], inputs: dict[str, Any], keeps_state: bool) -> Any:
    nested = {name: list(value) for name, value in inputs.items() if isinstance(value, dict)}
    flattens = bool(nested) and not _looks_into_dicts()

    def from_flat(**flat: Any) -> Any:
        dicts = {name: {key: flat.pop(f"{name}[{key}]") for key in keys} for name, keys in nested.items()}
        return function(**flat, **dicts)

    # Pruning would run a kernel that reads no input just once, though it may advance a counter.
    jit = TinyJit(from_flat if flattens else function, prune=not keeps_state)
    call = functools.partial(eval(_FLATTEN), jit) if flattens else jit
    tensors = [each for value in inputs.values() for each in (value.values() if isinstance(value, dict) else [value])]
    is_single = not keeps_state and not runs_twice()
    # A CPU's kernels stay out of tinygrad's batches, so that they can be linked.
    settings = {"JIT": 2} if is_single and Device.DEFAULT == "CPU" else {}
    given = [tensor.uop for tensor in tensors if hasattr(tensor, "uop")]
    with without_views_of(given, is_pruned=not keeps_state), known_settings(**settings):
        if is_single:
            jit.cnt = 1
        else:
            call(**inputs)  # the first call only runs the function
        call(**inputs)
    return wrapped(_FLATTEN, jit) if flattens else jit


def drop_scratch(capture: Any) -> None:
    """Free the buffers that a capture's one run has filled, so that they are not stored. Its results keep theirs."""
    from tinygrad.nn.state import get_parameters

    if any(hasattr(item.prg, "jit_cache") for item in getattr(capture, "jit_cache", ())):
        return  # in April 2026 a GPU's graph is pickled, and needs its buffers as it loads
    results = [tensor.uop.base.buffer for tensor in get_parameters(capture.ret)]
    capture.free_intermediates()
    for buffer in results:
        copy_in(buffer.ensure_allocated(), memoryview(bytearray(buffer.nbytes)))


def _looks_into_dicts() -> bool:
    """Whether a TinyJit takes a dict's tensors for inputs. If it does, it refuses to get one of them twice."""

    def accepts(*tensors: Tensor) -> bool:
        try:
            return TinyJit(lambda **_: None)(given=dict(enumerate(tensors))) is None
        except Exception:  # each tree refuses with an exception of its own
            return False

    first, second = (to_tensor(np.zeros(4, np.float32)) for _ in range(2))
    return accepts(first, second) and not accepts(first, first)


@contextlib.contextmanager
def _restoring_tensors() -> Iterator[None]:
    """Give each tensor that exists now its present value again afterwards. The values wait on disk."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) is Tensor and _holds_data(each)]
    # A whole comes before its parts, which then need nothing.
    tensors.sort(key=lambda tensor: -tensor.numel())
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(index)) for index in range(len(tensors))]
        for tensor, file in zip(tensors, files, strict=True):
            file.write_bytes(to_array(tensor.realize()).tobytes())
        yield
        for tensor, file in zip(tensors, files, strict=True):
            if (now := to_array(tensor)).tobytes() != (before := file.read_bytes()):
                tensor.assign(to_tensor(np.frombuffer(before, now.dtype).reshape(now.shape), tensor.device)).realize()


def _holds_data(tensor: Any) -> bool:
    is_sized = all(isinstance(length, int) and length for length in tensor.shape)
    return is_sized and isinstance(tensor.device, str) and not tensor.device.startswith("DISK")


def number_buffers_from(seed: str) -> bool:
    """Start tinygrad's buffer numbers where `seed` decides, so that no two artifacts share one. False if that fails."""
    start = int(sha256_bytes(seed.encode())[:9], 16) << 26
    return move_counters(lambda _: start)


@contextlib.contextmanager
def known_settings(**settings: Any) -> Iterator[None]:
    """A `Context` of those settings that this tree has."""
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            with contextlib.suppress(KeyError):
                stack.enter_context(Context(**{name: value}))
        yield
