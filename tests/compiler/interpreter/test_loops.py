"""Loops that stay loops, each against onnxruntime."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import modelkiln
from tests.onnx_models import assert_right, floats, save

NUMBERS = {"zero": [0], "one": [1], "yes": True, "half": np.float32(0.5), "step": 1, "three": 3}

RECURRENCE = """(float[1,16] x) => (float[1,16] y) {
    y = Loop<body = b (int64 i, bool c, float[1,16] h) => (bool d, float[1,16] g) {
        d = Identity(c) m = MatMul(h, w) a = Add(m, x) g = Tanh(a)
    }>(steps, yes, x)
}"""

# A scan in both directions, a cache that grows, a sequence that is appended to, and a loop in a loop.
FIXED = """(float[9,4] x, float[4] h) => (float[4] last, float[4,9] rows, float[10,4] cache, float[9,4] listed,
                                          float[4] nested) {
    last, rows = Scan<num_scan_inputs=2, scan_input_directions=[0,1], scan_output_axes=[1], scan_output_directions=[1],
        body = b (float[4] s, float[4] p, float[4] q) => (float[4] t, float[4] r) {
            u = Mul(p, q) v = Add(s, u) t = Tanh(v) r = Sub(t, p)
        }>(h, x, x)
    start = Unsqueeze(h, zero) empty = SequenceEmpty<dtype=1>()
    cache, list = Loop<body = b (int64 i, bool c, float[n,4] k, seq(float[4]) l)
                             => (bool d, float[m,4] more, seq(float[4]) longer) {
        d = Identity(c) row = Gather(x, i) scores = MatMul(k, row) shares = Softmax(scores) mixed = MatMul(shares, k)
        new = Add(mixed, row) tall = Unsqueeze(new, zero) more = Concat<axis=0>(k, tall) longer = SequenceInsert(l, new)
    }>(nine, yes, start, empty)
    listed = ConcatFromSequence<axis=0, new_axis=1>(list)
    nested = Loop<body = b (int64 i, bool c, float[4] a) => (bool d, float[4] z) {
        d = Identity(c) row = Gather(x, i)
        z = Loop<body = b (int64 j, bool e, float[4] f) => (bool k, float[4] g) {
            k = Identity(e) s = Add(f, row) g = Sin(s)
        }>(three, yes, a)
    }>(nine, yes, h)
}"""

# A decoder that stops by itself, a live number of steps, and an index that leaves its table.
LIVE = """(float[4] x, int64 count) => (float[n,4] rows, float[4] walked) {
    last, rows = Loop<body = b (int64 i, bool c, float[4] h) => (bool d, float[4] g, float[4] r) {
        g = Mul(h, half) r = Abs(g) most = ReduceMax<keepdims=0>(r) d = Greater(most, half)
    }>(nine, yes, x)
    walked = Loop<body = b (int64 i, bool c, float[4] h) => (bool d, float[4] g) {
        d = Identity(c) row = Gather(table, i) s = Mul(h, half) g = Add(s, row)
    }>(count, yes, x)
}"""

# `while k < 9 and more`, as TorchScript writes it, and a live count with a cap and no first condition.
CAPPED = """(float[4] x, int64 count) => (float[n,4] rows, float[m,4] others) {
    last, k, rows = Loop<body = b (int64 i, bool c, float[4] h, int64 j) => (bool d, float[4] g, int64 l, float[4] r) {
        g = Mul(h, half) r = Abs(g) most = ReduceMax<keepdims=0>(r) l = Add(j, step) is_early = Less(l, nine)
        d = If(is_early) <then_branch = t () => (bool e) { e = Greater(most, half) },
                          else_branch = f () => (bool o) { o = Not(yes) }>
    }>("", yes, x, step)
    capped = Min(count, nine)
    final, others = Loop<body = b (int64 i, bool c, float[4] h) => (bool d, float[4] g, float[4] r) {
        g = Mul(h, half) r = Abs(g) most = ReduceMax<keepdims=0>(r) d = Greater(most, half)
    }>(capped, "", x)
}"""

CALLER = """#include <stdio.h>
#include "net.h"
int main(void) {
  float x[NET_X_SIZE], y[NET_Y_SIZE];
  if (fread(x, sizeof x, 1, stdin) != 1 || net_run(net_create(2), x, y)) return 1;
  return fwrite(y, sizeof y, 1, stdout) != 1;
}
"""


def recurrence(steps):
    return save(f"{steps}.onnx", RECURRENCE, w=floats(16, 16) / 16, steps=steps, **NUMBERS)


def test_the_file_does_not_grow_with_the_steps(cli):
    for steps in (50, 50_000):
        assert ", verified" in cli("model", recurrence(steps), f"{steps}.pkl").out
        assert_right(f"{steps}.pkl", f"{steps}.onnx", {"x": floats(1, 16)})
    assert Path("50000.pkl").stat().st_size < 1.05 * Path("50.pkl").stat().st_size

    cli("library", "50000.onnx", "net", "--no-verify")
    Path("main.c").write_text(CALLER)
    subprocess.run(["gcc", "main.c", "libnet.a", "-lm", "-pthread", "-o", "main"], check=True)
    assert (
        subprocess.check_output("./main", input=floats(1, 16).tobytes())
        == modelkiln.run("50000.pkl", x=floats(1, 16))["y"].tobytes()
    )


def test_a_long_loop_is_refused_where_it_would_be_unrolled(cli):
    error = cli("model", recurrence(50_000), "m.pkl", "--flags=NATIVE=0", fails=True).err
    assert "more than 2,048 steps" in error
    assert "export one step as a model with state=" in error


def test_scans_caches_sequences_and_nested_loops(cli):
    assert ", verified" in cli("model", save("m.onnx", FIXED, nine=9, **NUMBERS), "m.pkl").out
    assert_right("m.pkl", "m.onnx", {"x": floats(9, 4), "h": floats(4)})


def test_loops_that_end_by_their_inputs(cli):
    assert ", verified" in cli("model", save("m.onnx", LIVE, nine=9, table=floats(6, 4), **NUMBERS), "m.pkl").out
    for scale, count in ((0.1, 0), (8, 6), (1e6, 1), (3, -2)):
        assert_right("m.pkl", "m.onnx", {"x": floats(4) * np.float32(scale), "count": np.array(count)})
    with pytest.raises(modelkiln.KilnError, match="Gather"):
        modelkiln.run("m.pkl", x=floats(4), count=np.array(7))


def test_limits_as_exporters_write_them(cli):
    assert ", verified" in cli("model", save("m.onnx", CAPPED, nine=9, **NUMBERS), "m.pkl").out
    for scale, count in ((0.1, 5), (1e6, 3), (1e6, 50)):
        assert_right("m.pkl", "m.onnx", {"x": floats(4) * np.float32(scale), "count": np.array(count)})
