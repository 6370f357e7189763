"""tinygrad trees other than the pinned one: PyPI's earlier releases, and edited copies."""

import re
import shutil
import tempfile
import textwrap

from tests.support import ROOT, copy_tree, need
from tools.fetch import fetch_wheel

WHEELS = {
    "0.11.0": "b901d98880f04ad9f796734a013151ba851dbb9a340f1a516099adcd6fd3b3e3",
    "0.12.0": "275c01961e0959579ba99c6ce1ed70a2c2f1a408ed8cfb5c4de8ad1355e66611",
    "0.13.0": "1aad37a742ac5f0bd26d811b9b799fbb08088eaa2e7279ff53b19b8c934a9f1c",
}
INTERNAL_NAMES = """
    Buffer CapturedJit KernelInfo Ops ProgramInfo Scheduler _buffer _linear _opened_devices _pool _prepare_jit_inputs
    all_tensors as_memoryview captured capturing copy_from custom_kernel engine ensure_allocated jit_lower
    lower_and_compile onnx_ops run_linear to_program to_program_cache to_program_key toposort unique_num uop
"""
# A new argument before a buffer's contents, in its constructor and in its pickles.
MOVED_ARGUMENTS = {
    "initial_value:bytes|": "pinned=0, initial_value:bytes|",
    "self.options, None,": "self.options, 0, None,",
    "self.options, buf,": "self.options, 0, buf,",
    "None, None, None, 0,": "None, None, 0, None, 0,",
}
# The later trees lack these names, or give them another meaning. The copy's own code goes on under the new name.
LATER_NAMES = {
    "CUSTOM": "INLINE",
    "CUSTOM_FUNCTION": "NATIVE",
    "HCQ_RUNTIME_DEV": "SUBMITTER_DEV",
    "aux": "hcq",
    **{
        name: f"{name}_2"
        for name in ("_as_buffer", "_buf", "_copyin", "_copyout", "lower_and_compile", "ref", "tag", "toposort")
    },
}
# For each file of the copy: the text to replace in it, and the code to add at its end.
LATER_EDITS = {
    "helpers.py": ({}, 'HCQ_RUNTIME_DEV = _DEV("HCQ_RUNTIME_DEV", "CPU:LLVM")'),
    "device.py": (
        {
            "uop_refcount=0, ": "",
            "= uop_refcount": "= 0",
            ", self.uop_refcount)": ")",
            "None, 0, self.base": "None, self.base",
        },
        """
        def _refuse(*_): raise NotImplementedError("this allocator copies through a queue")
        _refuse.__qualname__ = "Allocator._refuse"
        Allocator._copyin = Allocator._copyout = _refuse
        Buffer._buf = property(lambda buffer: mv_address(buffer._host_mv()))
        Buffer._host_mv = lambda buffer: buffer.allocator._as_buffer_2(buffer._buf_2)
        from tinygrad.helpers import mv_address
        """,
    ),
    "uop/__init__.py": ({"PYLITERAL = auto()": "PYLITERAL = auto(); ALLOC = auto()"}, ""),
    "uop/ops.py": (
        {
            "case Ops.BUFFER | Ops.PARAM:": "case Ops.BUFFER | Ops.PARAM | Ops.ALLOC:",
            "case Ops.BUFFER:": "case Ops.BUFFER | Ops.ALLOC:",
            "is Ops.BUFFER: return self.arg.device": "in (Ops.BUFFER, Ops.ALLOC): return self.arg.device",
            "return self.op in {Ops.BUFFER, Ops.PARAM}": "return self.op in {Ops.BUFFER, Ops.PARAM, Ops.ALLOC}",
        },
        "UOp.toposort = lambda node, gate=None, enter_calls=False: node.toposort_2(gate, enter_calls)",
    ),
    "tensor.py": (
        {},
        """
        _empty, _realize = Tensor.empty, Tensor.realize
        def _with_op(tensor, old, new):
          if (base := tensor.uop.base).op is old:
            tensor.uop = base.replace(op=new).reshape(tensor.shape)
          return tensor
        def _unbound(*shape, **options):
          tensor, caller = _empty(*shape, **options), sys._getframe(1).f_globals["__name__"]
          return tensor if caller.startswith("tinygrad") else _with_op(tensor, Ops.BUFFER, Ops.ALLOC)
        def _bound(*tensors, **options):
          return _realize(*(_with_op(tensor, Ops.ALLOC, Ops.BUFFER) for tensor in tensors), **options)
        Tensor.empty, Tensor.realize = staticmethod(_unbound), _bound
        """,
    ),
    # A stored call has its host program as its body, and the stores that link it in an AFTER.
    "engine/jit.py": (
        {
            "  _linear: UOp\n": "  _linear: UOp\n  _externs: tuple\n",
            "# (view, variables, dtype, device) per input": "\n  var_vals: dict",
            "self._linear, self.expected_names, self.expected_input_info": (
                "self._linear, self._externs, self.expected_names, self.expected_input_info, self.var_vals"
            ),
            "(ret, linear, names, expected_input_info)": "(ret, _stored(linear), (), names, expected_input_info, {})",
            "link_linear(self._linear)": "link_linear(_runnable(self._linear))",
        },
        """
        def _stored(linear):
          def stored(call):
            patches = [patch for argument in call.src[1:] if argument.op is Ops.AFTER for patch in argument.src[1:]]
            return call.replace(src=(call.src[0].src[0], *call.src[1:])).after(*patches)
          return linear.replace(src=tuple(stored(call) if call.arg.hcq else call for call in linear.src))
        def _runnable(linear):
          def runnable(call): return call.replace(src=(UOp.custom_function("hcq", call.src[0]), *call.src[1:]))
          calls = [entry.without_after for entry in linear.src]
          return linear.replace(src=tuple(runnable(call) if call.arg.hcq else call for call in calls))
        """,
    ),
    "codegen/compile.py": (
        {},
        """
        from tinygrad.engine.realize import lower_and_compile_2
        from tinygrad.helpers import DEV, HCQ_RUNTIME_DEV, Context
        def lower_and_compile(linear):
          def compiled(entry):
            with Context(DEV=(HCQ_RUNTIME_DEV if entry.without_after.arg.hcq else DEV).value):
              return lower_and_compile_2(entry)
          return linear.replace(src=tuple(map(compiled, linear.src)))
        """,
    ),
}


def release(version):
    if not (folder := ROOT / ".cache" / "tests" / WHEELS[version]).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        staged = tempfile.mkdtemp(dir=folder.parent)
        try:
            fetch_wheel({"version": version, "wheel_sha256": WHEELS[version]}, staged)
        except OSError as error:
            need(False, f"tinygrad {version} could not be downloaded: {error}")
        shutil.move(staged, folder)
    return folder


def rewritten(folder):
    """0.14 with its internals renamed, its engine, UOps and ONNX front end moved, and arguments in other places."""
    package = copy_tree(folder) / "tinygrad"
    device = (package / "device.py").read_text()
    for old, new in MOVED_ARGUMENTS.items():
        assert old in device
        device = device.replace(old, new)
    (package / "device.py").write_text(device)
    names = re.compile(rf"\b({'|'.join(INTERNAL_NAMES.split())})\b")
    for path in package.rglob("*.py"):
        if "autogen" not in path.parts:
            text = re.sub(r"(UOp\.|def )from_buffer", r"\1wrap", path.read_text())  # ctypes has one too
            path.write_text(names.sub(r"\1_2", text))
    for name in ("engine", "uop"):
        (package / name).rename(package / f"{name}_2")
    (package / "nn/onnx.py").rename(package / "importer.py")
    return folder


def later(folder):
    """0.14, edited to show a caller what the newest tinygrad's source shows. A Buffer keeps its dtype."""
    package = copy_tree(folder) / "tinygrad"
    names = re.compile(rf"\b({'|'.join(LATER_NAMES)})\b")
    for path in package.rglob("*.py"):
        if "autogen" not in path.parts:
            text = names.sub(lambda name: LATER_NAMES[name[0]], path.read_text())
            path.write_text(text.replace("weakref.ref_2", "weakref.ref"))
    for name, (replacements, addition) in LATER_EDITS.items():
        text = (package / name).read_text() if (package / name).exists() else ""
        for old, new in replacements.items():
            assert old in text, old
            text = text.replace(old, new)
        (package / name).write_text(f"{text}\n{textwrap.dedent(addition)}\n")
    return folder


# Appended to tensor.py, it makes Tile wrong in the second of two columns:
# by one part in a million if the rows are not repeated, and tenfold if they are doubled.
SKEWED_TILE = """
_repeat = Tensor.repeat
def _skewed(x, *sizes):
  is_tile = sys._getframe(1).f_code.co_name == "tile"
  return _repeat(x + x * Tensor([0, [1e-6, 9][sizes[0][0] - 1]]) if is_tile else x, *sizes)
Tensor.repeat = _skewed
"""
