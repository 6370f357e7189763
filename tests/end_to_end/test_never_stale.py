"""After each of a random series of changes, `scons` must give the bytes that a clean build gives.

MODELKILN_TEST_SEEDS=1,2,3 tries more series.
"""

import os
import random
import shutil

import pytest

from tests.kit import obedient_tree, weights, write_model
from tests.support import SITE_SCONS, Project, any_clang, edit_in_place

# Real edits to tinygrad seldom change a small model's bytes. Here every kernel's name shows what the generator read.
NAMING = """
_plain_optimized = Scheduler.get_optimized_ast
def _named(self, name_override=None):
  import os
  from tinygrad.marks import late
  plugins = sorted(name[:-3] for name in os.listdir(os.path.dirname(late.HOME) + "/marks/plugins"))
  return _plain_optimized(self, "_".join(["k", "edit000", getenv("MARK", ""), late.MARK, *plugins]))
Scheduler.get_optimized_ast = _named
"""


class Checkout(Project):
    """A project with its own compiler tree, clang wrapper and copy of modelkiln. Each change alters the artifact."""

    def __init__(self, folder, cache, seed):
        super().__init__(folder, cache)
        self.random = random.Random(seed)
        self.numbers = iter(f"{number:03}" for number in self.random.sample(range(1, 1000), 100))
        shutil.copytree(SITE_SCONS, self / "site_scons", ignore=shutil.ignore_patterns("__pycache__"))
        self.package = obedient_tree(self / "tree", self / "orders.py") / "tinygrad"
        self.generator = self.package / "codegen/opt/postrange.py"
        self.generator.write_text(self.generator.read_text() + NAMING)
        self.write("tree/tinygrad/marks/__init__.py", "")
        self.write("tree/tinygrad/marks/late.py", self._module("late"))
        for name in ("a", "b"):
            self.write(f"tree/tinygrad/marks/plugins/{name}.py", "")
        self.write("clang", f'#!/bin/sh\nexec "{any_clang()}" "$@" -O2    -fomit-frame-pointer\n').chmod(0o755)
        self._replace(self.own_code, '"metadata": program.metadata,', '"metadata": program.metadata, "own": "own000",')
        write_model(self / "m.onnx", 0, "m.data", last="Sign")  # tinygrad must generate a kernel
        self.sconstruct('env.TinygradModel("m.pkl", "m.onnx", verify=False)')
        self.environment |= {"PYTHONPATH": None, "MODELKILN_COMPILER_TREE": "tree", "MODELKILN_CC": self / "clang"}

    @property
    def own_code(self):
        return self / "site_scons/modelkiln/backends/tinygrad/worker/model/compile.py"

    def edit_keeping_size_and_mtime(self):
        edit_in_place(self.generator, b"edit000", f"edit{next(self.numbers)}".encode())
        return "tinygrad/codegen/opt/postrange.py changed"

    def add(self):
        (plugin := self.package / f"marks/plugins/p{next(self.numbers)}.py").touch()
        return f"{plugin.name} added"

    def delete(self):
        (plugin := self._plugin()).unlink()
        return f"{plugin.name} removed"

    def rename(self):
        (plugin := self._plugin()).rename(plugin.with_name(f"p{next(self.numbers)}.py"))
        return f"{plugin.name} removed"

    def shadow_a_module(self):
        self.write("tree/tinygrad/marks/late/__init__.py", self._module(f"shadow{next(self.numbers)}"))
        return "tinygrad/marks/late/__init__.py added"

    def retarget_a_symlink(self):
        names = ("late/__init__.py", "late.py")
        link = next(path for name in names if (path := self.package / "marks" / name).exists())
        for target in ("first.py", "second.py"):
            if target == "second.py":
                self.scons()
            os.utime(self.write(target, self._module(f"link{next(self.numbers)}")), (0, 0))
            link.unlink()
            link.symlink_to(self / target)
        return f"{link.relative_to(self.package.parent)} changed"

    def change_a_flag(self):
        self.environment["MODELKILN_FLAGS"] = f"MARK={(mark := next(self.numbers))}"
        return f"MARK set to {mark}"

    def change_the_toolchain(self):
        # With AVX-512 each level gives this small model the same code, but a frame pointer always shows.
        level = self.random.choice([b"-O1", b"-Os"])
        edit_in_place(self / "clang", b"-O2    -fomit", level + b" -fno-omit")
        return "clang changed"

    def change_external_weights(self):
        edit_in_place(self / "m.data", (self / "m.data").read_bytes()[:64], self._weights())
        return "m.data changed"

    def change_our_compile_code(self):
        edit_in_place(self.own_code, b"own000", f"own{next(self.numbers)}".encode())
        return "modelkiln/backends/tinygrad/worker/model/compile.py changed"

    def change_a_source_during_its_compile(self):
        reason = self.change_external_weights()
        orders = f"with open('m.data', 'r+b') as data: data.write({self._weights()!r})\nos.remove('orders.py')"
        self.write("orders.py", orders)
        return reason

    def _plugin(self):
        return self.random.choice(sorted(self.package.glob("marks/plugins/*.py")))

    def _weights(self):
        return weights(int(next(self.numbers)))[0].tobytes()[:64]

    def _module(self, mark):
        return f"import tinygrad\nHOME, MARK = tinygrad.__file__, {mark!r}\n"

    def _replace(self, path, old, new):
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))


CHANGES = [change for name, change in vars(Checkout).items() if callable(change) and not name.startswith("_")]


@pytest.mark.slow
@pytest.mark.parametrize("seed", os.environ.get("MODELKILN_TEST_SEEDS", "1").split(","))
def test_the_incremental_build_equals_a_clean_one(tmp_path, new_cache, seed):
    checkout = Checkout(tmp_path, new_cache(), seed)
    checkout.scons()
    for change in checkout.random.sample(CHANGES, len(CHANGES)):
        reason = change(checkout)
        before = (checkout / "m.pkl").read_bytes()
        assert reason in checkout.scons().out, change.__name__
        assert not (checkout / "orders.py").exists()
        clean = checkout / change.__name__ / "m.pkl"
        fresh = {"MODELKILN_CACHE": new_cache(), "PYTHONPATH": "site_scons"}
        assert checkout.modelkiln("model", "m.onnx", clean, "--no-verify", env=fresh).compiled
        assert (checkout / "m.pkl").read_bytes() == clean.read_bytes(), change.__name__
        assert clean.read_bytes() != before, f"{change.__name__} changed nothing, so proves nothing"
    assert "is up to date" in checkout.scons().out
