import shutil

import pytest

from modelkiln.core.receipt import read_receipt
from tests.support import SITE_SCONS


@pytest.mark.slow
def test_an_edit_to_our_code_generator_makes_new_kernels_and_another_edit_does_not(project):
    shutil.copytree(SITE_SCONS, ours := project / "ours", ignore=shutil.ignore_patterns("__pycache__"))

    def kernels_after_editing(name):
        (path,) = ours.rglob(name)
        path.write_text(f"{path.read_text()}\nEDITED = True\n")
        warp = ("warp", "--frame", "64x48", "--warp-to", "32x16", "--output", "w.pkl", "--flags=NATIVE=0")
        assert project.modelkiln(*warp, env={"PYTHONPATH": ours}).compiled == ["w.pkl"]
        return read_receipt(project / "w.pkl").cost["kernels"]

    assert kernels_after_editing("warmup.py") == {"generated": 2, "reused": 0}
    assert kernels_after_editing("warmup.py") == {"generated": 0, "reused": 2}
    assert kernels_after_editing("exact.py") == {"generated": 2, "reused": 0}
    assert not [name for name in read_receipt(project / "w.pkl").reads if "diagnose" in name or "shipping" in name]
