"""A seeded sample of ONNX's conformance suite, and the tool's ability to tell a wrong artifact."""

import dataclasses
import random
import re
from collections import Counter

import pytest

from tools import conformance
from tools.conformance import FROZEN, LIBRARY, REFUSED, RIGHT, WRONG

SAMPLE = 24
# tinygrad's own front end compiles these kinds to wrong answers, with no error.
SILENTLY_WRONG = r"test_attention_4d_(gqa|softcap)"


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in conformance.collect()}


@pytest.mark.slow
def test_a_seeded_sample_is_right_or_refused(cases, session, tmp_path):
    sample = random.Random(0).sample(list(cases.values()), SAMPLE)
    results = {case.name: conformance.judge(case, session, tmp_path) for case in sample}
    counts = Counter(outcome for outcome, _ in results.values())
    others = {name: result for name, result in results.items() if result[0] not in (RIGHT, FROZEN)}
    assert counts.keys() <= {RIGHT, FROZEN, REFUSED}, others
    assert counts[RIGHT] + counts[FROZEN] >= 0.75 * SAMPLE, others
    assert not [note for outcome, note in others.values() if "differs from" in note]


@pytest.mark.slow
def test_a_seeded_sample_is_right_through_libraries_too(cases, session, tmp_path):
    sample = random.Random(1).sample(list(cases.values()), SAMPLE // 4)
    results = {case.name: conformance.judge(case, session, tmp_path, LIBRARY) for case in sample}
    counts = Counter(outcome for outcome, _ in results.values())
    assert counts.keys() <= {RIGHT, FROZEN, REFUSED} and counts[REFUSED] <= 1, results


def test_what_tinygrad_alone_gets_wrong_is_right(cases, session, tmp_path):
    chosen = [case for name, case in cases.items() if re.fullmatch(SILENTLY_WRONG, name)]
    assert [conformance.judge(case, session, tmp_path)[0] for case in chosen] == [RIGHT, RIGHT]


def test_one_of_our_kernels_may_compute_a_constant(cases, session, tmp_path):
    assert conformance.judge(cases["test_unique_length_1"], session, tmp_path)[0] == RIGHT


def test_an_artifact_that_disagrees_with_the_suite_counts_as_wrong(cases, session, tmp_path):
    inputs, (output,) = cases["test_relu"].data_sets[0]
    altered = dataclasses.replace(cases["test_relu"], data_sets=[(inputs, [output * 1.01])])
    assert conformance.judge(altered, session, tmp_path)[0] == WRONG
