"""The kernel cache inside a user's script: no kernel is generated twice, and none is stale."""

import shutil
import site
import textwrap
import venv

import numpy as np
import pytest

from modelkiln.backends.tinygrad.internals.traced_cache import _names_the_generator
from modelkiln.core.receipt import read_receipt
from tests.support import INSTALLED_TREE
from tests.trees import release

SCRIPT = """
    import sys, numpy
    from tinygrad import Tensor
    {patch}
    x = Tensor(numpy.load("x.npy"))
    open(sys.argv[1], "w").write(str([(x * 3).tolist(), (x + x.flip(0)).tolist(), x.max().item()]))
"""
SUBTRACTING = """
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.uop.ops import Ops
ClangRenderer.code_for_op[Ops.ADD] = lambda a, b, dtype: f"({a}{'-' if 'float' in dtype.name else '+'}{b})"
"""


def built(cli, folder, tree, values, *options, patch=""):
    """What the script wrote for these values, and how many kernels it generated."""
    np.save(folder / "x.npy", np.array(values, np.float32))
    (folder / "make.py").write_text(textwrap.dedent(SCRIPT).format(patch=patch))
    cli(
        "script",
        "--output",
        "out.txt",
        "--compiler-tree",
        tree,
        "--flags=DEV=CPU:CLANG",
        *options,
        "make.py",
        "out.txt",
    )
    return (folder / "out.txt").read_text(), read_receipt(folder / "out.txt").cost["kernels"]["generated"]


@pytest.mark.parametrize("version", ["0.12.0", "0.13.0", "installed"])
def test_new_data_generates_no_kernel_and_a_changed_generator_does(cli, tmp_path, version):
    source, tree = INSTALLED_TREE if version == "installed" else release(version), tmp_path / "tree"
    shutil.copytree(source / "tinygrad", tree / "tinygrad", ignore=shutil.ignore_patterns("__pycache__"))
    assert built(cli, tmp_path, tree, [1, 2]) == ("[[3.0, 6.0], [3.0, 3.0], 2.0]", 3)
    assert built(cli, tmp_path, tree, [1, 4]) == ("[[3.0, 12.0], [5.0, 5.0], 4.0]", 0)
    with open(tree / "tinygrad/renderer/cstyle.py", "a") as file:
        file.write(SUBTRACTING.splitlines()[-1])
    text, generated = built(cli, tmp_path, tree, [1, 4])
    assert generated == 3 and "5.0" not in text


@pytest.mark.slow
def test_a_patch_to_the_generator_gets_no_kernel_from_before_it(cli, tmp_path):
    """The key has an installed package's files only once the script has ended, long after its kernels."""
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    def adds(patch, in_package):
        (packages / "plugin.py").write_text(in_package)
        python = ("--python", tmp_path / "venv/bin/python")
        return "5.0" in built(cli, tmp_path, INSTALLED_TREE, [1, 4], *python, patch=f"import plugin\n{patch}")[0]

    switched = f"import os\nif os.path.exists('switch'):{textwrap.indent(SUBTRACTING, '  ')}"
    assert [adds("", ""), adds("", SUBTRACTING), adds(switched, "")] == [True, False, True]
    (tmp_path / "switch").touch()
    assert not adds(switched, "")


@pytest.mark.parametrize(
    ("source", "is_suspect"),
    [
        ("from tinygrad import (\n  Tensor,\n  renderer,\n)", True),
        ("import importlib\nimportlib.import_module('tinygrad.codegen')", True),
        ("Device['CPU'].renderer.has_local = False", True),
        ("from tinygrad.uop.ops import Ops, UOp", True),
        ("from tinygrad.uop.ops import Ops  # codegen is slow\r\nimport onnxruntime", False),
    ],
)
def test_what_counts_as_a_possible_patch(source, is_suspect):
    assert _names_the_generator(source.encode()) == is_suspect
