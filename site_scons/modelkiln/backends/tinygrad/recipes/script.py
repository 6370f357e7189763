"""The recipe of the files that any script writes."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.recipes.arguments import RecipeWithArguments
from modelkiln.backends.tinygrad.recipes.common import TinygradResolved
from modelkiln.backends.tinygrad.recipes.script_checks import OUTPUTS, beside_users_check, default_checks
from modelkiln.backends.tinygrad.recipes.user_code import UserCodeRecipe
from modelkiln.base import chunks
from modelkiln.base.documents import canonical, parse_object
from modelkiln.base.errors import CheckFailed, Crashed, KilnError
from modelkiln.base.files import sha256_file
from modelkiln.base.paths import display_path, stored_path, without_home
from modelkiln.base.quantities import checked_tolerance
from modelkiln.core import freshness
from modelkiln.core.job import Json, from_message, to_message
from modelkiln.core.key import Key
from modelkiln.core.outputs import restoring, staged_others
from modelkiln.core.receipt import WAIVED, Check, Receipt
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace
from modelkiln.pickles.scan import holds_capture

ROOT = "${ROOT}"
# In a receipt, these stand for the user's home folder and for an argument that names no file.
_HOME, _HIDDEN = "${HOME}", "${HIDDEN}"
# In the scratch folder: what the script's run tells its check.
_RUN = "script-run.json"
_FILES = re.compile(r"\$(\{)?(TARGET|SOURCE)(S(?:\[(\d+)\])?)?(?(1)\}|(?!\w))")


@dataclass(frozen=True, kw_only=True)
class ScriptRecipe(UserCodeRecipe, RecipeWithArguments):
    kind = "script"
    arguments_field = "arguments"

    # A file, or else a module as `python -m` takes it.
    script: Path | None = None
    module: str | None = None
    # These may hold $TARGET, ${TARGETS[n]}, ${SOURCES[n]} and ${ROOT}. The sources are the script, if any, and `files`.
    arguments: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    more_outputs: tuple[Path, ...] = ()
    # A Python file and a function in it, or an ONNX file and None.
    check: tuple[Path, str | None] | None = None
    checked: bool = True
    expected: tuple[Path, ...] = ()
    rtol: float | None = None
    atol: float | None = None
    # For a trial build in another folder: the outputs' paths as the script knows them. It changes no project file.
    stands_for: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.module is not None and not all(map(str.isidentifier, str(self.module).split("."))):
            raise KilnError(
                f"module is {self.module!r:.80}", "Give a name as for python -m, such as pkg.compile.", self.output
            )
        if not isinstance(self.checked, bool):
            raise KilnError(f"verify is {self.checked!r}", "Give True or False.", self.output)
        for name in ("rtol", "atol"):
            object.__setattr__(self, name, checked_tolerance(name, getattr(self, name)))
        # The checkout's path must stay out of the key.
        top = re.compile(rf"(?<![^=,:]){re.escape(str(self.folder))}(?=/|$)")
        object.__setattr__(self, "arguments", tuple(top.sub(ROOT, word) for word in self.arguments))
        if len(set(self.outputs)) < len(self.outputs):
            raise KilnError("one of its outputs is named twice", "Name each once.", self.output)
        if both := set(self.outputs) & {self.script, *self.files, *self.expected, *(self.check or ())}:
            raise KilnError("is both an output and a source", "Give the output another name.", both.pop())
        if self.target.bounded_wait is not None:
            fix = "Set MODELKILN_BOUNDED_WAIT=off for it; then use `modelkiln harden`, or load it with a deadline."
            raise KilnError("a script's outputs are opaque, so their waits cannot be bounded", fix, self.output)
        if self.check and self.check[1] is None and self.check[0].suffix.lower() != ".onnx":
            raise KilnError(f'check is "{self.check[0].name}"', "Give FILE.py:FUNCTION, or an ONNX file.", self.output)
        self.words()

    @property
    def other_outputs(self) -> tuple[Path, ...]:
        return self.more_outputs

    @property
    def outputs(self) -> tuple[Path, ...]:
        """The paths at which the script, and its check, know the outputs."""
        return self.stands_for or (self.output, *self.more_outputs)

    @property
    def name(self) -> str:
        return self.script.name if self.script else f"-m {self.module}"

    def words(self) -> list[str]:
        """The arguments with their paths filled in."""

        def named(match: re.Match[str]) -> list[str]:
            paths = self.outputs if match[2] == "TARGET" else [*filter(None, [self.script]), *self.files]
            if (number := int(match[4] or 0)) >= len(paths):
                cause = f"{match[0]} is past the last {match[2].lower()}"
                raise KilnError(cause, f"There are {len(paths)}, and they count from 0.", self.output)
            return [str(path) for path in (paths if match[3] == "S" else [paths[number]])]

        def expanded(word: str) -> list[str]:
            match = _FILES.fullmatch(word)
            return named(match) if match else [_FILES.sub(lambda each: " ".join(named(each)), word)]

        words = [word.replace(ROOT, str(self.folder)) for given in self.arguments for word in expanded(given)]
        return [word.replace(_HOME, str(Path.home())) for word in words] if self.stored_hashes else words

    def _argument_options(self) -> Mapping[str, Any]:
        return {"arguments": self.arguments}

    def _public_arguments(self) -> tuple[str, ...]:
        """The arguments that only name files, without which nothing could tell whether the outputs are stale."""

        def public(word: str) -> str:
            if _FILES.fullmatch(word.partition("=")[2] if word[:1] == "-" else word):
                return word
            path = self._path_in(replace(self, arguments=(word,)).words()[0])
            return (
                re.sub("^~|(?<==)~", _HOME, without_home(word)) if path in self.outputs or _is_a_file(path) else _HIDDEN
            )

        return tuple(map(public, self.arguments))

    def _path_in(self, word: str) -> Path:
        return Path(os.path.normpath(self.folder / (word.partition("=")[2] if word[:1] == "-" else word)))

    def options(self) -> Mapping[str, Any]:
        def names(paths: Sequence[Path]) -> list[str]:
            return [stored_path(path, self.folder) for path in paths]

        return {
            "script": self.name,
            **self.argument_hashes(),
            "outputs": names(self.outputs),
            "files": names(self.files),
            "check": self.check and f"{self.check[0].name}:{self.check[1] or ''}",
            "verify": None if self.checked else False,
            "rtol": self.rtol,
            "atol": self.atol,
        }

    def sources(self, session: Session) -> Mapping[str, Path]:
        """The files that are listed or named by an argument, which native code may read unseen."""
        if self.script:
            chunks.parts(self.script)
        found = {f"file {number}": path for number, path in enumerate(self.files, 1)}
        found |= {f"expected {number}": path for number, path in enumerate(self.expected, 1)}
        for number, word in enumerate(self.words(), 1):
            if (path := self._path_in(word)) not in (*self.outputs, *self.files) and _is_a_file(path):
                found[f"argument {number}"] = path
        if self.check:
            chunks.parts(self.check[0])
            found["check"] = self.check[0]
        # Python files count as read instead, by their code and not their comments.
        return {role: path for role, path in found.items() if path.suffix != ".py"}

    def import_roots(self) -> Mapping[str, Path]:
        return {"script": self.script.parent if self.script else self.folder, "project": self.folder}

    def compile(self, resolved: TinygradResolved, work: Workspace) -> Json:
        for path in self.more_outputs:
            path.parent.mkdir(parents=True, exist_ok=True)
        with self._keeping_output(work) as log:
            self._run(resolved, work, self._staged(work), log)
        return {"target": self.target.name, "device": self.target.device}

    def verify(self, resolved: TinygradResolved, work: Workspace, details: Json) -> Sequence[Check]:
        if not self.checked:
            return [Check(OUTPUTS, "not run", "the check was turned off", gap=WAIVED)]
        files, run = self._staged(work), jobs.ScriptRun()
        if (work.scratch / _RUN).exists():
            run = from_message(parse_object((work.scratch / _RUN).read_bytes(), _RUN))
        given = self._users_checks(resolved, work, files)
        default = default_checks(
            run, files, self.loader, lambda task: self._run_user_job(resolved, work, task), details
        )
        return beside_users_check(given, default)

    def recheck(self, receipt: Receipt, work: Workspace) -> Sequence[Check]:
        if not self.checked:
            return replace(self, checked=True).recheck(receipt, work)
        for path, copy, sha256 in zip(
            self.more_outputs, staged_others(self, work), receipt.details.get("other_outputs", ()), strict=True
        ):
            if chunks.joined_sha256(path, copy) != sha256:
                raise KilnError(f"{display_path(path)} is not the file that was made with it", "Build both again.")
        files = self._staged(work)
        if not self.loader and not any(map(_is_capture, files.staged)):
            return super().recheck(receipt, work)
        # Only the script has the uncaptured functions.
        self._require_same_code(receipt, resolved := self.resolve(work.session), work.session)
        again = replace(files, staged=[work.folder / f"again-{n}" for n, _ in enumerate(files.staged)])
        try:
            replace(self, stands_for=self.outputs)._run(resolved, work, again, None)
            checks = list(super().recheck(receipt, work))
        except (CheckFailed, Crashed) as error:
            if all(
                new.exists() and sha256_file(new) == sha256_file(old)
                for new, old in zip(again.staged, files.staged, strict=True)
            ):
                raise
            # That may be the script's doing, and says nothing sure of the published files.
            raise KilnError(f"on another run of {self.name}, {error.cause}", "Build it again.") from None
        # A build with no check left this name in the receipt.
        is_owed = any(c.name == OUTPUTS for c in receipt.checks) and all(c.name != OUTPUTS for c in checks)
        if is_owed and all(check.status == "passed" for check in checks):
            checks.append(Check(OUTPUTS, "passed", "by the default check"))
        return checks

    def _require_same_code(self, receipt: Receipt, resolved: TinygradResolved, session: Session) -> None:
        reads = {name: seen for name, seen in receipt.reads.items() if name.partition(" ")[0] in self.import_roots()}
        now = freshness.full_key(Key({}), resolved, reads, session, known=receipt)
        for name, value in now.facts.items():
            if name.endswith(".py") and receipt.key.facts.get(name) != value:
                cause = f"{name.partition(' ')[2]} has changed since the build, so it cannot check the artifact"
                raise KilnError(cause, "Build again.")

    def _run(self, resolved: TinygradResolved, work: Workspace, files: jobs.Staged, log: Path | None) -> None:
        inputs = list(dict.fromkeys([*self.files, *resolved.sources.values()]))
        checking = jobs.Checking(self.expected, self.rtol, self.atol) if self.checked else None
        program, is_trial = self.script or str(self.module), bool(self.stands_for)
        words = (whole := self.with_arguments(work.session)).words()
        settings = self.target.all_settings
        is_cached = settings.get("CCACHE") != "0" and settings.get("PORTABLE", "0") == "0"
        scope = self._kernel_scope(resolved.host) if is_cached else None
        task = jobs.RunAnyScript(program, words, self.folder, inputs, files, checking, is_trial, scope)
        # A trial holds no lock on the outputs, so a change to them may be a build's.
        with restoring(() if is_trial else self.outputs, work) as changed:
            run = whole._run_user_job(resolved, work, task, log)
        for path in changed:
            raise jobs.written_in_place(self.name, path)
        work.cost["kernels"] = dict(run.kernels)
        (work.scratch / _RUN).write_bytes(canonical(to_message(run)))

    def _users_checks(self, resolved: TinygradResolved, work: Workspace, files: jobs.Staged) -> list[Check]:
        if not self.check and not self.loader:
            return []
        file, function = self.check or (None, None)
        model, call = None, (file, function) if file and function else None
        if file and not function:
            precision = "float32" if self.target.all_settings.get("FLOAT16", "0") == "0" else "float16"
            model = jobs.ModelSpec(
                file, display_path(file), {}, {}, rtol=self.rtol, atol=self.atol, precision=precision
            )
        return self._run_user_job(resolved, work, jobs.CheckScript(self.folder, files, call, model, self.loader))

    def _staged(self, work: Workspace) -> jobs.Staged:
        return replace(super()._staged(work), outputs=self.outputs)


class TreeScriptRecipe(ScriptRecipe):
    """Runs a script that lies in the compiler tree, so all the code that it reads counts as the compiler's."""

    def import_roots(self) -> Mapping[str, Path]:
        return {}


def _is_a_file(path: Path) -> bool:
    return os.path.isfile(path) or os.path.isfile(f"{path}.chunkmanifest")


def _is_capture(path: Path) -> bool:
    try:
        return holds_capture(path)
    except KilnError:
        return False
