"""`modelkiln.Session` and `modelkiln.run`: numpy in and out."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.backends.tinygrad.runtime.forking import LOADING, TINYGRAD
from modelkiln.backends.tinygrad.runtime.intact import Stamps
from modelkiln.backends.tinygrad.runtime.load import has_variants, is_callable_by_name, load_unguarded
from modelkiln.backends.tinygrad.runtime.threads import checked_threads
from modelkiln.base.errors import KilnError
from modelkiln.base.files import stamp

if TYPE_CHECKING:
    from modelkiln.backends.tinygrad.runtime.binding import Binding
    from modelkiln.backends.tinygrad.runtime.variants import Variants

MOST_LOADED = 8

_loaded: dict[tuple[str, bool], tuple["Binding | Variants", Stamps]] = {}


class Session:
    """A model or a warp that is loaded once and called on numpy arrays, from any thread.

    State starts as zeros, and stays on the device from call to call. `deadline` and `verify` are as for `load`.
    On a CPU a call uses up to `threads` threads: by default, one for each core that the caller may use.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        /,
        *,
        deadline: float | None = None,
        verify: bool = True,
        threads: int | None = None,
    ) -> None:
        self._threads = checked_threads(threads)
        self._binding, _ = _bind(Path(path), deadline, verify, carries_state=True)

    def run(self, /, **arrays: Any) -> dict[str, Any]:
        """Call it once, and return `{output name: array}`. A state input that is given replaces the carried one."""
        return self._binding.call(arrays, self._threads)

    __call__ = run

    @property
    def inputs(self) -> dict[str, tuple[tuple[int, ...], Any]]:
        """The shape and numpy dtype of each input, state included. With variants, those of the last call."""
        return _specs(self._binding)

    @property
    def variants(self) -> dict[str, dict[str, tuple[tuple[int, ...], Any]]]:
        """The `inputs` of each variant, by a name such as "batch=2". Empty for a model with none."""
        return {name: _specs(binding) for name, binding in getattr(self._binding, "bindings", {}).items()}

    @property
    def state(self) -> dict[str, Any]:
        """A copy of the state that the next call will get, by input name."""
        return self._binding.read_state()

    def reset(self) -> None:
        """Set the state to zeros."""
        self._binding.reset()


def run(path: str | os.PathLike[str], /, **arrays: Any) -> dict[str, Any]:
    """Call a model or a warp on numpy inputs, state included, and return `{output name: array}`.

    The file is loaded again when it changes. `verify=False` and `threads=` are as for `Session`, unless an input has
    that name.
    """
    binding = _current(os.fspath(path), arrays.get("verify") is not False)
    if "verify" in arrays:
        if "verify" in binding.inputs:
            binding = _current(os.fspath(path), True)
        elif isinstance(arrays["verify"], bool):
            del arrays["verify"]
    threads = None if "threads" in binding.inputs else checked_threads(arrays.pop("threads", None))
    return binding.call(arrays, threads)


def _specs(binding: "Binding | Variants") -> dict[str, tuple[tuple[int, ...], Any]]:
    return {name: (port.shape, port.dtype) for name, port in binding.inputs.items()}


def _current(path: str, verify: bool) -> "Binding | Variants":
    """The loaded artifact. Stamps hold the inode, so a relative path in another folder is another file."""
    if binding := _unchanged((path, verify)):
        return binding
    with LOADING:
        if binding := _unchanged((path, verify)):
            return binding
        _loaded.pop((path, verify), None)
        for oldest in list(_loaded)[: 1 - MOST_LOADED]:
            del _loaded[oldest]
        _loaded[path, verify] = found = _bind(Path(path), None, verify, carries_state=False)
        return found[0]


def _unchanged(name: tuple[str, bool]) -> "Binding | Variants | None":
    if (found := _loaded.get(name)) is None:
        return None
    for file, then in found[1].items():
        if stamp(file) != then:
            return None
    return found[0]


def _bind(path: Path, deadline: float | None, verify: bool, carries_state: bool) -> tuple["Binding | Variants", Stamps]:
    artifact, details, stamps = load_unguarded(path, deadline, verify)
    if not is_callable_by_name(artifact):
        raise KilnError(
            "this is neither a model nor a warp", "Use modelkiln.load, and call its captures yourself.", path
        )
    from modelkiln.backends.tinygrad.runtime.binding import Binding
    from modelkiln.backends.tinygrad.runtime.variants import Variants

    with TINYGRAD:
        return (Variants if has_variants(artifact) else Binding)(path, artifact, details, carries_state), stamps
