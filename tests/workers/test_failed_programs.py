"""A subprocess that fails is quoted in the error."""

import os
import shlex
import sys

import pytest

from modelkiln.base.errors import KilnError
from modelkiln.core.job import Job
from modelkiln.toolchain.programs import output_of
from tests.support import any_clang
from tests.toy import session_with, toy_runtime, toy_tree
from tests.toy_task import Call

BAD_C = "int f(void) { return missing_name; }" + "\nint g(void) { return other; }" * 9
COMPLAINT = "undeclared identifier 'missing_name'"
CLANG = [any_clang(), "-c", "-x", "c", "-", "-o", "-"]


def test_a_probe_quotes_the_first_error():
    with pytest.raises(KilnError, match=COMPLAINT) as raised:
        output_of(CLANG, os.environ, BAD_C)
    assert "\n" not in str(raised.value) and len(str(raised.value)) < 1000


@pytest.mark.parametrize(
    ("code", "said"), [("print('on stdout'); exit(2)", "on stdout"), ("int('x')", "ValueError: invalid literal[^;]*")]
)
def test_a_probe_quotes_stdout_and_no_traceback(code, said):
    with pytest.raises(KilnError, match=rf"failed \({said}\)$"):
        output_of([sys.executable, "-c", code], os.environ)


@pytest.mark.parametrize(
    "code",
    [
        "subprocess.check_output({})",
        "subprocess.check_output({}, stderr=subprocess.STDOUT)",
        "subprocess.run({}, capture_output=True, check=True)",
        "try: subprocess.check_output({})\nexcept Exception: raise KilnError('node 3 failed') from None",
    ],
)
def test_a_job_quotes_its_subprocess_wherever_the_text_went(tmp_path, code):
    code = code.format(f"{CLANG!r}, input={BAD_C.encode()!r}")
    arguments = {"code": f"import subprocess\nfrom modelkiln.base.errors import KilnError\n{code}"}
    with session_with("off") as session:
        job = Job(toy_runtime(toy_tree(tmp_path / "tree"), session), Call("tinygrad", "evaluate", arguments))
        with pytest.raises(KilnError, match=f"clang failed with status 1: .*{COMPLAINT}"):
            session.workers.run(job, tmp_path, lambda status: None)


@pytest.mark.parametrize("workers", ["fork", "spawn"])
def test_a_build_quotes_clang(project, workers):
    """This clang passes the probe, and is given an option that it does not know for each real kernel."""
    script = f'#!/bin/sh\ncase "$*" in *-O2*) set -- -mno-such-option "$@";; esac\nexec {shlex.quote(CLANG[0])} "$@"\n'
    (clang := project.write("clang", script)).chmod(0o755)
    variables = {"MODELKILN_CC": clang, "MODELKILN_LLVM": "off", "MODELKILN_WORKERS": workers}
    ran = project.modelkiln("warp", "--frame=64x48", "--warp-to=32x16", "--output=w.pkl", env=variables, fails=True)
    assert "error: unknown argument: '-mno-such-option'" in ran.err and not (project / "w.pkl").exists()
