"""Lets several captures use one buffer for each weight that they have in common."""

import hashlib
import weakref
from typing import Any

from tinygrad.nn.state import get_parameters

from modelkiln.backends.tinygrad.internals.buffers import bytes_in


class SharedWeights:
    def __init__(self) -> None:
        self._by_contents: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()

    def share(self, capture: Any) -> None:
        """The capture must keep no state and hold no scratch, so that only its weights and its result are allocated."""
        results = {id(tensor.uop.base.buffer.base) for tensor in get_parameters(capture.ret)}

        def shared(buffer: Any) -> Any:
            if buffer is None or buffer.base is not buffer or not buffer.is_allocated() or id(buffer) in results:
                return buffer
            key = buffer.device, buffer.dtype, buffer.options, hashlib.sha256(bytes_in(buffer)).digest()
            return self._by_contents.setdefault(key, buffer)

        if hasattr(capture, "input_replace"):
            # In April 2026 a GPU's graph keeps its scratch.
            for item in () if any(hasattr(each.prg, "jit_cache") for each in capture.jit_cache) else capture.jit_cache:
                item.bufs[:] = map(shared, item.bufs)
            return
        from tinygrad.uop.ops import buffers

        for node in getattr(capture, "_linear" if "_linear" in vars(capture) else "linear").toposort():
            if (kept := shared(own := buffers.get(node))) is not own:
                buffers[node] = kept.ref(1)
