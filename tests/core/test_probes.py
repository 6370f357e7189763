"""What a script asks of the file system, other than the contents of a file, is in the key."""

import dataclasses
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from modelkiln.backends.tinygrad.recipes.capture import CaptureRecipe
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.core.job import Job
from modelkiln.core.pipeline import build
from tests.support import need
from tests.toy import ToyRecipe, session_with, toy_recipe, toy_runtime
from tests.toy_task import Call

SCRIPT = """\
import glob, os, pathlib
HERE = pathlib.Path(__file__).parent
def write(arguments):
    pathlib.Path(arguments["artifact"]).write_text(str({}))
    return {{}}
"""


@dataclass(frozen=True, kw_only=True)
class Scripted(ToyRecipe):
    folder: Path

    def resolve(self, session):
        resolved = super().resolve(session)
        return dataclasses.replace(resolved, roots={**resolved.roots, "script": self.folder})

    def compile(self, resolved, work):
        task = Call("users_script", "write", {"artifact": str(work.artifact)})
        return work.run(Job(toy_runtime(self.tree, work.session), task, import_roots={"script": self.folder}))


@pytest.fixture
def scripted(tmp_path):
    """Builds what an expression gives. The artifact lies beside the script, in a folder that is a link."""
    toy = toy_recipe(tmp_path)
    with session_with(tmp_path / "cache") as session:

        def result(expression):
            for version in ("deep/v1", "deep/v2"):
                (tmp_path / version / "data").mkdir(parents=True, exist_ok=True)
                (tmp_path / version / "users_script.py").write_text(SCRIPT.format(expression))
                (tmp_path / version / "name").write_text(version)
            if not (folder := tmp_path / "my [link]").exists():
                folder.symlink_to("deep/v1")
            recipe = Scripted(output=folder / "out.txt", tree=toy.tree, source=toy.source, folder=folder)
            build(recipe, session)
            assert build(recipe, session).how == "up to date"
            return recipe.output.read_text()

        yield result


@pytest.mark.parametrize(
    "expression",
    [
        "(HERE / 'data/new.json').exists()",
        "os.path.isfile(HERE / 'data/new.json')",
        "os.access(HERE / 'data/new.json', os.R_OK)",
        "any(HERE.glob('data/*.json'))",
        "any(HERE.rglob('*.json')) and any(HERE.rglob('n*.json'))",
        "bool(glob.glob(glob.escape(str(HERE)) + '/*/*.json'))",
        "bool(os.listdir(HERE / 'data'))",
        "any('new.json' in files for _, _, files in os.walk(HERE))",
    ],
)
def test_a_file_that_appears_is_seen(tmp_path, scripted, expression):
    assert scripted(expression) == "False"
    (tmp_path / "deep/v1/data/new.json").touch()
    assert scripted(expression) == "True"


def test_a_link_that_leads_elsewhere_is_seen(tmp_path, scripted):
    expression = "(HERE.resolve() / 'name').read_text()"
    assert scripted(expression) == "deep/v1"
    (tmp_path / "my [link]").unlink()
    (tmp_path / "my [link]").symlink_to("deep/v2")
    assert scripted(expression) == "deep/v2"


def test_a_data_file_in_a_system_folder_is_seen(scripted):
    need(Path("/dev/shm").is_dir(), "there is no /dev/shm")
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        for text in ("1", "2"):
            Path(file.name).write_text(text)
            assert scripted(f"open({file.name!r}).read()") == text


def test_the_order_of_arguments_is_in_the_key():
    def facts(**keywords):
        paths = {"output": Path("m.pkl"), "script": Path("s.py")}
        return CaptureRecipe(**paths, target=Target("cpu"), keywords=keywords).portable_facts()

    assert facts(gains=[{"road": 1, "wide": 2}]) != facts(gains=[{"wide": 2, "road": 1}])
    assert facts(a=1, b=2) != facts(b=2, a=1)
