"""The table of errors in the manual, and random graphs on edge values."""

import re

import pytest

from tests import trees
from tests.support import ROOT, opencl_variables

SLOW = pytest.mark.slow


def tool(project, name, *arguments, env=None):
    variables = {"PYTHONPATH": f"{ROOT}:{project.environment['PYTHONPATH']}", **(env or {})}
    return project.python("-m", f"tools.edges.{name}", *arguments, env=variables).out


def errors_in(table):
    """Each operator's errors in float16 and in float32."""
    rows = re.findall(r"^\| (`.*`) \| ([\d.e+inf]+) \| ([\d.e+inf]+) \|", table, re.MULTILINE)
    return {op: (float(half), float(single)) for ops, half, single in rows for op in re.findall(r"\w+", ops)}


@pytest.mark.parametrize("version", [None, pytest.param("0.12.0", marks=SLOW)])
def test_no_operator_is_worse_than_the_manual_says(project, version):
    options = ["--compiler-tree", trees.release(version)] if version else []
    measured, stated = (
        errors_in(tool(project, "errors", *options)),
        errors_in((ROOT / "docs/checks.md").read_text()),
    )
    assert len(measured) > 40 and measured.keys() == stated.keys()
    assert {op: found for op, found in measured.items() if found[0] > stated[op][0] or found[1] > stated[op][1]} == {}


def test_random_graphs_are_right(project):
    assert "60 of 60 graphs are right" in tool(project, "differential", "--graphs=60")


@SLOW
@pytest.mark.parametrize("version", ["0.11.0", "0.12.0"])
def test_random_graphs_are_right_on_an_older_tree(project, version):
    options = ["--graphs=20", "--compiler-tree", trees.release(version)]
    assert "20 of 20 graphs are right" in tool(project, "differential", *options)


@SLOW
def test_random_graphs_are_right_through_a_c_compiler_with_no_exact_division(project):
    options = ["--first=200", "--graphs=40", "--target=opencl"]
    assert "40 of 40 graphs are right" in tool(project, "differential", *options, env=opencl_variables())
