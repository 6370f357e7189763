"""Turn a function of tensors into a captured TinyJit, tracing it once and running none of it.

TinyJit itself runs the function eagerly, traces it again and runs the result. That doubles the cost, advances any
state, and leaves scratch buffers allocated, which would then be stored.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

from tinygrad import Tensor, TinyJit
from tinygrad.engine import jit, realize
from tinygrad.nn.state import get_parameters
from tinygrad.tensor import all_tensors
from tinygrad.uop.ops import Ops, UOp, buffers

from modelkiln.backends.tinygrad.internals import cross_cpu, kernel_cache, patches
from modelkiln.backends.tinygrad.internals.constant_folding import TracedCall, needed_for, split_constants, touching
from modelkiln.backends.tinygrad.internals.graphs import without_views_of
from modelkiln.base.errors import KilnError

# A callback that gets two lists: the calls that run once at build time, and the calls that the capture keeps.
Observer = Callable[[list[TracedCall], list[TracedCall]], None]


def capture(function: Callable[..., Any], observe: Observer | None = None, /, **inputs: Any) -> Any:
    """Trace `function` into a TinyJit. `inputs` are allocated tensors, or dicts of them, with any contents."""
    input_buffers, _, names, input_info = jit._prepare_jit_inputs((), inputs)
    recorder = _Recorder(set(input_buffers))
    with recorder.recording(), without_views_of(input_buffers):
        result = function(**inputs)
        if outputs := get_parameters(result):
            Tensor.realize(*outputs)
    constant, live = split_constants(recorder.steps, recorder.varying)
    recorder.steps.clear()
    if observe:
        observe(constant, live)
    run_constants(constant)
    held = set(buffers) | {uop for output in outputs for uop in output.uop.toposort() if uop.op is Ops.BUFFER}
    linear = cross_cpu.lowered(lambda: jit.jit_lower(_linear(live), held, input_buffers))
    return type(TinyJit(function))(None, jit.CapturedJit(result, linear, names, input_info))


def realize_lazy_state() -> None:
    """Allocate the state that a script made lazily. Otherwise its initial value would be set again at each call."""
    tensors = [tensor for reference in list(all_tensors) if (tensor := reference()) is not None]
    storage = (Ops.AFTER, Ops.CONTIGUOUS, Ops.COPY)
    if lazy := [t for t in tensors if t.uop.base.op in storage and not str(t.device).startswith("DISK")]:
        Tensor.realize(*lazy)


def run_constants(steps: list[TracedCall]) -> None:
    """Run input-independent kernels now; their results become weights. Empties `steps` as it goes, to free memory."""
    if steps and kernel_cache.installed:
        kernel_cache.installed.get_ready(_linear(steps))
    steps.reverse()
    while steps:
        realize.run_linear(_linear([steps.pop()]))


def _linear(steps: list[TracedCall]) -> Any:
    return UOp(Ops.LINEAR, src=tuple(step.call for step in steps))


class _Recorder:
    def __init__(self, inputs: set[Any]) -> None:
        self.steps: list[TracedCall] = []
        # Inputs, and state: buffers that held data before a step wrote to them.
        self.varying = inputs

    def add_linear(self, linear: Any, variables: dict[str, int]) -> None:
        for call in linear.src:
            self.steps.append(step := TracedCall.of(call))
            self.varying |= {buffer for buffer in step.writes if buffer.realized is not None}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        read = Tensor._buffer
        realize.capturing.append(self)
        gc.disable()
        try:
            with patches.temporary("tinygrad.tensor:Tensor._buffer", lambda tensor: self._read_constant(tensor, read)):
                yield
        finally:
            gc.enable()
            realize.capturing.clear()

    def _read_constant(self, tensor: Any, read: Callable[[Any], Any]) -> Any:
        """Let Python read a constant tensor. Reading an input is refused, as its value would be frozen."""
        sources = {uop for uop in tensor.uop.toposort() if uop.op is Ops.BUFFER}
        if sources & touching(self.steps, self.varying)[1]:
            raise KilnError(
                "the function reads the value of an input in Python (item, tolist or numpy), which a capture would "
                "freeze",
                "Compute with tensors instead, or make that input a constant.",
            )
        needed, self.steps = needed_for(self.steps, sources)
        realize.capturing.clear()
        try:
            run_constants(needed)
            return read(tensor)
        finally:
            realize.capturing.append(self)
