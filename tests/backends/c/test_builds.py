"""Building, checking and shipping a library."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from modelkiln import KilnError
from modelkiln.backends.c.interface import Interface, Port, identifiers, library_name
from modelkiln.backends.c.worker.caller import calling
from modelkiln.base.errors import CheckFailed
from modelkiln.core.receipt import read_receipt
from modelkiln.shipping.packages.stored_recipes import decode_recipe
from modelkiln.toolchain.cpu import this_machine
from tests.backends.c.models import save_net
from tests.kernels.quantized_graphs import QuantizedGraph
from tests.onnx_models import floats, linear, save
from tests.support import need
from tests.trees import release

FAULTY = """
typedef struct net net;
static inline net *net_create(int threads) { return (net *)8; }
static inline void net_destroy(net *instance) {}
static inline int net_run(net *instance, float *x, float *y) { FAULT; return 0; }
"""


def test_scons_builds_both_files_once_and_a_release_keeps_them_together(project, cli):
    save(project / "net.onnx", linear())
    project.sconstruct("""
        library, header = files = env.ModelLibrary("out/net", "net.onnx", budget={"latency": "1s", "memory": "1M"})
        assert (library.name, header.name) == ("libnet.a", "net.h")
        env.ReleaseBundle("release.tar", files, chunks=1024)
    """)
    assert project.scons().compiled == ["out/libnet.a"]
    assert read_receipt(project / "out/libnet.a").cost["measured"].keys() == {"latency", "memory"}
    (project / "out/net.h").unlink()
    assert project.scons(env={"MODELKILN_TARGET": "qcom"}).cached == ["out/libnet.a"]

    cli("release", "install", project / "release.tar", "installed")
    assert Path("installed/libnet.a").read_bytes() == (project / "out/libnet.a").read_bytes()
    assert "library" in cli("release", "check", "installed", "--target", "cpu", "-v").out
    assert "without net.h" in cli("release", "build", "half.tar", project / "out/libnet.a", fails=True).err
    for name in ("net.h", "net.h.receipt.json"):
        (project / "out" / name).unlink()
    assert "net.h is missing" in cli("release", "check", project / "out", fails=True).text
    assert "is missing or changed" in cli("verify", project / "out/libnet.a", fails=True).err


def test_a_library_that_fails_its_check_leaves_the_previous_one(cli, tmp_path):
    save(tmp_path / "net.onnx", linear())
    cli("library", "net.onnx", "net")
    before = {name: (tmp_path / name).read_bytes() for name in ("libnet.a", "net.h")}
    np.savez(tmp_path / "wrong.npz", x=floats(1, 16), y=floats(1, 16, seed=1))
    assert 'output "y" differs' in cli("library", "net.onnx", "net", "--sample", "wrong.npz", fails=True).err
    assert '"sem_destroy" already has' in cli("library", "net.onnx", "sem", fails=True).err
    assert "is no name" in cli("library", "net.onnx", "out/", fails=True).err
    assert before == {name: (tmp_path / name).read_bytes() for name in before}


@pytest.mark.parametrize(
    ("fault", "error"), [("y[0] = x[4]", "SIGSEGV"), ("x[0] = 0", "SIGSEGV"), ("y[-1] = 0", "outside an output")]
)
def test_the_check_sees_a_library_stray_from_its_arrays(tmp_path, fault, error):
    need(shutil.which("ar"), "ar is missing: run .ci/setup.d/c-compilers.sh")
    (header := tmp_path / "net.h").write_text(FAULTY.replace("FAULT", fault))
    subprocess.run(["ar", "rc", tmp_path / "libnet.a"], check=True)
    ports = [Port(name, name, role, [4], "float32", 16) for name, role in (("x", "input"), ("y", "output"))]
    program = calling(tmp_path / "libnet.a", header, Interface("net", ports, []), this_machine())
    with pytest.raises(CheckFailed, match=error), program as caller:
        caller.call({"x": floats(4)})


def test_a_next_output_that_is_padded_or_declared_for_another_input_is_no_state(cli, tmp_path):
    text = """(float[4] h, float[4] g, float[4] x) => (float[4] next_h, float[N] next_x) {
        next_h = Add(h, g)  chosen = Greater(x, g)  next_x = Compress(x, chosen) }"""
    cli("library", save(tmp_path / "net.onnx", text), "net", "--state", "g=next_h")
    interface = Interface.from_json(read_receipt(tmp_path / "libnet.a").details["interface"])
    assert [port.name for port in interface.parameters] == ["h", "x", "next_x", "next_x_count"]


def test_a_camera_frame_and_quantized_layers_are_checked_through_the_library(cli, tmp_path):
    graph = QuantizedGraph(0)
    steps = graph.node("DequantizeLinear", *graph.steps("uint8", 1, 3, 16, 16))
    weights = graph.node("DequantizeLinear", *graph.weights_of("int8", (8, 3, 3, 3), 8, True), axis=0)
    graph.requantized(graph.node("Conv", steps, weights), 0.02, "uint8")
    (name,) = graph.inputs
    frame = f"{name}=40x30 yuyv fit=letterbox mean=128 std=64"
    cli("library", graph.save(tmp_path / "net.onnx"), "net", "--preprocess", frame)
    assert "layer by layer" in read_receipt(tmp_path / "libnet.a").checks[0].note
    header = (tmp_path / "net.h").read_text()
    assert f"const uint8_t *{name}" in header and f"net_{name}_to_frame" in header


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.12.0", "0.13.0"])
def test_an_older_tree_builds_a_library(cli, tmp_path, version):
    built = cli("library", save_net(tmp_path / "net.onnx"), "net", "--compiler-tree", release(version))
    assert ", verified" in built.out


def test_names_become_distinct_c_names():
    names = ["input.1", "Input_1", "191", "new", "net", "", "uint8_t", "input_1_2"]
    assert identifiers([(name, "input") for name in names], "net") == [
        *("input_1", "input_1_2", "input_191", "input_new", "input_net", "input", "input_uint8_t", "input_1_2_2")
    ]
    assert library_name("yolo-v8.n") == "yolo_v8_n"
    for stem in ("3d", "class", "features", "m", "caf\u00e9", "x" * 65, ""):
        with pytest.raises(KilnError):
            library_name(stem)


def test_a_stored_receipt_gives_its_recipe_and_its_interface():
    stored = json.loads(Path(__file__).with_name("library-1.json").read_text())
    assert decode_recipe(stored["recipe"], Path("/out/libk.a")).other_outputs == (Path("/out/k.h"),)
    interface = Interface.from_json(stored["interface"])
    assert [port.role for port in interface.parameters] == ["input"] * 2 + ["output"] * 3 + ["count"]
    assert "out of range" in interface.errors[1]
