"""`load`, `run` and `Session`, as a user's program calls them."""

import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx.parser
import pytest
from tinygrad import Tensor, dtypes

import modelkiln
from modelkiln.backends.tinygrad.runtime.ports import trimmed
from modelkiln.core.pipeline import build
from tests.kit import model_recipe, model_result, write_model

COUNTER = """
<ir_version: 9, opset_import: ["": 17]>
counter (float[1, 64] x, float[1, 64] total) => (float[1, 64] left, float[1, 64] right, float[1, 64] next_total) {
    left = Abs(x)
    right = Sub(total, x)
    next_total = Add(total, x)
}"""


def full(value):
    return np.full((1, 64), value, np.float32)


def firsts(outputs):
    return {name: float(np.asarray(v.numpy() if isinstance(v, Tensor) else v)[0, 0]) for name, v in outputs.items()}


@pytest.fixture(scope="module")
def counter(tmp_path_factory, session):
    folder = tmp_path_factory.mktemp("counter")
    onnx.save(onnx.parser.parse_model(COUNTER), folder / "m.onnx")
    return build(model_recipe(folder / "m.pkl", folder / "m.onnx", container="frames"), session).output


def test_a_session_carries_state_and_run_does_not(counter):
    session = modelkiln.Session(counter)
    first, second = session.run(x=full(2)), session(x=full(3).tolist())
    assert firsts(first) == {"left": 2, "right": -2, "next_total": 2}
    assert firsts(second) == {"left": 3, "right": -1, "next_total": 5}
    with pytest.raises(modelkiln.KilnError, match=r'm\.pkl: input "x" has shape'):
        session.run(total=full(9), x=np.ones(3))
    assert firsts(session.state) == {"total": 5}
    assert firsts(session.run(x=full(1), total=full(10)))["next_total"] == 11
    session.reset()
    assert firsts(session.run(x=full(1)))["next_total"] == 1
    assert [firsts(modelkiln.run(counter, x=full(1), total=full(4)))["next_total"] for _ in range(3)] == [5] * 3
    with pytest.raises(modelkiln.KilnError, match='input "total" is missing'):
        modelkiln.run(counter, x=full(1))


@pytest.fixture(scope="module")
def large_counter(tmp_path_factory, session):
    folder = tmp_path_factory.mktemp("large_counter")
    text = COUNTER.replace("64", "300000").replace("left = Abs(x)", "left = Identity(x)")
    onnx.save(onnx.parser.parse_model(text), folder / "m.onnx")
    return build(model_recipe(folder / "m.pkl", folder / "m.onnx"), session).output


def test_a_large_output_outlasts_a_call_at_exit(large_counter, project):
    script = f"""
import atexit
atexit.register(lambda: print(model(x=ones * 5)["left"][0, 0], kept[0, 0]))
import modelkiln, numpy
model, ones = modelkiln.Session({str(large_counter)!r}), numpy.ones((1, 300_000), "f4")
kept = model(x=ones)["left"]
"""
    assert project.python("-c", script).out == "5.0 1.0\n"


def test_large_outputs_reuse_memory_only_when_it_is_dropped(large_counter):
    model = modelkiln.Session(large_counter)
    ramp, kept, addresses = np.arange(300_000, dtype=np.float32)[None] % 1000, [], []
    for step in range(9):
        outputs = model(x=ramp + step)
        total = ramp * step + sum(range(step))
        expected = {"left": ramp + step, "right": total - ramp - step, "next_total": total + ramp + step}
        assert all(np.array_equal(outputs[name], array) for name, array in expected.items())
        # A view alone must keep its memory from being used again.
        kept.append((outputs["right"][0, 5:].view(np.uint8), expected["right"][0, 5:].view(np.uint8)))
        addresses.append(outputs["left"].ctypes.data)
        outputs["left"][...] = outputs["next_total"][...] = np.nan
    assert all(np.array_equal(*pair) for pair in kept)
    assert len(set(addresses)) == 2


def test_each_thread_gets_its_own_results(counter):
    session = modelkiln.Session(counter)

    def calls(value):
        seen = {firsts(modelkiln.run(counter, x=full(value), total=full(0)))["left"] for _ in range(200)}
        return seen | {firsts(session.run(x=full(value)))["left"] for _ in range(200)}

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(calls, (1, 2, 3))) == [{1}, {2}, {3}]
    assert firsts(session.state) == {"total": 1200}


@pytest.mark.parametrize("offset", [0, 4, 16])
def test_outputs_go_by_name_into_any_memory_and_state_may_be_one_tensor(counter, offset):
    memory = np.zeros(512, np.float32)
    start = memory.ctypes.data + -memory.ctypes.data % 64 + offset
    x, total = (Tensor.from_blob(start + at, (1, 64), dtype=dtypes.float32, device="CPU") for at in (0, 512))
    outputs = {"next_total": total, "right": Tensor.empty(1, 64), "left": Tensor.empty(1, 64).realize()}
    run = modelkiln.load(counter)["run"]
    for value in (2, 3):
        memory[(start - memory.ctypes.data) // 4 :][:64] = value
        run(output_buffers=outputs, x=x, total=total)
    assert firsts(outputs) == {"left": 3, "right": -1, "next_total": 5}
    with pytest.raises(modelkiln.KilnError, match='both input "x" and output "left"'):
        run(output_buffers={**outputs, "left": x}, x=x, total=total)
    with pytest.raises(modelkiln.KilnError, match=r'output "left" is \(64,\)'):
        run(output_buffers={**outputs, "left": Tensor.empty(64)}, x=x, total=total)


def test_what_was_loaded_pickles_without_modelkiln_and_takes_an_alias(counter):
    data = pickle.dumps(modelkiln.load(counter))
    assert b"modelkiln" not in data
    x, total, left, right = (Tensor(full(1)).realize() for _ in range(4))
    outputs = {"left": left, "right": right, "next_total": modelkiln.alias(total)}
    pickle.loads(data)["run"](output_buffers=outputs, x=x, total=total)
    assert total.numpy()[0, 0] == 2


def test_padded_outputs_are_cut_to_their_count():
    padding = {"rows": {"count": "n", "axis": -1}}
    assert trimmed({"rows": np.eye(2, 4), "n": np.array(1)}, padding)["rows"].tolist() == [[1], [0]]


def test_changed_weights_are_refused_unless_asked_for(tmp_path, session):
    path = build(model_recipe(tmp_path / "m.pkl", write_model(tmp_path / "m.onnx")), session).output
    other = build(model_recipe(tmp_path / "o.pkl", write_model(tmp_path / "o.onnx", seed=1)), session).output
    modelkiln.run(path, x=(x := np.ones((1, 24), np.float32)))
    shutil.copyfile(other, path)
    for call in (modelkiln.load, modelkiln.Session, lambda path: modelkiln.run(path, x=x)):
        with pytest.raises(modelkiln.KilnError, match=r"m\.pkl: does not match its receipt.*verify=False"):
            call(path)
    np.testing.assert_allclose(modelkiln.run(path, x=x, verify=False)["y"], model_result(1, x), atol=1e-4)


def test_a_load_at_any_step_of_a_rebuild_is_one_whole_version(tmp_path, session, monkeypatch):
    sources = [write_model(tmp_path / f"{seed}.onnx", seed) for seed in (0, 1)]
    recipes = [model_recipe(tmp_path / "m.pkl", source, chunk_size=1024) for source in sources]
    x, seen, done = np.ones((1, 24), np.float32), [], threading.Event()

    def version():
        y = modelkiln.Session(tmp_path / "m.pkl").run(x=x)["y"]
        (seed,) = [seed for seed in (0, 1) if np.allclose(y, model_result(seed, x), atol=1e-4)]
        seen.append(seed)

    build(recipes[0], session)
    with monkeypatch.context() as patched:
        rename = os.replace
        patched.setattr(os, "replace", lambda old, new: (rename(old, new), "m.pkl" in str(new) and version()))
        build(recipes[1], session)
    assert len(seen) > 3 and seen == sorted(seen) and set(seen) == {0, 1}
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(lambda: [version() for _ in iter(done.is_set, True)])
        try:
            for turn in range(6):
                build(recipes[turn % 2], session)
        finally:
            done.set()
        reader.result()


def test_run_needs_no_home_folder(counter, project):
    script = f"import modelkiln; print(modelkiln.Session({str(counter)!r}).run(x=[[-1] * 64])['left'][0, 0])"
    unusable = {"HOME": str(counter), "XDG_CACHE_HOME": None, "CACHEDB": None}
    assert project.python("-c", script, env=unusable).out == "1.0\n"
