"""Watch a script capture functions, pickle the captures and run ONNX files. It changes nothing that they compute."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.backends.tinygrad.internals.patches import wrap
from modelkiln.backends.tinygrad.internals.twins import keep_apart_from_copies
from modelkiln.base.errors import KilnError

if TYPE_CHECKING:
    from modelkiln.backends.tinygrad.worker.jits.functions import CapturedFunction
    from modelkiln.backends.tinygrad.worker.jits.models import WatchedModel


@dataclass
class Watch:
    """What the script did. The modules that import tinygrad are imported only once the script has done so."""

    # The files that an ONNX file may be a copy of.
    sources: list[Path] = field(default_factory=list)
    functions: list["CapturedFunction"] = field(default_factory=list)
    models: list["WatchedModel"] = field(default_factory=list)
    # Why some pickled functions cannot be checked, by their `inputs_text`.
    obstacles: dict[str, str] = field(default_factory=dict)
    has_pickled: bool = False
    # The captures whose functions could not be kept, with the reasons.
    _unwatched: list[tuple[Any, str]] = field(default_factory=list)
    _is_in_model: bool = False
    _is_observing: bool = False

    @property
    def observed_calls(self) -> int:
        return sum(len(use.observed) for model in self.models for use in model.uses.values())

    def install(self) -> "Watch":
        global current
        current = self
        wrap(
            {
                "_TinyJit.__call__": self._call_jit,
                "CapturedJit.__reduce__": self._pickle_capture,
                "OnnxRunner.__init__": self._open_model,
                "OnnxRunner.__call__": self._call_model,
            }
        )
        return self

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Compute each model apart from the function around it, and keep its inputs and outputs."""
        self._is_observing = True
        try:
            yield
        finally:
            self._is_observing = False

    def forget(self) -> None:
        """Let go of the script's objects, so that their finalizers can run."""
        self.functions, self.models, self._unwatched = [], [], []

    def note_state(self, capture: Any) -> None:
        """Take note of what a capture, or a copy of it from a pickle, holds now."""
        with self._never_failing(capture):
            originals = [each for each in self.functions if each.capture is capture]
            for other, why in () if originals else self._unwatched:
                if inputs_text(other) == inputs_text(capture):
                    self.obstacles[inputs_text(capture)] = why
            for function in originals or [each for each in self.functions if each.has_inputs_of(capture)]:
                function.note_state(capture)

    def _call_jit(self, plain: Callable[..., Any], jit: Any, /, *arguments: Any, **keywords: Any) -> Any:
        was_captured = jit.captured is not None
        result = plain(jit, *arguments, **keywords)
        if jit.captured is not None and not was_captured:
            from modelkiln.backends.tinygrad.worker.jits.functions import CapturedFunction

            try:
                self.functions.append(CapturedFunction(jit, arguments, keywords))
            except OSError:
                raise
            except Exception as error:
                self._unwatched.append((jit.captured, obstacle(error)))
        return result

    def _pickle_capture(self, plain: Callable[..., Any], capture: Any) -> Any:
        self.has_pickled = True
        self.note_state(capture)
        with self._never_failing(capture):
            keep_apart_from_copies(capture)
        return plain(capture)

    def _open_model(self, plain: Callable[..., Any], runner: Any, /, *arguments: Any, **keywords: Any) -> None:
        from modelkiln.backends.tinygrad.worker.jits.models import WatchedModel

        plain(runner, *arguments, **keywords)
        given = next(iter((*arguments, *keywords.values())), None)
        source = Path(os.path.abspath(given)) if isinstance(given, str | os.PathLike) else given
        self.models.append(WatchedModel(runner, source, self.sources))

    def _call_model(self, plain: Callable[..., Any], runner: Any, /, inputs: Any, *rest: Any, **keywords: Any) -> Any:
        from modelkiln.backends.tinygrad.worker.jits.models import WatchedModel

        def compute(given: Any) -> Any:
            self._is_in_model = True
            try:
                return plain(runner, given, *rest, **keywords)
            finally:
                self._is_in_model = False

        if self._is_in_model:  # a subgraph, which has a runner of its own
            return plain(runner, inputs, *rest, **keywords)
        if all(model.runner is not runner for model in self.models):
            self.models.append(WatchedModel(runner, None))
        return self.call_model(runner, compute, inputs)

    def call_model(self, runner: Any, compute: Callable[[Any], Any], inputs: Any) -> Any:
        for model in self.models:
            if model.runner is runner:
                return model.call(compute, inputs, self._is_observing)
        return compute(inputs)

    @contextlib.contextmanager
    def _never_failing(self, capture: Any) -> Iterator[None]:
        """The script must go on, even on a tree whose captures we cannot read. The receipt then says so."""
        try:
            yield
        except OSError:
            raise
        except Exception as error:
            self.obstacles[inputs_text(capture)] = obstacle(error)


# The one that is installed in this process.
current: Watch | None = None


def inputs_text(capture: Any) -> str:
    """A capture's inputs as text, or empty if unreadable. The fresh process matches captures to functions by them."""
    from modelkiln.backends.tinygrad.internals.signatures import Signature

    try:
        return repr(Signature(capture).inputs)
    except Exception:  # On a later tree, anything.
        return ""


def obstacle(error: Exception) -> str:
    """An error in a few words, for a receipt."""
    text = error.cause if isinstance(error, KilnError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())[:200]
