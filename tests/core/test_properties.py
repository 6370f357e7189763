"""Properties over generated recipes and graphs. The examples are the same in every run."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, configuration, given, settings
from hypothesis import strategies as st

from modelkiln import Frame, Preprocess
from modelkiln.backends.tinygrad.recipes.capture import CaptureRecipe
from modelkiln.backends.tinygrad.recipes.geometry import Nv12, Warp
from modelkiln.backends.tinygrad.recipes.model import ModelRecipe
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.backends.tinygrad.recipes.warp import WarpRecipe
from modelkiln.base.errors import KilnError
from modelkiln.core.freshness import base_key
from modelkiln.core.key import Key
from modelkiln.core.pipeline import build
from tests.onnx_models import assert_right, floats, save
from tests.support import ROOT

configuration.set_hypothesis_home_dir(ROOT / ".cache" / "hypothesis")
seeded = settings(derandomize=True, database=None, deadline=None)

# These say where the artifact goes, how long to search, and what to refuse. They change none of its bytes.
NOT_IN_THE_KEY = {"output", "chunk_size", "budget", "tune", "stored_hashes"}
MODEL = "(float[n,4] x, float[n,4] h, float k) => (float[n,4] y, float[n,4] z) {{ y = {}(x, k) z = Add(x, h) }}"


def one_of(*values):
    return st.sampled_from(values)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    for number, name in enumerate("ab"):
        save(folder / f"{name}.onnx", MODEL.format(("Mul", "Sub")[number]))
        np.savez(folder / f"{name}.npz", x=floats(1, 4, seed=number))
        (folder / f"{name}.py").write_text(f"NUMBER = {number}")
        (folder / f"{name}.tuning").write_text((ROOT / "tests/formats/stored/tuning-1.txt").read_text() + "\n" * number)
    return folder


def fields_of(kind, folder):
    """A strategy for each field. Its simplest value is valid, and no two of its values mean the same."""

    def file(suffix, *others):
        return one_of(*others, folder / f"a{suffix}", folder / f"b{suffix}")

    plain = st.recursive(st.integers(2, 9) | st.text(max_size=3), lambda inner: st.lists(inner, max_size=2))
    tolerance = st.none() | st.floats(1e-6, 0.5)
    common = {
        "target": st.builds(
            Target,
            st.just("cpu"),
            settings=st.dictionaries(one_of("JIT", "FLOAT16", "NOOPT"), st.integers(0, 2)),
            bounded_wait=one_of(None, 1.0, 2.5),
        ),
        "container": one_of("plain", "frames", "arena"),
        "abi": one_of("dict", "jit"),
        "retargetable": st.booleans(),
        "loader": st.none() | st.tuples(st.just(folder / "a.py"), one_of("load", "read")),
    }
    frames = st.builds(Nv12.for_camera, one_of(64, 66), one_of(48, 50))
    layouts, fills = one_of("luma", "yuv420"), st.none() | st.integers(0, 255)
    sizes = st.tuples(one_of(16, 32), one_of(16, 32))
    buffers = st.builds(Frame, one_of(8, 16), st.just(8), one_of("yuyv", "nv12"), matrix=one_of("bt601", "bt709"))
    cameras = st.builds(Preprocess, buffers, one_of("stretch", "crop"), std=one_of(1, 255))
    own = {
        WarpRecipe: {"warp": st.builds(Warp, frames, sizes, layouts, fills, st.integers(1, 3), one_of(None, "NPY"))},
        CaptureRecipe: {
            "script": file(".py"),
            "function": one_of("build", "make"),
            "files": st.dictionaries(one_of("first", "second"), file(".npz")),
            "keywords": st.dictionaries(one_of("gain", "mode"), plain),
            "import_paths": one_of((), (folder,)),
            "expected": st.just(()) | st.tuples(file(".npz")),
        },
        ModelRecipe: {
            "source": file(".onnx"),
            "shapes": st.fixed_dictionaries({"n": st.integers(1, 9)}),
            "constants": st.dictionaries(st.just("k"), st.floats(1, 9)),
            "sample": file(".npz", None),
            "expected": file(".npz", None),
            "tuning": file(".tuning", None),
            "reference": file(".onnx", None),
            "metric": one_of((), ("cosine>=0.9",), ("cosine>=0.99",), ("max_error<=0.1",)),
            "rtol": tolerance,
            "atol": tolerance,
            "checked": st.booleans(),
            "precision": one_of("fp32", "fp16"),
            "frontend": one_of("builtin", "tinygrad"),
            "outputs": one_of((), ("y",), ("z", "y")),
            "state": one_of({}, {"h": "y"}, {"x": "y"}),
            "reshape": st.booleans(),
            "variants": one_of({}, {"n": (1, 2)}, {"n": (1, 3)}),
            "random_inputs": st.booleans(),
            "preprocess": st.dictionaries(st.just("x"), cameras),
        },
    }
    return {**common, **own[kind]}


@pytest.mark.parametrize("kind", [ModelRecipe, WarpRecipe, CaptureRecipe])
def test_any_changed_field_changes_the_key(kind, files, session):
    strategies = fields_of(kind, files)
    assert strategies.keys() == {field.name for field in dataclasses.fields(kind)} - NOT_IN_THE_KEY
    needed = {field.name for field in dataclasses.fields(kind) if field.default is field.default_factory} | {"shapes"}
    compared = set()

    def key(fields):
        if fields.get("reference") or fields.get("metric"):  # these come together, with a data set
            fields = {"reference": files / "a.onnx", "metric": ("top1>=0.5",), "sample": files / "a.npz", **fields}
        if fields.get("variants"):  # they give the same dimension
            fields = {**fields, "shapes": {}}
        try:
            recipe = kind(output=files / "out.pkl", **fields)
            return base_key(recipe, recipe.resolve(session), session)
        except KilnError:
            return None  # these options do not go together

    @settings(seeded, max_examples=12)
    @given(st.data())
    def holds(data):
        given = needed | data.draw(st.sets(st.sampled_from(sorted(strategies)), max_size=2))
        fields = {name: data.draw(values, label=name) for name, values in strategies.items() if name in given}
        for name, values in strategies.items():
            first, second = data.draw(st.lists(values, min_size=2, max_size=2, unique_by=repr), label=name)
            if (
                first != second
                and not (name == "shapes" and fields.get("variants"))
                and (before := key({**fields, name: first}))
                and (after := key({**fields, name: second}))
            ):
                assert before.digest != after.digest, name
                compared.add(name)

    holds()
    assert strategies.keys() - compared <= {"abi", "precision"}  # some kinds and targets allow only one value


@seeded
@given(st.dictionaries(st.text(min_size=1), st.text()))
def test_a_key_reads_back_as_its_facts(facts):
    assert Key.parse(Key(facts).text).facts == facts


UNARY = """Relu Tanh Sigmoid Neg Abs HardSwish Softplus LeakyRelu Softmax<axis=1> Transpose<perm=[0,1,3,2]>
    MaxPool<kernel_shape=[3,3],pads=[1,1,1,1]> AveragePool<kernel_shape=[2,2],pads=[0,0,1,1]>""".split()  # noqa: SIM905
BINARY = ("Add", "Sub", "Mul", "Max", "Min", "MatMul")


@st.composite
def graphs(draw):
    """Nodes on square images, each reading any earlier values. Those that nothing reads are the outputs."""
    channels, side = draw(one_of(3, 8, 16)), draw(st.integers(3, 7))
    shape, lines, weights, values, read = (1, channels, side, side), [], {}, ["x"], set()
    for number in range(draw(st.integers(5, 8))):
        inputs, kind = [draw(st.sampled_from(values[::-1]))], draw(one_of("Conv", "unary", "binary", "constant"))
        if kind == "Conv":
            kernel, group = draw(one_of(1, 3)), draw(one_of(1, channels))
            op = f"Conv<group={group}, pads={[kernel // 2] * 4}>"
            weights[f"w{number}"] = floats(channels, channels // group, kernel, kernel, seed=number) / (2 * kernel)
        else:
            op = draw(st.sampled_from(UNARY if kind == "unary" else BINARY[: 6 - (kind == "constant")]))
            inputs += [draw(st.sampled_from(values))] if kind == "binary" else []
            weights |= {f"w{number}": floats(channels, 1, 1, seed=number)} if kind == "constant" else {}
        lines.append(f"v{number} = {op}({', '.join([*inputs, *({f'w{number}'} & weights.keys())])})")
        read.update(inputs)
        values.append(f"v{number}")
    outputs = ", ".join(f"float{list(shape)} {name}" for name in values if name not in read)
    return f"(float{list(shape)} x) => ({outputs}) {{ {' '.join(lines)} }}", weights, shape


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The recursion limit")  # tinygrad raises it
def test_random_graphs_equal_onnxruntime(session):
    @settings(seeded, max_examples=5, phases=[Phase.generate])
    @given(graphs())
    def holds(drawn):
        text, weights, shape = drawn
        with tempfile.TemporaryDirectory() as folder:
            source = save(Path(folder, "m.onnx"), text, **weights)
            recipe = ModelRecipe(output=Path(folder, "m.pkl"), source=source, target=Target("cpu"), checked=False)
            assert_right(build(recipe, session).output, source, {"x": floats(*shape)}, tolerance=1e-3)

    holds()
