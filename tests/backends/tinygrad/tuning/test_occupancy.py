"""CUDA's default for long sums, run by tinygrad's Python emulator, which has thread groups too."""

import math

import pytest
from tinygrad import Device, Tensor

from modelkiln.backends.tinygrad.internals.choices import format_opts, program_for
from modelkiln.backends.tinygrad.internals.occupancy import spread
from modelkiln.backends.tinygrad.internals.scheduling import unoptimised
from modelkiln.backends.tinygrad.internals.trial import Trial


def empty(*shape):
    return Tensor.empty(*shape, device="PYTHON")


def kernel_of(tensor):
    return tensor.schedule_linear().src[-1].src[0], Device["PYTHON"].renderer


def threads(program):
    return math.prod(program.arg.global_size) * math.prod(program.arg.local_size)


def test_a_deep_convolution_of_a_small_image_gets_more_threads():
    kernel = kernel_of(empty(1, 512, 7, 7).conv2d(empty(512, 512, 3, 3), padding=1))
    ours = program_for(kernel, format_opts(spread(unoptimised(kernel))))
    assert threads(ours) >= 10 * threads(program_for(kernel, "default"))


def test_it_gives_the_same_sums():
    kernel = kernel_of(empty(1, 16, 2, 2).conv2d(empty(3, 16, 3, 3), padding=1))
    assert "GROUP" in (choice := format_opts(spread(unoptimised(kernel))))
    assert Trial(kernel, program_for(kernel, "none"), 1e-3).agrees(program_for(kernel, choice))


@pytest.mark.parametrize(("rows", "depth"), [(64, 16), (2048, 2048)], ids=["short", "already wide"])
def test_other_sums_are_left_to_tinygrad(rows, depth):
    assert spread(unoptimised(kernel_of(empty(rows, depth) @ empty(depth, rows)))) is None
