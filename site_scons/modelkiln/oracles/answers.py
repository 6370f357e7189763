"""Keeps an oracle's answers in the cache, so that a build for another tree or target does not ask again.

A key is made of contents alone: the oracle's version, the model's files, the edited graph, and the inputs.
"""

import functools
import pickle
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

from modelkiln.base.chunks import joined_sha256, parts
from modelkiln.base.files import sha256_bytes, stamp
from modelkiln.onnx.arrays import Array
from modelkiln.onnx.graph import Model
from modelkiln.workers.process import context

SECTION = "oracle"
# A larger answer is kept only if it took a CPU second for each 64 MiB. Otherwise it is not worth its room.
_ALWAYS_KEPT, _BYTES_A_SECOND = 4 << 20, 64 << 20

T = TypeVar("T")


class Answers:
    """Those of one oracle on one graph. `graph` is empty if the oracle reads the file as it is."""

    def __init__(self, oracle: str, model: Model, path: Path, graph: bytes) -> None:
        self._cache, self._files = context.blob_cache, [path, *(path.parent / name for name in model.external_files)]
        if self._cache.folder:
            self._stamps = self._current_stamps()
            digests = map(_digest, self._files, self._stamps)
            self._subject = " ".join([oracle, np.__version__, sha256_bytes(graph), *digests])

    def to(self, question: str, inputs: Mapping[str, Array], ask: Callable[[], T]) -> T:
        if not self._cache.folder:
            return ask()
        name = " ".join([self._subject, question, *(f"{key!r} {_array_digest(inputs[key])}" for key in sorted(inputs))])
        if (stored := self._cache.get(SECTION, name)) is not None:
            known: T = pickle.loads(stored)
            return known
        started, answer = time.process_time(), ask()
        room = _ALWAYS_KEPT + _BYTES_A_SECOND * (time.process_time() - started)
        size = sum(getattr(each, "nbytes", 0) for each in answer.values()) if isinstance(answer, dict) else 0
        if size <= room and self._current_stamps() == self._stamps:
            self._cache.put(SECTION, name, pickle.dumps(answer))
        return answer

    def _current_stamps(self) -> list[str]:
        return [str([stamp(piece) for piece in parts(file)]) for file in self._files]


@functools.cache
def _digest(file: Path, _stamps: str) -> str:
    return joined_sha256(file)


def _array_digest(array: Array) -> str:
    return f"{array.dtype.name} {array.shape} {sha256_bytes(array.tobytes())}"
