"""Read an artifact in any container into tinygrad's buffers."""

import contextlib
import importlib.util
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad import loader
from modelkiln.backends.tinygrad.internals import bare
from modelkiln.backends.tinygrad.internals.prepare import make_runnable
from modelkiln.backends.tinygrad.internals.twins import loading_apart
from modelkiln.backends.tinygrad.loader import (
    buffers_have_dtypes,
    compile_missing_binaries,
    skip_scripts_buffer_numbers,
)
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.pickles.layout import Layout, read_layout


def layout_of(path: Path) -> Layout:
    with chunks.open_joined(path) as stream:
        return read_layout(stream, chunks.joined_size(path), display_path(path))


def unpickle(path: Path, device: str | None, may_configure: bool = False) -> dict[Any, Any]:
    """Load an artifact. An arena goes to `device`, or with None to tinygrad's default."""
    return prepared(contents_of(path, device), path, may_configure)


def contents_of(path: Path, device: str | None = None) -> Any:
    """Whatever a pickle holds, in any container."""
    layout_of(path)  # says what is wrong with a damaged file
    try:
        with chunks.open_joined(path) as stream, loading_apart(), loader_errors(path):
            return loader.read_pickle(stream, device, _Unpickler)
    except KilnError:
        raise
    except Exception as error:
        raise load_failure(path, error) from None


def as_artifact(loaded: Any, path: Path) -> dict[Any, Any]:
    """`prepared`, for a script's pickle, which may hold anything. A list goes by its indices."""
    if isinstance(loaded, list | tuple):
        loaded = dict(enumerate(loaded))
    return prepared(loaded if isinstance(loaded, dict) or hasattr(loaded, "captured") else {"contents": loaded}, path)


def prepared(loaded: Any, path: Path, may_configure: bool = False) -> dict[Any, Any]:
    """What any loader made of a file, as a dict that is ready for its first call."""
    skip_scripts_buffer_numbers()
    if not isinstance(loaded := bare.adapted(loaded), dict):
        raise KilnError(
            f"holds a {type(loaded).__name__}, not an artifact's dict or a TinyJit", "Check the path.", path
        )
    compile_missing_binaries(loaded)
    make_runnable(loaded, display_path(path), may_configure)
    return loaded


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("tinygrad.device", "Buffer") or not buffers_have_dtypes():
            return super().find_class(module, name)
        from modelkiln.backends.tinygrad.internals.buffers import pickled_buffer

        return pickled_buffer


@contextlib.contextmanager
def loader_errors(path: Path) -> Iterator[None]:
    """Turn the self-contained loader's error into modelkiln's."""
    try:
        yield
    except loader.KilnError as error:
        raise KilnError(error.cause, error.fix, path) from None


def load_failure(path: Path, error: Exception) -> KilnError:
    from modelkiln.pickles.diagnose import explain_load_failure  # only now, or it would be in every key

    if (tree := tree_in_use()) is None:
        return KilnError("tinygrad is not installed", "Install it, or set MODELKILN_COMPILER_TREE.", path)
    cause = f"does not load ({type(error).__name__}: {' '.join(str(error).split())[:300]})"
    fix = "Check that this machine has the artifact's device and the tinygrad that built it."
    return explain_load_failure(path, tree) or KilnError(cause, fix, path)


def tree_in_use() -> Path | None:
    spec = importlib.util.find_spec("tinygrad")
    return Path(spec.origin).parent.parent if spec and spec.origin else None
