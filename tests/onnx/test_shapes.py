import pytest

from modelkiln import KilnError
from modelkiln.onnx.graph import Port
from modelkiln.onnx.shapes import bind_shapes

INPUTS = [Port("ids", "int64", ("batch", "sequence")), Port("mask", "int64", ("batch", "sequence"))]


@pytest.mark.parametrize(
    "shapes",
    [{"ids": (1, 8)}, {"batch": 1, "sequence": 8}, {"mask": [1, 8], "batch": 1}, {"ids": (1, 8), "batch": [1]}],
)
def test_one_size_reaches_every_dimension_of_its_name(shapes):
    assert bind_shapes(INPUTS, shapes) == {"ids": (1, 8), "mask": (1, 8)}


def test_inputs_may_disagree_on_a_name_that_an_exporter_reused():
    assert bind_shapes(INPUTS, {"ids": (1, 1), "mask": (1, 9)}) == {"ids": (1, 1), "mask": (1, 9)}


def test_a_frozen_input_needs_no_shape():
    assert bind_shapes([Port("x", "float32", (2,)), Port("rate", "int64", None)], {}, ["rate"]) == {"x": (2,)}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"batch": 1}, r'^input "ids" has no size for dimension 1 \("sequence"\)\. .* or --shape sequence=N$'),
        ({}, r'shapes=\{"batch": 1, "sequence": N\} or --shape batch=1 --shape sequence=N$'),
        ({"id": (1, 8)}, 'The inputs are: "ids", "mask"; the named dimensions are: "batch", "sequence"'),
        ({"ids": (1, 8, 1)}, r"declared as \(batch, sequence\)"),
        ({"ids": (1, 8), "sequence": 9}, '"sequence" is 9, but 8 in input "ids"'),
        ({"batch": (1, 2)}, "takes one size"),
    ],
)
def test_a_wrong_binding_is_explained(shapes, message):
    with pytest.raises(KilnError, match=message):
        bind_shapes(INPUTS, shapes)


def test_a_fixed_size_cannot_be_changed():
    with pytest.raises(KilnError, match=r"declared as \(\?, 3\)"):
        bind_shapes([Port("x", "float32", (None, 3))], {"x": (1, 4)})


def test_sizes_with_no_name_are_asked_for_as_a_whole_shape():
    with pytest.raises(KilnError, match=r"or --shape 'my x=1x3xNxN'$"):
        bind_shapes([Port("my x", "float32", (None, 3, None, "width"))], {})
