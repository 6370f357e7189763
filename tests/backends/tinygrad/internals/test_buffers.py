import pickle

import numpy as np
import pytest
from tinygrad import dtypes

from modelkiln.backends.tinygrad.internals.buffers import pickled_buffer

COUNT = 9_000_001


@pytest.mark.parametrize("stored", [bytes, bytearray, lambda data: pickle.PickleBuffer(bytearray(data))])
def test_a_large_buffer_loads_whole(stored):
    values = np.arange(COUNT, dtype=np.int32)
    buffer = pickled_buffer("CPU", COUNT, dtypes.int32, None, None, stored(values.data), 0)
    assert np.array_equal(buffer.numpy(), values)


def test_a_large_buffer_with_too_little_data_does_not_load():
    with pytest.raises(ValueError, match="is stored with"):
        pickled_buffer("CPU", COUNT, dtypes.int32, None, None, bytearray(4 * COUNT - 4), 0)
