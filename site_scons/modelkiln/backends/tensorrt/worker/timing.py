"""Kernel timings, kept for each GPU and TensorRT version so that later builds skip the measuring."""

import contextlib
from typing import Any

from modelkiln.backends.tensorrt.runtime.api import Api
from modelkiln.base.blob_cache import BlobCache
from modelkiln.base.files import sha256_bytes
from modelkiln.base.locks import locked
from modelkiln.core.job import Json

SECTION = "timings"


class TimingCache:
    """TensorRT's timing cache. It attaches itself to `config`, and must outlive the build."""

    def __init__(self, api: Api, config: Any, gpu: Json, blob_cache: BlobCache) -> None:
        self._config, self._blob_cache = config, blob_cache
        self._name = f"{api} {gpu['name']} {gpu['capability']} CUDA {gpu['cuda']}"
        self._cache = self._stored()
        self.reused = self._cache is not None and bool(config.set_timing_cache(self._cache, False))
        if not self.reused:
            self._cache = api.require(config.create_timing_cache(b""), "cannot make a timing cache")
            api.require(config.set_timing_cache(self._cache, False), "cannot use a timing cache")

    def save(self) -> None:
        """Save the timings, merged with those of other builds. A failure does not affect the plan."""
        if self._blob_cache.folder is None:
            return
        lock = self._blob_cache.folder / "locks" / sha256_bytes(self._name.encode())
        with contextlib.suppress(OSError), locked(lock):
            if (latest := self._stored()) is not None:
                self._cache.combine(latest, False)
            self._blob_cache.put(SECTION, self._name, bytes(self._cache.serialize()))
            lock.unlink()

    def _stored(self) -> Any:
        serialized = self._blob_cache.get(SECTION, self._name)
        return self._config.create_timing_cache(serialized) if serialized else None
