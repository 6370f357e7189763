"""The spelling of UOps. StarPilot's tree is not public, so its constructor is given here by its fields alone."""

from dataclasses import make_dataclass

from tinygrad import dtypes
from tinygrad.uop.ops import Ops, UOp

from modelkiln.backends.tinygrad.worker.bounded_wait import uops


def test_a_custom_carries_its_dtype_where_each_generation_looks_for_it(monkeypatch):
    one = UOp.const(1)
    node = uops.custom("!{0}", dtypes.bool, one)
    assert (node.dtype, node.src, node.arg, uops.custom_text(node)) == (dtypes.bool, (one,), "!{0}", "!{0}")

    monkeypatch.setattr(uops, "UOp", make_dataclass("UOp", ["op", "src", "arg", ("tag", object, None)]))
    node = uops.custom("!{0}", dtypes.bool, one)
    assert (node.op, node.src, node.arg, node.tag) == (Ops.CUSTOM, (one,), ("!{0}", dtypes.bool), None)
    assert uops.custom_text(node) == "!{0}" and uops.custom_text(one) is None


def test_nested_afters_are_all_removed():
    buffer = UOp.placeholder((2,), dtypes.uint64, 0)
    assert uops.without_afters(buffer.after(UOp.loop(0)).after(UOp.loop(1))) is buffer
