"""The oracle's answers in the cache."""

import numpy as np
import pytest

from modelkiln.core.receipt import read_receipt
from tests.onnx_models import floats, save
from tests.trees import release

# Rounding is large beside these small differences, so the check has to measure it.
CANCELS = """(float[8,256] x) => (float[8,64] y) {
    a = MatMul(x, w) b = MatMul(x, v) c = Tanh(a) d = Tanh(b) y = Sub(c, d)
}"""


@pytest.mark.slow
def test_another_folder_and_tree_ask_nothing_again_and_new_weights_ask_all(project):
    def build(folder, seed, *options):
        (project / folder).mkdir()
        w = floats(256, 64, seed=seed) / 16
        save(project / folder / "m.onnx", CANCELS, w=w, v=w * np.float32(1.00002))
        project.modelkiln("model", f"{folder}/m.onnx", f"{folder}/m.pkl", *options)
        assert "measured rounding" in read_receipt(project / folder / "m.pkl").checks[0].note
        cache = project.folder / project.environment["MODELKILN_CACHE"]
        # An answer that is given again replaces its file.
        return {(path.name, path.stat().st_ino) for path in cache.glob("*/oracle/*") if path.is_file()}

    first = build("first", 0)
    assert len(first) > 6
    assert build("second", 0, "--compiler-tree", release("0.13.0")) == first
    assert len(build("third", 1) - first) == len(first)
