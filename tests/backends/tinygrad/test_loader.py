"""The vendored module, retargetable files and the later form of an arena."""

import io
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import modelkiln
from modelkiln.backends.tinygrad import loader
from modelkiln.backends.tinygrad.internals.pickling import arena_id
from modelkiln.backends.tinygrad.loader import arena_reader
from modelkiln.core.receipt import read_receipt
from modelkiln.pickles.layout import read_layout
from modelkiln.pickles.scan import scan
from tests.kit import WARP
from tests.onnx_models import floats, linear, oracle, save
from tests.support import Project

USER = """
import sys, time
from pathlib import Path
sys.modules["modelkiln"] = sys.modules["onnx"] = None
import numpy as np
from tinygrad import Tensor
import modelkiln_runtime as runtime

x = np.load("x.npy")
bare = runtime.load("bare.pkl", deadline=60)
np.save("bare.npy", bare(x=Tensor(x, device="NPY")).numpy())
for name in "arena", "frames":
    out = {"y": Tensor(np.zeros_like(x)).realize()}
    runtime.load(f"{name}.pkl")["run"](output_buffers=out, x=Tensor(x).realize())
    np.save(f"{name}.npy", out["y"].numpy())
    parts = sorted(Path().glob(f"{name}.pkl.chunk*of*")) or [Path(f"{name}.pkl")]
    Path("cut.pkl").write_bytes(b"".join(map(Path.read_bytes, parts))[:-4])
    open("cut.pkl.receipt.json", "w").write(open(f"{name}.pkl.receipt.json").read())
    for check in True, False:
        try:
            runtime.load("cut.pkl", check=check)
        except runtime.KilnError as error:
            print(error.cause, flush=True)

out = {name: Tensor.empty(*x.shape) for name in ("right", "left")}
runtime.load("two.pkl")["run"](output_buffers=out, x=Tensor(x).realize())
assert (out["left"].numpy() == abs(x)).all() and (out["right"].numpy() == -x).all()

stuck = runtime.load("bare.pkl", deadline=0.05)
type(stuck.captured).__call__ = lambda *_: time.sleep(60)
stuck(x=Tensor(x, device="NPY"))
"""


def test_the_vendored_module_loads_checks_and_watches_without_modelkiln(cli, tmp_path):
    source = save(tmp_path / "m.onnx", linear())
    cli("model", source, "bare.pkl", "--abi", "jit", "--flags", "NATIVE=0")  # joined kernels have no ELF header
    cli("model", source, "arena.pkl", "--container", "arena", "--retargetable")
    cli("model", source, "frames.pkl", "--container", "frames", "--chunk-size", "1024")
    assert b"\x7fELF" not in Path("arena.pkl").read_bytes() and b"\x7fELF" in Path("bare.pkl").read_bytes()
    two = "(float[1,16] x) => (float[1,16] left, float[1,16] right) { left = Abs(x) right = Neg(x) }"
    cli("model", save(tmp_path / "two.onnx", two), "two.pkl")
    np.save("x.npy", x := floats(1, 16))
    cli("runtime")
    ran = Project(tmp_path, tmp_path / "cache").python("-c", USER, fails=True)
    assert ran.status == 73, ran.text
    hashed = "does not have the SHA-256 in its receipt"
    assert ran.out.splitlines() == [hashed, "the file is cut short inside its weights", hashed, "is cut short"]
    for name in ("bare", "arena", "frames"):
        np.testing.assert_allclose(np.load(f"{name}.npy"), oracle(source, {"x": x})["y"], atol=1e-4)
    assert "did not write it" in cli("runtime", "m.onnx", fails=True).err


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (None, "m.pkl: no such file"),
        ("2", "chunk01of02: no such file"),
        *((text, "no chunk count") for text in ("", "0")),
    ],
)
def test_the_loader_names_what_is_missing(tmp_path, manifest, message):
    if manifest is not None:
        (tmp_path / "m.pkl.chunkmanifest").write_text(manifest)
    with pytest.raises(loader.KilnError, match=message):
        loader.load(tmp_path / "m.pkl")


def test_a_loader_may_compile_a_retargetable_file_or_leave_that_to_its_caller(cli, tmp_path):
    Path("loaders.py").write_text(
        "import pickle, modelkiln_runtime\n"
        "def plain(f): return pickle.load(f)\n"
        "def compiling(path): return modelkiln_runtime.load(path, check=False)\n"
    )
    cli("runtime")
    command = ("model", save(tmp_path / "m.onnx", linear()), "m.pkl", "--retargetable", "--loader")
    for function in ("loaders.py:plain", "loaders.py:compiling"):
        assert ", verified" in cli(*command, function).out


class LaterBuffer:
    """The constructor and methods that a later tinygrad's Buffer has, over plain bytes."""

    def __init__(self, device, nbytes, opaque=None, initial_value=None, preallocate=False):
        self.nbytes, self.data = nbytes, memoryview(opaque or initial_value or bytearray(nbytes))

    def view(self, nbytes, offset):
        return LaterBuffer("CPU", nbytes, self.data[offset : offset + nbytes])

    def ensure_allocated(self):
        return self

    def copy_from(self, source):
        self.data[:] = source.data


def test_an_arena_of_untyped_buffers(monkeypatch):
    class Writer(pickle.Pickler):
        def persistent_id(self, value):
            return arena_id(value, 256) if isinstance(value, LaterBuffer) else None

    Writer(opcodes := io.BytesIO(), 5).dump({"weights": LaterBuffer("CPU", 4)})
    data = opcodes.tell().to_bytes(8, "little") + opcodes.getvalue() + bytes(256) + b"abcd"
    found = scan(io.BytesIO(data), len(data), "a.pkl")
    assert (found.layout.container, [buffer.size for buffer in found.buffers]) == ("arena", [4])
    with pytest.raises(modelkiln.KilnError, match="lacks its last 1 bytes"):
        read_layout(io.BytesIO(data[:-1]), len(data) - 1, "a.pkl")

    def load(identity):
        return arena_reader(io.BytesIO(data), found.layout.blob_start, 260, "CPU")(identity)

    with pytest.raises(loader.KilnError, match=r"names buffers as \(nbytes, offset\)"):
        load((4, 256))
    monkeypatch.setitem(sys.modules, "tinygrad.device", types.SimpleNamespace(Buffer=LaterBuffer))
    assert bytes(load((4, 256)).data) == b"abcd"


PLAIN_SCRIPT = """
import pickle, numpy as np
from tinygrad import Tensor, TinyJit
weight = Tensor(np.full(4, 10, "f")).realize()
jit = TinyJit(lambda x: (x + weight).realize())
for _ in range(2):
    jit(Tensor(np.zeros(4, "f")).realize())
pickle.dump(jit, open("plain.pkl", "wb"))
"""
NEW_INPUT = """
import numpy as np, {0}
from tinygrad import Tensor
jit = {1}
print(jit(Tensor(np.ones(4, "f")).realize()).tolist())
"""


def test_a_new_input_does_not_overwrite_a_weight_of_a_scripts_pickle(cli, tmp_path):
    def result(module, loading):
        return project.python("-c", NEW_INPUT.format(module, loading)).out.strip()

    cli("runtime")
    (project := Project(tmp_path, "off")).python("-c", PLAIN_SCRIPT)
    right = str([11.0] * 4)
    assert result("pickle", "pickle.load(open('plain.pkl', 'rb'))") != right
    assert result("modelkiln_runtime", "modelkiln_runtime.load('plain.pkl', check=False)") == right
    assert result("modelkiln", "modelkiln.load('plain.pkl', verify=False)['run']") == right


def test_a_loaders_imports_are_in_the_key_wherever_the_project_lies(tmp_path, new_cache):
    def build(project):
        return project.modelkiln(*WARP, "--output", "w.pkl", "--loader", "modeld/helpers.py:load")

    cache = new_cache()
    first, second = projects = [Project(tmp_path / name, cache) for name in ("one", "deeper/down/two")]
    for project in projects:
        project.write("modeld/helpers.py", "import colorsys, pickle, common.files\ndef load(f): return pickle.load(f)")
        project.write("common/files.py", "")
    assert build(first).compiled and build(second).cached
    assert not [name for name in read_receipt(first / "w.pkl").key.tagged("loader") if "../.." in name]
    second.write("common/files.py", "edited = True")
    assert "common/files.py changed" in build(second).out
