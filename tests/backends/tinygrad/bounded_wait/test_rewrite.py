"""What the rewrite accepts and refuses. Each case starts from a real capture; none is run."""

import collections
import dataclasses
import functools
import hashlib
import pickle
import types

import pytest
from tinygrad import Tensor, TinyJit
from tinygrad.codegen import do_to_program
from tinygrad.device import Device
from tinygrad.runtime import ops_cpu
from tinygrad.uop.ops import KernelInfo, Ops, UOp

import modelkiln
from modelkiln import KilnError
from modelkiln.backends.tinygrad import loader
from modelkiln.backends.tinygrad.loader import Watched, watch
from modelkiln.backends.tinygrad.worker.bounded_wait import rewrite, schedule_hcq2
from tests.backends.tinygrad.bounded_wait.starpilot_shape import in_starpilots_shape


@pytest.fixture
def fresh(hcq):
    return lambda: pickle.loads((hcq / "original.pkl").read_bytes())


def with_entries(artifact, change):
    capture = artifact["run"].captured
    capture._linear = capture._linear.replace(src=tuple(change(list(capture._linear.src))))
    return artifact


def compiled(function):
    return do_to_program(function().sink(arg=KernelInfo("hcq_submit"), tag=1), Device["CPU"].renderer)


def test_it_is_idempotent_and_a_new_timeout_replaces_the_old(fresh):
    artifact, direct = fresh(), fresh()
    first = modelkiln.harden(artifact)
    assert (first["status"], first["timeout_seconds"], first["host_programs_recompiled"]) == ("rewritten", 30, 3)
    assert first["captures"]["run"]["waits"] == {"fence": 1, "ring space": 2}
    once = artifact["run"].captured._linear
    assert modelkiln.harden(artifact) == {**first, "status": "already bounded", "host_programs_recompiled": 0}
    assert artifact["run"].captured._linear is once

    def binaries(each):
        return [entry.src[0].src[0].src[-1].arg for entry in each["run"].captured._linear.src]

    at_thirty = binaries(artifact)
    assert modelkiln.harden(artifact, 2)["status"] == modelkiln.harden(direct, 2)["status"] == "rewritten"
    assert binaries(artifact) == binaries(direct) != at_thirty


def test_the_payloads_include_the_kernels_that_toposort_misses(fresh):
    artifact = fresh()
    kernels = [call.src[0].src[0] for _, call, _ in artifact["run"].captured._linear.src[-1].arg.aux.kernels]
    with_entries(artifact, lambda entries: [entries[0], entries[-1]])  # no command buffer names them now
    hashes = modelkiln.harden(artifact)["captures"]["run"]["payload_sha256"]
    assert kernels and {hashlib.sha256(kernel.src[-1].arg).hexdigest() for kernel in kernels} < set(hashes)


def retagged(entry):
    return entry.replace(src=(entry.src[0], entry.src[1].rtag("doorbell"), *entry.src[2:]))


def stripped(entry):
    sink, lines, *rest = entry.src[0].src[0].src
    parameters = lines.replace(src=tuple(line for line in lines.src if line.op is Ops.PARAM))
    return schedule_hcq2.with_program(entry, entry.src[0].src[0].replace(src=(sink, parameters, *rest)))


def on_device(entry, device):
    return entry.replace(arg=dataclasses.replace(entry.arg, aux=dataclasses.replace(entry.arg.aux, device=(device,))))


LAST_ENTRY = {
    "hcq_fence has an unknown loop": retagged,
    "has an unknown loop, which is in its source but not in its UOps": stripped,
    "host program hcq_fence has an unknown loop": lambda fence: schedule_hcq2.with_program(
        fence, compiled(ops_cpu.wait_prog)
    ),
    "unknown loop, which counts to": lambda fence: schedule_hcq2.with_program(fence, compiled(ops_cpu.worker_prog)),
    "schedule entry 4 is of an unknown kind .CUSTOM_FUNCTION encdec": lambda fence: UOp.custom_function(
        "encdec"
    ).call(),
    "a loop is left over in program hcq_submit": lambda fence: fence.src[0].src[0].call(*fence.src[1:]),
    "the unexpected device NV": lambda fence: on_device(fence, "NV"),
    "an unknown form .*Use the watchdog": lambda fence: fence.replace(arg=dataclasses.replace(fence.arg, aux="new")),
    "merged into a submitter": lambda fence: fence.replace(
        arg=dataclasses.replace(fence.arg, name="hcq_submitter (4)")
    ),
}


@pytest.mark.parametrize("cause", LAST_ENTRY)
def test_a_fused_artifact_with_one_unknown_shape_is_refused_and_left_whole(fresh, cause):
    bad = with_entries(fresh(), lambda entries: [*entries, LAST_ENTRY[cause](entries[0])])
    fused = {"run_policy": fresh()["run"], (64, 48): bad["run"]}
    before = [jit.captured._linear for jit in fused.values()]
    with pytest.raises(KilnError, match=rf"^artifact, capture \(64, 48\): cannot bound its waits: .*{cause}"):
        modelkiln.harden(fused)
    assert [jit.captured._linear for jit in fused.values()] == before


def test_a_graph_that_has_run_is_refused():
    jit = TinyJit(lambda x: (x + 1).realize())
    for _ in range(2):
        jit(Tensor([1.0]).realize())
    with pytest.raises(KilnError, match="it has already run"):
        modelkiln.harden({"run": jit})


@pytest.mark.parametrize(
    ("extra", "expected", "cause"),
    [
        ({}, {"captures": 3}, "holds 1 captures, not the expected 3"),
        ({}, {"device": "qcom"}, "uses CPU, not the expected QCOM"),
        ({"execution_device": "QCOM"}, {}, "uses CPU, not the expected QCOM"),
        ({"run": None}, {}, "holds no captured TinyJit"),
    ],
)
def test_an_unexpected_device_or_count_is_refused(fresh, extra, expected, cause):
    with pytest.raises(KilnError, match=cause):
        modelkiln.harden({**fresh(), **extra}, **expected)


@pytest.mark.parametrize(
    "hide", [lambda jit: types.SimpleNamespace(run=jit), lambda jit: jit.__call__, lambda jit: lambda: jit()]
)
def test_a_capture_out_of_reach_is_never_left_unprotected(fresh, hide):
    artifact = {**fresh(), "other": hide(fresh()["run"])}
    for protect in (modelkiln.harden, lambda each: watch(each, 30)):
        with pytest.raises((KilnError, loader.KilnError), match="a capture lies inside an object"):
            protect(artifact)


def test_nested_captures_get_both_the_watchdog_and_the_rewrite(fresh):
    pair = collections.namedtuple("Pair", "run size")(fresh()["run"], 3)
    artifact = {"a": collections.OrderedDict(b=[functools.partial(fresh()["run"])]), "c": pair}
    watch(artifact, 30)
    assert isinstance(artifact["a"]["b"][0], Watched) and isinstance(artifact["c"].run, Watched)
    assert modelkiln.harden(artifact)["captures"].keys() == {"a.b.0", "c.0"}


def test_the_final_checks_catch_a_faulty_rewrite(fresh, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KilnError, match="a loop is left over"):
        patch.setattr(rewrite, "with_deadline", lambda program, limit: program)
        modelkiln.harden(fresh())
    right = schedule_hcq2.with_program
    monkeypatch.setattr(schedule_hcq2, "with_program", lambda entry, new: entry.replace(src=right(entry, new).src[:1]))
    with pytest.raises(KilnError, match="would change a GPU payload"):
        modelkiln.harden(fresh())


def test_starpilots_fence_is_recognised_and_marked_as_untested(fresh):
    fused = {key: in_starpilots_shape(fresh()) for key in ("run_policy", (1928, 1208), (1344, 760))}
    report = modelkiln.harden({**fused, "execution_device": "QCOM"})
    assert report["generations"] == ["StarPilot 9d0446a (untested against that tree)"]
    assert [capture["waits"] for capture in report["captures"].values()] == [{"fence": 1}] * 3
    for jit in fused.values():
        (entry,) = jit.captured._linear.src
        assert entry.op is Ops.AFTER and "30000000000 ns" in entry.src[0].src[0].src[2].arg


def test_starpilots_shape_is_held_to_its_description(fresh):
    no_loop = fresh()["run"].captured._linear.src[1].src[0].src[0]
    for artifact, cause in (
        ({"run": in_starpilots_shape(fresh(), tag="signal")}, "has an unknown loop"),
        ({"run": in_starpilots_shape(fresh(), device="AMD")}, "waits on the unexpected device"),
        ({"run": in_starpilots_shape(fresh(), program=no_loop)}, "has 0 loops, not one fence"),
        ({"run_policy": in_starpilots_shape(fresh()), "execution_device": "QCOM"}, "holds 1 captures, not 3"),
        ({"run_policy": in_starpilots_shape(fresh())}, "its execution_device is None"),
    ):
        with pytest.raises(KilnError, match=cause):
            modelkiln.harden(artifact)
