"""`Session` on CUDA: its own graph, and arrays that come and go by DLPack."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import modelkiln
from modelkiln.base.errors import KilnError
from modelkiln.native import cuda_driver
from tests.onnx_models import assert_same, floats, oracle, save

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")

LAYERS = """(float[8,64] x, float[8,64] state) => (float[8,64] y, float[8,64] next_state, float[8,64] same) {
    h = MatMul(x, w) next_state = Add(h, state) r = Sin(next_state) y = MatMul(r, w) same = Identity(x)
}"""
ZEROS = np.zeros((8, 64), np.float32)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def source(cli, tmp_path):
    cli("model", path := save(tmp_path / "m.onnx", LAYERS, w=floats(64, 64) / 8), "m.pkl", "--target", "cuda")
    return path


@pytest.mark.parametrize("deadline", [None, 60])
def test_state_is_carried_whichever_way_the_arrays_come(source, torch, deadline):
    session, state, kept = modelkiln.Session("m.pkl", deadline=deadline), ZEROS, []
    for seed, is_on_gpu in enumerate([True, True, False, True, True, False]):
        x = floats(8, 64, seed=seed)
        kept.append(
            (session.run(x=torch.from_numpy(x).cuda() if is_on_gpu else x), oracle(source, {"x": x, "state": state}))
        )
        state = kept[-1][1]["next_state"]
        assert all(isinstance(array, np.ndarray) != is_on_gpu for array in kept[-1][0].values())
    # Later calls have not touched earlier results.
    for actual, expected in kept:
        assert_same({name: torch.from_dlpack(array).cpu().numpy() for name, array in actual.items()}, expected)
    np.testing.assert_allclose(session.state["state"], state, atol=1e-4)
    session.reset()
    assert_same(session.run(x=x), oracle(source, {"x": x, "state": ZEROS}))


def test_an_output_is_shared_and_outlives_its_session(source, torch):
    session, x = modelkiln.Session("m.pkl"), torch.rand(8, 64, device="cuda")
    session.run(x=x)
    output = session.run(x=x)["same"]
    tensor = torch.from_dlpack(output)
    assert tensor.data_ptr() == output.address
    np.testing.assert_array_equal(session.run(x=output)["same"].numpy(), x.cpu())
    del output, session
    modelkiln.Session("m.pkl").run(x=x + 1)
    assert torch.equal(tensor, x)


def test_inputs_from_a_busy_stream_an_odd_address_and_other_threads(source, torch):
    session, large = modelkiln.Session("m.pkl"), torch.rand(4096, 4096, device="cuda")
    for turn in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = (large @ large @ large).flatten()[turn : turn + 512].view(8, 64)
            assert torch.equal(torch.from_dlpack(session.run(x=x)["same"]), x)
    inputs = [torch.rand(8, 64, device="cuda") for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: session.run(x=x)["same"].numpy(), inputs)
    np.testing.assert_array_equal([*results], torch.stack(inputs).cpu())


def test_another_stream_may_still_read_a_dropped_output_or_write_a_kept_one(source, torch):
    session, large, stream = modelkiln.Session("m.pkl"), torch.rand(8192, 8192, device="cuda"), torch.cuda.Stream()
    x, other = torch.rand(2, 8, 64, device="cuda")
    for _ in range(3):
        dropped, kept = torch.from_dlpack(session.run(x=x)["same"]), session.run(x=x)["same"]
        with torch.cuda.stream(stream):
            large @ large
            read = dropped.clone()
            torch.from_dlpack(kept).add_(5)
        del dropped
        results = session.run(x=kept)["same"], session.run(x=other)["same"]
        np.testing.assert_array_equal(results, torch.stack([x + 5, other]).cpu())
        assert torch.equal(read, x)


def test_a_negated_view_is_read_as_negated(source, torch):
    x = torch.rand(8, 64, device="cuda")
    np.testing.assert_array_equal(modelkiln.run("m.pkl", x=torch._neg_view(x), state=x)["same"], -x.cpu())


def test_a_wrong_array_is_refused(source, torch):
    session = modelkiln.Session("m.pkl")
    for x, cause in [
        (torch.zeros(8, 64, device="cuda").half(), "is on the GPU, and not float32"),
        (torch.zeros(4, 64, device="cuda"), r"has shape \(4, 64\)"),
        (torch.zeros(64, 8, device="cuda").T, "is not in row-major order"),
        ([torch.zeros(64, device="cuda")] * 8, "is not an array"),
    ]:
        with pytest.raises(KilnError, match=f'm.pkl: input "x" {cause}'):
            session.run(x=x)


def test_refusals_and_counts(cli, tmp_path, torch):
    graph = "(int64[4] ids) => (int64[1,n] found) { y = Gather(table, ids) found = NonZero(y) }"
    cli("model", save(tmp_path / "m.onnx", graph, table=np.float32([0, 1, 0, 2])), "m.pkl", "--target", "cuda")
    session = modelkiln.Session("m.pkl")
    for ids, found in [([0, 1, 2, 3], [1, 3]), ([1, 1, 0, 3], [0, 1, 3]), ([0, 0, 0, 0], [])]:
        assert torch.from_dlpack(session.run(ids=torch.tensor(ids).cuda())["found"]).tolist() == [found]
        with pytest.raises(KilnError, match="got an index out of range"):
            session.run(ids=torch.tensor([0, 1, 2, 9]).cuda())


def test_a_call_leaves_its_callers_context_current(source):
    session = modelkiln.Session("m.pkl")
    ours, callers = cuda_driver.made("cuCtxGetCurrent"), cuda_driver.made("cuCtxCreate_v2", 0, 0)
    try:
        for _ in range(2):
            np.testing.assert_array_equal(session.run(x=ZEROS + 1)["same"], ZEROS + 1)
            assert cuda_driver.made("cuCtxGetCurrent").value == callers.value
    finally:
        cuda_driver.call("cuCtxDestroy_v2", callers)
        cuda_driver.call("cuCtxSetCurrent", ours)


def test_tinygrad_may_have_opened_the_gpu_first(source, torch, project):
    program = """if True:
        import sys, torch, modelkiln, tinygrad
        tinygrad.Tensor.ones(4, device="CUDA").contiguous().realize()
        session = modelkiln.Session(sys.argv[1])
        for _ in range(3):
            with torch.cuda.stream(torch.cuda.Stream()):
                x = torch.rand(8, 64, device="cuda")
                print(torch.equal(torch.from_dlpack(session.run(x=x)["same"]), x))
    """
    assert project.python("-c", program, source.with_name("m.pkl")).out.split() == ["True"] * 3
