import random

import pytest

from modelkiln.backends.tensorrt.recipes.pins import Pins
from modelkiln.backends.tensorrt.recipes.preflight import Preflight
from modelkiln.backends.tensorrt.recipes.profiles import Range, from_arguments, read_profiles
from modelkiln.backends.tensorrt.recipes.settings import Settings
from modelkiln.backends.tensorrt.worker.binding import NetworkInput, bind
from modelkiln.base.errors import KilnError

IDS = Range((1, 8), (1, 128), (8, 512))
INPUTS = [NetworkInput("ids", (-1, -1)), NetworkInput("mask", (-1, -1)), NetworkInput("bias", (3,))]


@pytest.mark.parametrize(
    "given",
    [
        {"in:0": ((1, 8), (1, 128), (8, 512))},
        [{"in:0": [[1, 8], [1, 128], [8, 512]]}],
        {"in:0": {"max": (8, 512), "min": (1, 8), "opt": "1X128"}},
        {"in:0": "1x8:1x128:8x512"},
        "in:0=1x8:1x128:8x512",
        "--minShapes='in:0':1x8 --optShapes=in:0:1x128 --maxShapes in:0:8x512",
    ],
)
def test_every_spelling_gives_one_profile(given):
    assert read_profiles(given) == [{"in:0": IDS}]


def test_random_ranges_survive_being_spelled():
    rng = random.Random(0)
    for _ in range(200):
        span = Range(*zip(*(sorted(rng.choices(range(600), k=3)) for _ in range(rng.randint(1, 5))), strict=True))
        assert from_arguments([("profile", f"x={span}")]) == [{"x": span}]


def test_naming_an_input_again_starts_the_next_profile():
    first, second = from_arguments([("profile", "a=1:2:3"), ("profile", "b=1"), ("shapes", "a:4,b:5")])
    assert first == {"a": Range((1,), (2,), (3,)), "b": Range((1,), (1,), (1,))}
    assert second == {"a": Range((4,), (4,), (4,)), "b": Range((5,), (5,), (5,))}
    assert len(read_profiles("--profile=0 --shapes=a:1 --profile=1 --shapes=b:2")) == 2


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"x": "4:2:8"}, "Keep min <= opt <= max in dimension 0"),
        ({"x": "1x2:2:8"}, "the same number of dimensions"),
        ({"x": ((1,), (2,))}, "Give min, opt and max"),
        ({"x": ((1.5,), (2,), (3,))}, "whole numbers"),
        ({"x": f"1:1:{2**63}"}, "whole numbers"),
        ("--minShapes=x:1 --optShapes=x:2", "lacks --maxShapes"),
        ("--fp16 --shapes=x:1", "cannot read the profile"),
        ([{}], "is not a profile"),
    ],
)
def test_a_bad_profile_is_refused(given, error):
    with pytest.raises(KilnError, match=error):
        read_profiles(given)


def test_an_exact_name_wins_over_a_pattern():
    fixed = Range((1, 1), (1, 1), (1, 1))
    assert bind([{"*": IDS, "mask": fixed}], INPUTS) == [{"ids": IDS, "mask": fixed}]


@pytest.mark.parametrize(
    ("profiles", "error"),
    [
        ([], '(?s)"ids" is dynamic in dimension 0 and 1.*"mask" is dynamic'),
        ([{"*": IDS}, {"ids": IDS}], '"mask" is dynamic .* in profile 1'),
        ([{"id": IDS}], 'The inputs are: "ids", "mask", "bias"'),
        ([{"*": IDS, "bias": Range((1,), (3,), (3,))}], r'"bias" is declared as \(3\)'),
        ([{"*": Range((1,), (1,), (1,))}], r'"ids" is declared as \(\?, \?\)'),
    ],
)
def test_a_profile_must_fit_the_inputs(profiles, error):
    with pytest.raises(KilnError, match=error):
        bind(profiles, INPUTS)


def test_settings_have_one_spelling():
    loose = Settings(precision="FP16", workspace="1GiB", compute_capabilities=["sm_120", 8.9, "89"])
    assert loose == Settings(precision="fp16", workspace=1 << 30, compute_capabilities=["12.0", "8.9"])


@pytest.mark.parametrize(
    ("kind", "options", "error"),
    [
        (Settings, {"precision": "int4"}, "Choose from: onnx, fp16, int8"),
        (Settings, {"precision": "int8", "refit": True}, "could not be refitted"),
        (Settings, {"tf32": "false"}, "Give True or False"),
        (Settings, {"optimization_level": 6}, "from 0 to 5"),
        (Settings, {"workspace": 0}, "number of bytes"),
        (Settings, {"compute_capabilities": "ampere"}, "not a compute capability"),
        (Settings, {"keep_fp32": "Pow"}, "no effect without fp16"),
        (Pins, {"onnx_sha256": "abc"}, "64 hex digits"),
        (Pins, {"checkpoint_sha256": "0" * 64}, "without checkpoint"),
        (Preflight.read, {"given": "HF_TOKEN=x true", "library": False}, "holds a token"),
        (Preflight.read, {"given": "A=1", "library": False}, "is not a command"),
    ],
)
def test_a_bad_option_is_refused(kind, options, error):
    with pytest.raises(KilnError, match=error):
        kind(**options)


def test_a_range_can_be_given_by_dimension_name():
    inputs = [
        NetworkInput("ids", (-1, -1), False, ("batch", "length")),
        NetworkInput("x", (-1, 3), False, ("batch", 3)),
    ]
    for given in ({"batch": (1, 1, 8), "length": "8:128:512"}, "batch=1:1:8,length=8:128:512"):
        assert bind(read_profiles(given), inputs) == [{"ids": IDS, "x": Range((1, 3), (1, 3), (8, 3))}]
    with pytest.raises(KilnError, match=r"no range for dimension 1 \(length\)"):
        bind(read_profiles({"batch": 4}), inputs)
    with pytest.raises(KilnError, match="min <= opt <= max"):
        bind(read_profiles({"batch": (8, 4, 1), "length": 1}), inputs)
