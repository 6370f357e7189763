import io
import pickle
import pickletools
import random

import pytest

from modelkiln.base.errors import KilnError
from modelkiln.pickles import opcodes
from modelkiln.pickles.layout import read_layout
from modelkiln.pickles.scan import scan
from tests.formats.samples import STORED, frames


def layout_of(data):
    return read_layout(io.BytesIO(data), len(data), "m.pkl")


@pytest.mark.parametrize("container", ["plain", "frames", "arena"])
def test_stored_samples_are_recognised(container):
    data = (STORED / f"{container}.pkl").read_bytes()
    layout = layout_of(data)
    assert layout.container == container
    assert data[layout.opcodes_start : layout.opcodes_start + 2] == b"\x80\x05"
    assert data[layout.opcodes_end - 1 : layout.opcodes_end] == b"."
    assert layout.blob_start == (layout.opcodes_end if container == "arena" else 0)


def test_frames_give_each_buffer_in_order():
    contents = [b"first", b"", bytes(70_000)]
    data = frames([pickle.PickleBuffer(bytearray(content)) for content in contents])
    assert [data[start : start + length] for start, length in layout_of(data).buffers] == contents


@pytest.mark.parametrize("container", ["plain", "frames", "arena"])
def test_every_cut_is_noticed(container):
    data = (STORED / f"{container}.pkl").read_bytes()
    for length in {*range(24), *range(0, len(data), 97), *range(len(data) - 280, len(data), 4), len(data) - 1}:
        with pytest.raises(KilnError, match=r"^m\.pkl: .*(cut short|not a pickle)"):
            layout_of(data[:length])


def test_a_cut_last_buffer_says_how_much_is_missing():
    with pytest.raises(KilnError, match="buffer 3 of 3 lacks its last 5 bytes"):
        layout_of((STORED / "frames.pkl").read_bytes()[:-5])


@pytest.mark.parametrize("container", ["plain", "frames"])
def test_stray_bytes_at_the_end_are_noticed(container):
    with pytest.raises(KilnError, match="2 stray bytes"):
        layout_of((STORED / f"{container}.pkl").read_bytes() + b"\r\n")


def test_a_length_that_looks_like_a_pickle_header_is_still_a_length():
    data = next(data for n in range(1380, 1408) if (data := frames("x" * n)).startswith(b"\x80\x05"))
    assert layout_of(data).container == "frames"


def test_lfs_pointer():
    with pytest.raises(KilnError, match=r"Git LFS pointer.*git lfs pull"):
        layout_of(b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 5\n")


def test_weights_are_skipped_not_read():
    class Counting(io.BytesIO):
        total = 0

        def read(self, size):
            self.total += size
            return super().read(size)

    data = pickle.dumps({"a": bytes(20 << 20), "b": bytearray(20 << 20)}, protocol=5)
    stream = Counting(data)
    assert scan(stream, len(data), "m.pkl").keys == ("a", "b")
    assert stream.total < 1 << 20


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_the_walk_agrees_with_pickletools_across_many_windows(protocol):
    rng = random.Random(protocol)
    makers = [
        lambda: "é" * rng.randrange(700),
        lambda: rng.randrange(-(1 << 70), 1 << 70) >> rng.randrange(70),
        lambda: rng.randbytes(rng.randrange(300)),
        lambda: (rng.random(), None, {True}, frozenset([1]), slice(1, 2), {"k": []}),
    ]
    data = pickle.dumps([rng.choice(makers)() for _ in range(3000)], protocol)
    assert len(data) > 4 * opcodes.WINDOW
    expected = list(pickletools.genops(data))[:-1]
    walked = list(opcodes.walk(io.BytesIO(data), 0, len(data), "m.pkl"))
    assert [code for code, _ in walked] == [ord(op.code) for op, _, _ in expected]
    for (_, ours), (op, theirs, _) in zip(walked, expected, strict=True):
        if type(theirs) in (int, str) and not isinstance(ours, tuple):
            assert ours == theirs, op.name
    assert layout_of(data).opcodes_end == len(data)
    assert scan(io.BytesIO(data), len(data), "m.pkl").keys is None
