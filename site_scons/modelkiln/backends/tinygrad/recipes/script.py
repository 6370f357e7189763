"""The recipe of the files that any script writes. To modelkiln they are opaque bytes."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.recipes.common import TinygradRecipe, TinygradResolved
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.job import MEGABYTE, Job, Json, Result, Task
from modelkiln.core.outputs import staged_others
from modelkiln.core.receipt import Check, Receipt
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace

ROOT = "${ROOT}"
_FILES = re.compile(r"\$(\{)?(TARGET|SOURCE)(S(?:\[(\d+)\])?)?(?(1)\}|(?!\w))")


@dataclass(frozen=True, kw_only=True)
class ScriptRecipe(TinygradRecipe):
    kind = "script"
    libraries = ("numpy", "onnx", "onnxruntime")

    script: Path
    # The top of the project, where the script runs.
    folder: Path
    # These may hold $TARGET, ${TARGETS[n]}, ${SOURCES[n]} and ${ROOT}. As in SCons, source 0 is the script.
    arguments: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    more_outputs: tuple[Path, ...] = ()
    # A Python file and a function in it, or an ONNX file and None.
    check: tuple[Path, str | None] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # The checkout's path must stay out of the key.
        top = re.compile(rf"(?<![^=,:]){re.escape(str(self.folder))}(?=/|$)")
        object.__setattr__(self, "arguments", tuple(top.sub(ROOT, word) for word in self.arguments))
        if len(set(self.outputs)) < len(self.outputs):
            raise KilnError("one of its outputs is named twice", "Name each once.", self.output)
        if both := set(self.outputs) & {self.script, *self.files, *(self.check or ())}:
            raise KilnError("is both an output and a source", "Give the output another name.", both.pop())
        if self.target.bounded_wait is not None:
            fix = "Set MODELKILN_BOUNDED_WAIT=off for it; then use `modelkiln harden`, or load it with a deadline."
            raise KilnError("a script's outputs are opaque, so their waits cannot be bounded", fix, self.output)
        if self.target.name in ("cpu-hcq", "qcom-ir3"):
            raise KilnError(f"a script cannot run on the {self.target.name} target", "Use another.", self.output)
        # As with a tree's own scripts, none of our compile code runs, so the tree is not probed for it.
        object.__setattr__(self, "target", replace(self.target, driver="scripts"))
        if self.check and self.check[1] is None and self.check[0].suffix.lower() != ".onnx":
            raise KilnError(f'check is "{self.check[0].name}"', "Give FILE.py:FUNCTION, or an ONNX file.", self.output)
        self.words()

    @property
    def other_outputs(self) -> tuple[Path, ...]:
        return self.more_outputs

    @property
    def outputs(self) -> tuple[Path, ...]:
        return (self.output, *self.more_outputs)

    def words(self) -> list[str]:
        """The arguments with their paths filled in."""

        def named(match: re.Match[str]) -> list[str]:
            paths = self.outputs if match[2] == "TARGET" else (self.script, *self.files)
            if (number := int(match[4] or 0)) >= len(paths):
                cause = f"{match[0]} is past the last {match[2].lower()}"
                raise KilnError(cause, f"They count from 0 to {len(paths) - 1}.", self.output)
            return [str(path) for path in (paths if match[3] == "S" else [paths[number]])]

        def expanded(word: str) -> list[str]:
            match = _FILES.fullmatch(word)
            return named(match) if match else [_FILES.sub(lambda each: " ".join(named(each)), word)]

        return [word.replace(ROOT, str(self.folder)) for given in self.arguments for word in expanded(given)]

    def options(self) -> Mapping[str, Any]:
        def names(paths: Sequence[Path]) -> list[str]:
            return [os.path.relpath(path, self.folder) for path in paths]

        return {
            "script": self.script.name,
            "arguments": self.arguments,
            "outputs": names(self.outputs),
            "files": names(self.files),
            "check": self.check and f"{self.check[0].name}:{self.check[1] or ''}",
        }

    def sources(self, session: Session) -> Mapping[str, Path]:
        """The files that are listed or named by an argument, which native code may read unseen."""
        chunks.parts(self.script)
        found = {f"file {number}": path for number, path in enumerate(self.files, 1)}
        for number, word in enumerate(self.words(), 1):
            path = Path(os.path.normpath(self.folder / (word.partition("=")[2] if word[:1] == "-" else word)))
            if path not in (*self.outputs, *self.files) and any(
                map(os.path.isfile, (f"{path}", f"{path}.chunkmanifest"))
            ):
                found[f"argument {number}"] = path
        if self.check:
            chunks.parts(self.check[0])
            found["check"] = self.check[0]
        # Python files count as read instead, by their code and not their comments.
        return {role: path for role, path in found.items() if path.suffix != ".py"}

    def import_roots(self) -> Mapping[str, Path]:
        return {"script": self.script.parent, "project": self.folder}

    def spec(self, session: Session) -> Any:
        return None

    def memory(self, session: Session) -> int:
        return 400 * MEGABYTE + 3 * sum(chunks.joined_size(path) for path in self.sources(session).values())

    def script_command(self, output: Path) -> NoReturn:
        raise KilnError("a script has its own command", "Use a version 2 package.")

    def compile(self, resolved: TinygradResolved, work: Workspace) -> Json:
        for path in self.more_outputs:
            path.parent.mkdir(parents=True, exist_ok=True)
        inputs = [*self.files, *resolved.sources.values()]
        task = jobs.RunAnyScript(self.script, self.words(), self.folder, inputs, self.outputs, self._staged(work))
        for stray in work.run(self._script_job(resolved, task)):
            work.session.report(
                f"{display_path(self.output)}: {self.script.name} also wrote {stray}, which is no output."
            )
        return {"target": self.target.name, "device": self.target.device}

    def verify(self, resolved: TinygradResolved, work: Workspace, details: Json) -> Sequence[Check]:
        unchecked = [] if self.check else [Check("outputs", "not run", "no check was given for the script's outputs")]
        if not self.check and not self.loader:
            return unchecked
        file, function = self.check or (None, None)
        precision = "float32" if self.target.all_settings.get("FLOAT16", "0") == "0" else "float16"
        model = jobs.ModelSpec(file, display_path(file), {}, {}, precision=precision) if file and not function else None
        call = (file, function) if file and function else None
        task = jobs.CheckScript(self.folder, self.outputs, self._staged(work), call, model, self.loader)
        return [*work.run(self._script_job(resolved, task)), *unchecked]

    def recheck(self, receipt: Receipt, work: Workspace) -> Sequence[Check]:
        for path, copy, sha256 in zip(
            self.more_outputs, staged_others(self, work), receipt.details.get("other_outputs", ()), strict=True
        ):
            if chunks.joined_sha256(path, copy) != sha256:
                raise KilnError(f"{display_path(path)} is not the file that was made with it", "Build both again.")
        return super().recheck(receipt, work)

    def _staged(self, work: Workspace) -> list[Path]:
        return [work.artifact, *staged_others(self, work)]

    def _script_job(self, resolved: TinygradResolved, task: Task[Result]) -> Job[Result]:
        # No warm server: scripts set variables before they import tinygrad.
        roots = {**self.import_roots(), "compiler": resolved.host.tree.folder}
        return Job(replace(resolved.host.runtime, preload=None), task, resolved.memory, self.device, roots)
