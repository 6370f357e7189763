import pytest

from modelkiln.base.paths import display_path
from modelkiln.pickles.diagnose import explain_load_failure
from tests.formats.samples import INSTALLED_TREE, STORED, copy_tree, edit

SAMPLE = STORED / "frames.pkl"
OPS, JIT, DEVICE = "uop/ops.py", "engine/jit.py", "device.py"
JIT_REDUCE = "(self.ret, self._linear, self.expected_names, self.expected_input_info)"

BREAKS = {
    "field added": (
        [(OPS, "  beam: int = 0\n", "  beam: int = 0\n  lanes: int = 1\n")],
        'KernelInfo has a new field "lanes"',
    ),
    "field removed": ([(OPS, "  beam: int = 0\n", "")], 'KernelInfo no longer has the field "beam"'),
    "slot added": (
        [
            ("tensor.py", '"is_param", "grad"', '"is_param", "grad", "ctx"'),
            ("tensor.py", "    self.grad:", "    self.ctx = None\n    self.grad:"),
        ],
        'Tensor has a new field "ctx"',
    ),
    "slot removed": ([("tensor.py", '"is_param", "grad"', '"grad"')], 'Tensor no longer has the field "is_param"'),
    "argument added": (
        [(JIT, "  _linear: UOp\n", "  _linear: UOp\n  graphs: list\n")],
        "CapturedJit was pickled with 4 fields and now needs 5",
    ),
    "argument removed": (
        [(JIT, "  expected_names: list[int|str]\n", "")],
        "CapturedJit was pickled with 4 fields and now takes 3",
    ),
    "argument added with a default": (
        [
            (JIT, "per input\n", "per input\n  graphs: tuple = ()\n"),
            (JIT, JIT_REDUCE, JIT_REDUCE[:-1] + ", self.graphs)"),
        ],
        "CapturedJit was pickled with 4 fields and now has 5",
    ),
    "argument removed among defaults": (
        [
            (DEVICE, "self._buf, self.options, None, self.uop_refcount)", "self._buf, self.options, None)"),
            (DEVICE, "buf, self.uop_refcount)", "buf)"),
        ],
        "Buffer was pickled with 7 fields and now has 6 or 10",
    ),
    "dtype field added": (
        [("dtype.py", "  fmt: FmtStr|None\n", "  fmt: FmtStr|None\n  count: int = 1\n")],
        "DType was pickled with 4 fields and now has 5",
    ),
    "class became a function": (
        [(JIT, "class _TinyJit(", "def _TinyJit(fxn, captured=None): return Jit(fxn, captured)\nclass Jit(")],
        "_TinyJit was a class and is now a function",
    ),
    "class renamed": ([(OPS, "class ParamArg:", "class Parameter:")], "tinygrad.uop.ops.ParamArg is not in the tree"),
    "op inserted": (
        [("uop/__init__.py", "  BUFFER = auto()\n", "  BUFFER = auto(); IMAGE = auto()\n")],
        "Ops was renumbered (",
    ),
}

HARMLESS = {
    "comment and method": [(OPS, "  beam: int = 0\n", "  beam: int = 0  # width\n  def wide(self): return True\n")],
    "class variable": [(OPS, "  beam: int = 0\n", "  beam: int = 0\n  LIMIT: ClassVar[int] = 4\n")],
    "alias": [(JIT, "class _TinyJit(", "class Jit("), (JIT, "# overload signatures", "_TinyJit = Jit\n#")],
    "op appended": [("uop/__init__.py", "class GroupOp:", "  NEWEST = auto()\nclass GroupOp:")],
    "byte order mark": [("dtype.py", "", "\ufeff")],
}


def edited_tree(folder, edits):
    copy_tree(folder)
    for file, old, new in edits:
        edit(folder / "tinygrad" / file, old, new)
    return folder


@pytest.mark.parametrize("name", ["plain", "plain_protocol_3", "frames", "arena"])
def test_the_tree_that_wrote_a_pickle_suits_it(name):
    assert explain_load_failure(STORED / f"{name}.pkl", INSTALLED_TREE) is None


@pytest.mark.parametrize(("edits", "cause"), BREAKS.values(), ids=BREAKS)
def test_a_changed_class_is_named_in_one_line(tmp_path, edits, cause):
    line = str(explain_load_failure(SAMPLE, edited_tree(tmp_path, edits)))
    assert cause in line
    assert line.startswith(f"{display_path(SAMPLE)}: built for another tinygrad") and "\n" not in line


@pytest.mark.parametrize("edits", HARMLESS.values(), ids=HARMLESS)
def test_an_edit_that_keeps_the_pickled_form_passes(tmp_path, edits):
    assert explain_load_failure(SAMPLE, edited_tree(tmp_path, edits)) is None


def test_a_class_is_followed_to_the_module_it_moved_to(tmp_path):
    package = copy_tree(tmp_path) / "tinygrad"
    (package / "renderer/__init__.py").write_text("from .cost import Estimates\n")
    moved = package / "renderer/cost.py"
    moved.write_text("@dataclass(frozen=True)\nclass Estimates:\n  ops: int\n  lds: int\n  mem: int\n")
    assert explain_load_failure(SAMPLE, tmp_path) is None
    edit(moved, "  lds: int\n", "")
    assert 'no longer has the field "lds"' in str(explain_load_failure(SAMPLE, tmp_path))


def test_damage_is_diagnosed_too(tmp_path):
    (tmp_path / "m.pkl").write_bytes(SAMPLE.read_bytes()[:-1])
    assert "lacks its last 1 bytes" in str(explain_load_failure(tmp_path / "m.pkl", INSTALLED_TREE))
    edit(copy_tree(tmp_path) / "tinygrad/dtype.py", "class AddrSpace", "<<<<<<< HEAD\nclass AddrSpace")
    assert "dtype.py: cannot be read as Python" in str(explain_load_failure(SAMPLE, tmp_path))
