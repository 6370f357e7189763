import json
import sys

import pytest

from tests.formats.readers import READERS
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")


@pytest.mark.slow
def test_damage_is_read_or_refused_within_the_caps(project):
    tallies = json.loads(project.python("-m", "tests.formats.fuzz", cwd=ROOT).out)
    assert tallies.keys() == READERS.keys()
    assert {name: set(tally) - {"read"} for name, tally in tallies.items()} == {name: {"refused"} for name in READERS}


def test_files_that_ask_for_much_are_handled_within_the_caps(project):
    outcomes = json.loads(project.python("-m", "tests.formats.oversized", cwd=ROOT).out)
    assert outcomes and {name: found for name, found in outcomes.items() if found != "refused"} == {}
