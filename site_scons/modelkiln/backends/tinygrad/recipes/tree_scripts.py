"""`driver="scripts"`: a model or a warp is built by a script recipe that runs the compiler tree's own script."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace

from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.recipes.common import TinygradRecipe, TinygradResolved
from modelkiln.base.errors import KilnError
from modelkiln.base.paths import display_path
from modelkiln.core.job import Job, Json
from modelkiln.core.workspace import Workspace

_USE_OURS = 'Use the builtin driver, not "scripts".'


@dataclass(frozen=True, kw_only=True)
class ScriptableRecipe(TinygradRecipe):
    """The base class of the recipes for which upstream tinygrad has a script."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_with_scripts({"abi": self.abi != "dict"})

    @abstractmethod
    def script_command(self, output: str, source: str) -> list[str]:
        """The name of a script in the tree's examples/openpilot, and its arguments."""

    def _refuse_with_scripts(self, options: Mapping[str, object]) -> None:
        if self.target.runs_scripts and (given := [name for name, value in options.items() if value]):
            raise KilnError(f"{self.script_command('', '')[0]} takes no {given[0]}", _USE_OURS, self.output)

    def _compile(self, resolved: TinygradResolved, work: Workspace) -> Json:
        if not self.target.runs_scripts:
            return super()._compile(resolved, work)
        from modelkiln.backends.tinygrad.recipes.script import TreeScriptRecipe

        name, *arguments = self.script_command("$TARGET", "${SOURCES[1]}")
        if not (script := resolved.host.tree.folder / "examples" / "openpilot" / name).is_file():
            raise KilnError(f'driver="scripts" needs {display_path(script)}, which is missing', _USE_OURS)
        TreeScriptRecipe(
            output=self.output,
            target=replace(self.target, bounded_wait=None),
            folder=work.scratch,  # the scripts put temporary files in the working directory
            script=script,
            arguments=tuple(arguments),
            files=tuple(filter(None, [resolved.sources.get("onnx")])),
            checked=False,
        ).compile(resolved, work)
        task = jobs.Describe(work.artifact, self.container, name)
        return work.run(Job(resolved.host.runtime, task, resolved.memory, self.device))
