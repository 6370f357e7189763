"""Libraries in users' programs, with real compilers, sanitizers and other CPUs."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import modelkiln
from modelkiln.backends.c.worker.archive import runtime_text
from modelkiln.core.receipt import read_receipt
from modelkiln.toolchain.cpu import this_machine
from tests.backends.c.models import IMAGE, save_net, save_other
from tests.onnx_models import oracle
from tests.support import need

NODE = Path(__file__).with_name("node.c")
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-Wl,--fatal-warnings"]
LIBRARIES = ["-Lout", "-lnet", "-lother-net", "-lm", "-pthread"]
OLDEST_X86 = ["--cpu", "x86-64"] if this_machine() == "x86_64" else []
INPUTS = {"image": IMAGE, "h": np.zeros(8, np.float32), "ids": np.arange(3)}


def installed(program):
    need(shutil.which(program), f"{program} is missing: run the scripts in .ci/setup.d")
    return program


def linked(compiler, *flags):
    subprocess.run([installed(compiler), "-Iout", *flags, NODE, "-xnone", *LIBRARIES, "-o", "node"], check=True)
    return "./node"


def features_from(*command):
    return np.frombuffer(subprocess.check_output(command, input=IMAGE.tobytes()), np.float32)


def is_unsupported(*command):
    ran = subprocess.run(command, capture_output=True, text=True)
    return (ran.returncode, ran.stdout) == (1, "unsupported\n")


@pytest.fixture
def libraries(cli, tmp_path):
    def build(net_flags=(), other_flags=OLDEST_X86):
        assert "NOT" not in cli("library", save_net(tmp_path / "net.onnx"), "out/net", *net_flags).out
        assert "NOT" not in cli("library", save_other(tmp_path / "other.onnx"), "out/other-net", *other_flags).out

    return build


def test_two_models_in_one_program_give_the_pickles_bits(cli, libraries, tmp_path):
    libraries()
    cli("model", "net.onnx", "net.pkl", "--no-verify")
    assert read_receipt(tmp_path / "net.pkl").cost["kernels"]["generated"] == 0
    right = modelkiln.run(tmp_path / "net.pkl", **INPUTS)["features"].ravel()
    only_libc = ["-nodefaultlibs", "-Wl,--no-as-needed", "-lc"]
    assert np.array_equal(features_from(linked("gcc", "-std=c99", "-DCOUNTS_ALLOCATIONS", *only_libc, *STRICT)), right)
    assert np.array_equal(features_from(linked("clang++", "-xc++", "-std=c++11", *STRICT)), right)
    linked("gcc", "-shared", "-fPIC", "-Wl,-z,text,-z,defs", *STRICT)
    # A shared object exports the functions, and its own calls cannot end in another one's.
    assert b" net_run" in subprocess.check_output(["nm", "-D", "node"])
    assert b"net_run" not in subprocess.check_output(["objdump", "-R", "node"])

    # Only an instrumented copy of the runtime shows a sanitizer the pool's memory. It takes the archive's copy's place.
    Path("runtime.c").write_text(runtime_text("net"))
    for sanitizers in ("address,undefined", "thread"):
        flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
        subprocess.run(["gcc", "-c", "-O1", "-w", *flags, "runtime.c"], check=True)
        # Older sanitizers cannot start under the address randomization of newer kernels.
        assert np.array_equal(features_from("setarch", "-R", linked("gcc", *flags, "runtime.o")), right)

    if this_machine() == "x86_64":
        assert b"kernel0.o" in subprocess.check_output(["ar", "t", "out/libother-net.a"])
        assert is_unsupported(installed("qemu-x86_64"), "-cpu", "qemu64", linked("gcc"))

    # A header does not link with a library that has other ports.
    old_header = Path("out/net.h").read_bytes()
    cli("library", "other.onnx", "out/net", "--no-verify")
    Path("out/net.h").write_bytes(old_header)
    ran = subprocess.run(["gcc", "-Iout", NODE, *LIBRARIES], capture_output=True, text=True)
    assert ran.returncode and "net_create_for_header_" in ran.stderr


@pytest.mark.slow
def test_a_cross_build_is_checked_under_qemu_and_runs_there(cli, libraries, tmp_path):
    qemu = installed("qemu-aarch64")
    libraries(["--cpu", "cortex-a76"], ["--cpu", "cortex-a53"])
    outputs, machine_code = read_receipt(tmp_path / "out/libnet.a").checks
    assert (outputs.status, machine_code.status) == ("passed", "passed") and "under qemu" in machine_code.note
    assert "under qemu" in cli("verify", "out/net.h").out
    cli("release", "build", "release.tar", "out")
    cli("release", "install", "release.tar", "installed", "--cpu", "cortex-a76")
    program = linked("aarch64-linux-gnu-gcc", "-static", *STRICT)
    right = oracle(tmp_path / "net.onnx", INPUTS)["features"].ravel()
    np.testing.assert_allclose(features_from(qemu, "-cpu", "cortex-a76", program), right, atol=1e-4)
    assert is_unsupported(qemu, "-cpu", "cortex-a53", program)
