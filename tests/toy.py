"""A recipe whose compiler is a few lines, for tests that need hundreds of builds through the real core and workers."""

import os
import textwrap
from dataclasses import dataclass
from pathlib import Path

from modelkiln.app.variables import open_session
from modelkiln.core.job import Job, Runtime
from modelkiln.core.receipt import Check
from modelkiln.core.recipe import Recipe, Resolved
from modelkiln.toolchain.compiler_tree import find_tree
from modelkiln.toolchain.interpreter import find_interpreter
from tests.support import ROOT
from tests.toy_task import Call

TREE = {
    "__init__.py": """
        import os, pathlib
        from tinygrad import early

        def warm(arguments):
            pass

        def compile(arguments):
            from tinygrad import late
            here = pathlib.Path(__file__).resolve().parent
            optional = here / "optional.txt"
            try:
                optional = optional.read_text()
            except OSError:
                optional = "none"
            plugins = sorted(name for name in os.listdir(here / "plugins") if name.endswith(".py"))
            source = pathlib.Path(arguments["source"]).read_text()
            words = [early.MARK, late.MARK, (here / "table.txt").read_text(), optional, *plugins, source]
            exec(arguments["during"])
            pathlib.Path(arguments["artifact"]).write_text(" ".join([*words, arguments["option"]]))
            return {}

        def evaluate(arguments):
            exec(arguments["code"], scope := {"arguments": arguments})
            return {"value": scope.get("value")}
    """,
    "early.py": "MARK = 'early0000'\n",
    "late.py": "MARK = 'late0000'\n",
    "unread.py": "MARK = 'unread0000'\n",
    "table.txt": "table0000",
    "plugins/first.py": "",
}


def toy_tree(folder):
    for name, text in TREE.items():
        (path := folder / "tinygrad" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
    return folder


def session_with(cache, jobs=2, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MODELKILN_")}
    return open_session({**inherited, "MODELKILN_CACHE": str(cache), **variables}, jobs)


def toy_runtime(tree, session, **more):
    interpreter = find_interpreter(None, session)
    roots, packages = {"compiler": tree}, {"tinygrad": "compiler"}
    environment = {**interpreter.environment, "PYTHONPATH": str(ROOT)}
    return Runtime(interpreter.executable, environment, roots, packages, Call("tinygrad", "warm"), **more)


@dataclass(frozen=True, kw_only=True)
class ToyRecipe(Recipe):
    kind = backend = "toy"

    tree: Path
    source: Path
    option: str = "option0000"
    # Code that the compiler runs after it has read everything. It is in no key.
    during: str = ""

    def resolve(self, session):
        tree = find_tree(self.tree, find_interpreter(None, session), session)
        return Resolved({"option word": self.option, **tree.facts}, {"text": self.source}, {"compiler": self.tree})

    def compile(self, plan, work):
        paths = {"source": str(self.source), "artifact": str(work.artifact)}
        task = Call("tinygrad", "compile", {**paths, "option": self.option, "during": self.during})
        return work.run(Job(toy_runtime(self.tree, work.session), task))

    def verify(self, plan, work, details):
        return [Check("toy", "not run", "there is no oracle")]


def toy_recipe(folder, **changes):
    (folder / "source.txt").write_text("source0000")
    return ToyRecipe(output=folder / "out.txt", tree=toy_tree(folder / "tree"), source=folder / "source.txt", **changes)
