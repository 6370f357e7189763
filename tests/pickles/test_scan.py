import io
import os
import pickle

import pytest

from modelkiln.base.errors import KilnError
from modelkiln.pickles import graph
from modelkiln.pickles.graph import Global
from modelkiln.pickles.scan import scan, scan_file
from tests.formats.samples import STORED, with_device


def scan_bytes(data):
    return scan(io.BytesIO(data), len(data), "m.pkl")


@pytest.mark.parametrize("name", ["plain", "plain_protocol_3", "frames", "arena"])
def test_stored_samples(name):
    found = scan_file(STORED / f"{name}.pkl")
    assert found.keys == ("metadata", "run", "input_specs", "output_specs")
    assert found.devices == {"CPU"}
    assert {buffer.size for buffer in found.buffers} == {32, 256}
    assert found.globals[Global("tinygrad.engine.jit", "CapturedJit")].argument_counts == {4}
    assert found.globals[Global("tinygrad.renderer", "Estimates")].field_sets == {("ops", "lds", "mem")}


def test_devices_lose_their_index():
    assert scan_bytes(with_device((STORED / "plain.pkl").read_bytes(), "CPU", "QCOM:1")).devices == {"QCOM"}


def test_text_that_spells_a_device_is_no_device():
    found = scan_bytes(pickle.dumps({"METAL": {"device": "METAL"}, (1928, 1208): 1}))
    assert (found.devices, found.keys) == (frozenset(), ("METAL", (1928, 1208)))


def test_nothing_in_the_pickle_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert list(scan_bytes(pickle.dumps(MakesAFolder())).globals) == [Global("posix", "mkdir")]
    assert not (tmp_path / "made").exists()


def test_too_many_opcodes_are_refused(monkeypatch):
    monkeypatch.setattr(graph, "MOST_OPCODES", 100)
    with pytest.raises(KilnError, match="more than 100 opcodes"):
        scan_bytes(pickle.dumps(list(range(200))))
