"""Never stale, over many more changes than real compiles could afford. The builds share one warm session."""

import dataclasses
import importlib.util
import os
import py_compile
import random
import shutil
import time

import pytest

from modelkiln.app.variables import open_session
from modelkiln.base.blob_cache import BlobCache
from modelkiln.base.errors import KilnError
from modelkiln.core import memo
from modelkiln.core.pipeline import build
from modelkiln.toolchain.compilers import find_clang
from modelkiln.toolchain.interpreter import find_interpreter
from tests.support import any_clang, edit_in_place
from tests.toy import session_with, toy_recipe


@pytest.fixture
def warm(tmp_path):
    with session_with(tmp_path / "cache") as session:
        yield session


def expected(recipe):
    """What the toy compiler must write, worked out from the files."""
    package = recipe.tree / "tinygrad"

    def mark(module):
        shadow = package / module / "__init__.py"
        return (shadow if shadow.exists() else package / f"{module}.py").read_text().split("'")[1]

    optional = (package / "optional.txt").read_text() if (package / "optional.txt").exists() else "none"
    plugins = sorted(path.name for path in package.glob("plugins/*.py"))
    words = [mark("early"), mark("late"), (package / "table.txt").read_text(), optional, *plugins]
    return " ".join([*words, recipe.source.read_text(), recipe.option])


def change(recipe, rng):
    """Values come from a small set, so earlier states return and the cache is tried too."""
    package, number = recipe.tree / "tinygrad", f"{rng.randrange(3):04}"
    module, plugin = rng.choice(["early", "late"]), package / "plugins" / f"p{number}.py"
    match rng.randrange(8):
        case 0:
            path = rng.choice([package / "early.py", package / "late.py", package / "table.txt", recipe.source])
            edit_in_place(path, path.read_bytes().partition(b"\n")[0].strip(b"'")[-4:], number.encode())
        case 1:
            plugin.unlink() if plugin.exists() else plugin.touch()
        case 2:
            for present in sorted(package.glob("plugins/*.py"))[:1]:
                present.replace(plugin)
        case 3 if (package / module).exists():
            shutil.rmtree(package / module)
        case 3:
            (package / module).mkdir()
            (package / module / "__init__.py").write_text(f"MARK = 'shadow{number}'\n")
        case 4:
            path = rng.choice([package / f"{module}.py", package / "table.txt", recipe.source])
            (elsewhere := recipe.tree.parent / f"{path.name}.{rng.random()}").write_bytes(path.read_bytes())
            edit_in_place(elsewhere, path.read_bytes().partition(b"\n")[0].strip(b"'")[-4:], number.encode())
            path.unlink()
            path.symlink_to(elsewhere)
        case 5:
            optional = package / "optional.txt"
            optional.unlink() if optional.exists() else optional.write_text(f"optional{number}")
        case 6:
            return dataclasses.replace(recipe, option=f"option{number}")
        case 7:
            time.sleep(0.03)  # long enough for the next build to remember stamps
    return recipe


@pytest.mark.parametrize("seed", [1, 2])
def test_random_changes_never_leave_a_stale_artifact(tmp_path, warm, seed):
    rng, recipe, ways = random.Random(seed), toy_recipe(tmp_path), set()
    for step in range(40):
        for _ in range(rng.randint(1, 2)):
            recipe = change(recipe, rng)
        time.sleep(rng.choice([0, 0.03]))
        ways.add(build(recipe, warm).how)
        assert recipe.output.read_text() == expected(recipe), step
    assert {"compiled", "up to date"} <= ways


def test_only_code_that_was_read_counts(tmp_path, warm):
    recipe = toy_recipe(tmp_path)
    assert build(recipe, warm).reasons == ("new",)
    edit_in_place(recipe.tree / "tinygrad/unread.py", b"0000", b"1111")
    (recipe.tree / "tinygrad/late.py").write_text('# a comment\n\nMARK   =   "late0000"\n')
    for name in ("README.md", "test_all.py", "tinygrad/NOTES.md", "tinygrad/.#late.py"):
        (recipe.tree / name).write_text("text")
    assert build(recipe, warm).how == "up to date"
    edit_in_place(recipe.tree / "tinygrad/late.py", b"0000", b"1111")
    assert build(recipe, warm).reasons == ("tinygrad/late.py changed",)
    edit_in_place(recipe.tree / "tinygrad/late.py", b"1111", b"0000")
    assert build(recipe, warm).how == "from the cache"


def test_bytecode_in_the_tree_is_not_trusted(tmp_path, warm):
    recipe = toy_recipe(tmp_path)
    py_compile.compile(late := recipe.tree / "tinygrad/late.py")
    edit_in_place(late, b"0000", b"1111")
    build(recipe, warm)
    assert "late1111" in recipe.output.read_text()


def test_a_linked_tree_is_traced_under_its_real_path_too(tmp_path, warm):
    recipe = toy_recipe(tmp_path)
    (tmp_path / "link").symlink_to(recipe.tree)
    recipe = dataclasses.replace(recipe, tree=tmp_path / "link")
    build(recipe, warm)
    edit_in_place(recipe.tree / "tinygrad/table.txt", b"0000", b"1111")
    assert build(recipe, warm).reasons == ("tinygrad/table.txt changed",)


def test_native_code_in_the_tree_counts(tmp_path, warm):
    recipe = toy_recipe(tmp_path)
    library = recipe.tree / "tinygrad/fast.so"
    shutil.copy(importlib.util.find_spec("numpy.random._common").origin, library)
    recipe = dataclasses.replace(recipe, during=f"import ctypes; ctypes.CDLL({str(library)!r})")
    build(recipe, warm)
    library.write_bytes(library.read_bytes() + b"\0")
    assert build(recipe, warm).reasons == ("tinygrad/fast.so changed",)


def test_a_source_inside_the_tree_is_keyed_by_role_alone(tmp_path, warm):
    recipe = toy_recipe(tmp_path)
    recipe = dataclasses.replace(recipe, source=recipe.source.rename(recipe.tree / "model.txt"))
    assert "model.txt" not in build(recipe, warm).receipt.key.text


@pytest.mark.parametrize("name", ["source.txt", "tree/tinygrad/late.py", "tree/tinygrad/table.txt"])
def test_an_edit_during_the_compile_is_built_and_the_old_result_not_cached_for_it(tmp_path, warm, name):
    edit = f"file = pathlib.Path({str(tmp_path / name)!r})\n"
    edit += "if '0000' in (text := file.read_text()): file.write_text(text.replace('0000', '1111'))"
    recipe = toy_recipe(tmp_path, during=edit)
    build(recipe, warm)
    assert recipe.output.read_text() == expected(recipe) and "1111" in expected(recipe)
    assert len(list(tmp_path.glob("cache/*/artifacts/[!.]*"))) == 1


def test_a_source_that_never_settles_is_an_error(tmp_path, warm):
    recipe = toy_recipe(tmp_path, during="open(arguments['source'], 'a').write('x')")
    with pytest.raises(KilnError, match="changed during each of 3 compiles"):
        build(recipe, warm)
    assert not recipe.output.exists()


def test_the_memo_keeps_no_answer_about_a_file_that_was_written_meanwhile(tmp_path):
    remembered, path, answers = memo.Memo(BlobCache(None), "test"), tmp_path / "file", iter(range(9))

    def write_late(watch):
        time.sleep(0.05)
        path.write_text("new")
        watch(path)
        return next(answers)

    assert [remembered.remember("name", write_late) for _ in range(2)] == [0, 1]


def test_a_flag_that_a_compiler_wrapper_takes_from_elsewhere_changes_its_fact(tmp_path):
    (wrapper := tmp_path / "cc").write_text(f'#!/bin/sh\nexec "{any_clang()}" $(cat "{tmp_path}/flags") "$@"\n')
    wrapper.chmod(0o755)
    facts = set()
    for flags in ("", "-ffast-math", ""):
        (tmp_path / "flags").write_text(flags)
        with open_session(
            {"PATH": os.environ["PATH"], "MODELKILN_CACHE": "off", "MODELKILN_CC": str(wrapper)}
        ) as session:
            facts.add(find_clang(find_interpreter(None, session), session).fact)
    assert len(facts) == 2


def test_another_build_of_one_numpy_version_changes_its_fact(tmp_path):
    (record := tmp_path / "numpy-9.9.dist-info/RECORD").parent.mkdir()
    facts = []
    for code, script in ("aa", "ab", "bb"):
        record.write_text(f"numpy/core.so,sha256={code},1\n../../bin/f2py,sha256={script},1\n")
        with open_session({"PYTHONPATH": str(tmp_path), "MODELKILN_CACHE": "off"}) as session:
            facts.append(find_interpreter(None, session).facts("numpy")["library numpy"])
    assert facts[0] == facts[1] != facts[2] and facts[0].startswith("9.9 ")
