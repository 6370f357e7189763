"""The runtime, the rewrite and the scan on a tree that behaves as those after 0.14 do."""

import onnx.parser
import pytest

from modelkiln.core.receipt import read_receipt
from modelkiln.pickles.scan import scan_file
from tests.adreno_support import quietly
from tests.backends.tinygrad.runtime.test_runtime import COUNTER
from tests.support import Project, opencl_variables
from tests.trees import later

pytestmark = pytest.mark.slow

CAPTURE = """
import pickle, sys, numpy as np
from tinygrad import Tensor, TinyJit
path, device = sys.argv[1:]
run = TinyJit(lambda x: (x * 2).realize())
for _ in range(2):
    run(x=Tensor(np.ones(4, "f"), device=device).realize())
pickle.dump({"run": run, "input_specs": {"x": ((4,), "float32", device)}}, open(path, "wb"))
"""
# Kernels load vectors as aligned, so memory that is not must never reach them.
ANY_MEMORY = """
import numpy as np, modelkiln
run = modelkiln.load("m.pkl")["run"]
from tinygrad import Tensor, dtypes
from tinygrad.runtime.ops_cpu import CPUProgram
launch, addresses = CPUProgram.__call__, []
CPUProgram.__call__ = lambda p, *bufs, **k: (addresses.extend(b.va_addr for b in bufs), launch(p, *bufs, **k))[1]
memory = np.zeros(512, "f")
start = -memory.ctypes.data % 64 // 4 + 1
x, total = (Tensor.from_blob(memory[at:].ctypes.data, (1, 64), dtype=dtypes.float32) for at in (start, start + 128))
outputs = {"next_total": total, "right": Tensor.empty(1, 64), "left": Tensor.empty(1, 64)}
for value in 2, 3:
    memory[start:][:64] = value
    run(output_buffers=outputs, x=x, total=total)
print([tensor.numpy()[0, 0].item() for tensor in outputs.values()], {address % 64 for address in addresses})
"""
HOST_PROGRAMS = """
import dataclasses, pickle, modelkiln
from modelkiln.backends.tinygrad import loader
from modelkiln.backends.tinygrad.internals import counts, retarget
artifact = pickle.load(open("host.pkl", "rb"))
capture = artifact["run"].captured
def programs(): return [entry.without_after.src[0] for entry in capture._linear.src]
"""


@pytest.fixture(scope="module")
def fork(tmp_path_factory, session, new_cache):
    """A project on that tree, with a model that we built and a script's capture that has host programs."""
    project = Project(tmp_path_factory.mktemp("later"), new_cache())
    tree = later(project / "tree")
    project.environment["PYTHONPATH"] += f":{tree}"
    project.environment |= {"MODELKILN_COMPILER_TREE": tree, "CACHEDB": project / "cache.db", "PARALLEL": 0}
    onnx.save(onnx.parser.parse_model(COUNTER), project / "m.onnx")
    quietly(session, "model", project / "m.onnx", project / "m.pkl", "--container", "arena", "--compiler-tree", tree)
    project.python("-c", CAPTURE, "host.pkl", "CPU", env={"HCQ2": 1, "SUBMITTER_DEV": "CPU:1", "DEV": "CPU:CLANG"})
    return project


def test_a_session_carries_state(fork):
    script = """
import modelkiln
session = modelkiln.Session("m.pkl")
print([session(x=[[n] * 64])["next_total"][0, 0].item() for n in (2, 3, 4)])
"""
    assert fork.python("-c", script).out == "[2.0, 5.0, 9.0]\n"


def test_a_device_whose_allocator_cannot_copy(fork):
    fork.python("-c", CAPTURE, "other.pkl", "CPU:1")
    script = """
import modelkiln
results = [modelkiln.run("other.pkl", verify=False, x=[n, 0, 0, 1])["output"] for n in range(3)]
print([result.tolist()[::3] for result in results])
"""
    assert fork.python("-c", script).out == "[[0.0, 2.0], [2.0, 2.0], [4.0, 2.0]]\n"


def test_empty_outputs_get_memory_and_misaligned_memory_goes_through_a_copy(fork):
    assert fork.python("-c", ANY_MEMORY).out == "[5.0, -1.0, 3.0] {0}\n"


def test_the_scan_finds_a_captures_inputs(fork):
    model, host = scan_file(fork / "m.pkl"), scan_file(fork / "host.pkl")
    assert (model.inputs, host.inputs, model.devices) == ({"x", "total"}, {"x"}, {"CPU"})


def test_harden_refuses_host_programs_and_says_when_there_are_none(fork):
    assert "no host loop" in fork.modelkiln("harden", "m.pkl", "out.pkl").out
    error = fork.modelkiln("harden", "host.pkl", "refused.pkl", fails=True).err
    assert "a host program of an unknown tinygrad generation" in error and "deadline=30" in error
    assert not (fork / "refused.pkl").exists()


def test_a_loop_is_never_missed_nor_a_host_program_counted_as_a_kernel(fork):
    script = """
fence = capture._linear.src[0].without_after
def harden(call):
    capture._linear = capture._linear.replace(src=(call,))
    try: modelkiln.harden(artifact)
    except modelkiln.KilnError as error: print(error.cause)
harden(fence)
print(counts.count(artifact))
harden(fence.replace(arg=dataclasses.replace(fence.arg, hcq=None)))
"""
    marked, counted, unmarked = fork.python("-c", HOST_PROGRAMS + script).out.splitlines()
    assert "is a host program" in marked and counted == "{}" and "a loop is left over" in unmarked


def test_a_retargetable_model_builds_and_runs(fork, cli):
    tree = ("--compiler-tree", fork / "tree")
    loader = fork.write("loader.py", "import pickle\ndef load_oob(f): return pickle.load(f)")
    options = ("--retargetable", "--loader", f"{loader}:load_oob", *tree)
    assert ", verified" in cli("model", fork / "m.onnx", fork / "source.pkl", *options).out
    assert b"\x7fELF" not in (fork / "source.pkl").read_bytes() and b"\x7fELF" in (fork / "m.pkl").read_bytes()
    script = "import modelkiln; print(modelkiln.Session('source.pkl')(x=[[-2] * 64])['left'][0, 0])"
    assert fork.python("-c", script).out == "2.0\n"


def test_host_programs_are_compiled_again_by_the_compiler_that_they_were_written_for(fork):
    """The file's are in C, and this tree would give them to LLVM."""
    script = """
before = [program.src[-1].arg for program in programs()]
retarget.drop_cpu_binaries(artifact)
print({program.src[-1].op.name for program in programs()})
loader.compile_missing_binaries(artifact)
print([program.src[-1].arg for program in programs()] == before)
"""
    assert fork.python("-c", HOST_PROGRAMS + script).out == "{'SOURCE'}\nTrue\n"


def test_a_host_program_for_another_architecture_is_refused(fork):
    script = """
entry = next(entry for entry in capture._linear.src if entry.op.name == "AFTER")
program = entry.without_after.src[0]
foreign = entry.substitute({program: loader._for_architecture(program, "riscv64,generic")}, enter_calls=True)
capture._linear = capture._linear.replace(src=(foreign,))
pickle.dump(artifact, open("foreign.pkl", "wb"))
try: modelkiln.load("foreign.pkl", verify=False)
except modelkiln.KilnError as error: print(error.cause)
"""
    assert fork.python("-c", HOST_PROGRAMS + script).out.startswith("was built for riscv64 (generic)")


def test_captures_are_read_and_called(fork):
    script = """
import numpy as np
from modelkiln.backends.tinygrad.internals import inventory, signatures
assert "AFTER" in {entry.op.name for entry in capture._linear.src}
assert inventory.cpu_kernels(capture._linear) == programs()
plain = pickle.load(open("plain.pkl", "rb"))["run"].captured
replay = signatures.Replay(plain)
print(replay.signature.specs, replay(**replay.signature.tensors({"x": np.arange(4, dtype="f")})).tolist())
try: print(signatures.Signature(capture).specs)
except modelkiln.KilnError as error: print(error.cause)
# The later form of a host program's table of inputs.
call, table = capture._linear.src[0].without_after, ((plain._linear.src[0].src[-1], "CPU", 0),)
listing = call.replace(arg=dataclasses.replace(call.arg, hcq=dataclasses.replace(call.arg.hcq, inputs=table)))
capture._linear = capture._linear.replace(src=(listing,))
print(signatures.Signature(capture).specs)
"""
    fork.python("-c", CAPTURE, "plain.pkl", "CPU")
    assert fork.python("-c", HOST_PROGRAMS + script).out.splitlines() == [
        "{'x': ((4,), 'float32', 'CPU')} [0.0, 2.0, 4.0, 6.0]",
        "its host programs do not give the size of each input",
        "{'x': ((4,), 'float32', 'CPU')}",
    ]


def test_a_gpu_target_depends_on_the_compiler_of_its_host_programs(fork):
    script = """
        import sys
        from tinygrad import Context, Device, Tensor, helpers
        with Context(DEV=helpers.HCQ_RUNTIME_DEV.value):
            assert (Tensor([1, 2]) * 2).tolist() == [2, 4]
            open(sys.argv[1], "w").write(Device["CPU"].renderer.target.renderer)
    """
    command = ("script", "--target", "opencl", "--output", "host.txt", fork.write("host.py", script), "host.txt")

    def build(**variables):
        assert fork.modelkiln(*command, env={**opencl_variables(), **variables}).compiled
        return (fork / "host.txt").read_text(), "toolchain LLVM" in read_receipt(fork / "host.txt").key.facts

    assert build() == ("LLVM", True)
    assert build(MODELKILN_LLVM="off") == ("CLANG", False)
    assert build(MODELKILN_FLAGS="HCQ_RUNTIME_DEV=CPU:CLANG") == ("CLANG", False)
