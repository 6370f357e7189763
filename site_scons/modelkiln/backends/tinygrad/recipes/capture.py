"""The recipe of a file that a user's script describes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.recipes.arguments import ARGUMENT_ORDER, RecipeWithArguments
from modelkiln.backends.tinygrad.recipes.common import TinygradRecipe, TinygradResolved
from modelkiln.base import chunks
from modelkiln.base.errors import KilnError
from modelkiln.core.job import MEGABYTE, Json
from modelkiln.core.receipt import Check
from modelkiln.core.session import Session
from modelkiln.core.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class CaptureRecipe(RecipeWithArguments):
    kind = "capture"
    libraries = ("numpy", "onnx", "onnxruntime")
    arguments_field = "keywords"

    script: Path
    function: str = "build"
    # Both become keyword arguments of the function.
    files: Mapping[str, Path] = field(default_factory=dict)
    keywords: Mapping[str, Any] = field(default_factory=dict)
    # Where the script's imports are looked for, after its own folder.
    import_paths: tuple[Path, ...] = ()
    # For the ONNX files that the script runs with tinygrad's OnnxRunner.
    expected: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target.runs_scripts:
            raise KilnError('a capture cannot be built with driver="scripts"', "Use the builtin driver.", self.output)
        try:
            json.dumps({**self.keywords}, sort_keys=True)
        except (TypeError, ValueError) as error:
            raise KilnError(
                f"its arguments must be plain data ({error})", "Pass files through files=.", self.output
            ) from None

    def options(self) -> Mapping[str, Any]:
        function = f"{self.script.name}:{self.function}"
        return {"script": function, "import_paths": len(self.import_paths), **self.argument_hashes()}

    def _public_arguments(self) -> dict[str, Any]:
        return {}

    def _argument_options(self) -> Mapping[str, Any]:
        arguments = {f"argument {name}": [value] for name, value in self.keywords.items()}
        # A key sorts what it holds, and a script can see the order.
        order = _order({**self.files, **self.keywords})
        return arguments | ({ARGUMENT_ORDER: order} if order else {})

    def sources(self, session: Session) -> Mapping[str, Path]:
        # The script is no source: like all that it imports, it counts as read, by its code and not its comments.
        chunks.parts(self.script)
        return {**self.files, **{f"expected {number}": path for number, path in enumerate(self.expected, 1)}}

    def import_roots(self) -> Mapping[str, Path]:
        imports = {f"import{n}": path for n, path in enumerate(self.import_paths, 1)}
        return {"script": self.script.parent, **imports, **super().import_roots()}

    def spec(self, session: Session) -> jobs.ScriptSpec:
        keywords = json.loads(json.dumps({**self.keywords}))
        return jobs.ScriptSpec(self.script, self.function, self.files, keywords, jobs.Checking(self.expected))

    def compile(self, resolved: TinygradResolved, work: Workspace) -> Json:
        whole = self.with_arguments(work.session)
        return TinygradRecipe.compile(whole, replace(resolved, spec=whole.spec(work.session)), work)

    def verify(self, resolved: TinygradResolved, work: Workspace, details: Json) -> Sequence[Check]:
        whole = self.with_arguments(work.session)
        return TinygradRecipe.verify(whole, replace(resolved, spec=whole.spec(work.session)), work, details)

    def memory(self, session: Session) -> int:
        return 300 * MEGABYTE + 2 * sum(chunks.joined_size(path) for path in self.files.values())


def _order(value: Any) -> list[Any]:
    """The keys of each dict in `value` that has more than one."""
    own = [list(map(str, value))] if isinstance(value, Mapping) and len(value) > 1 else []
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return own + [keys for item in items for keys in _order(item)]
