import json

from tests.kit import WARP
from tests.support import INSTALLED_TREE


def test_a_chunk_size_of_zero_is_refused(cli):
    assert "chunk size is 0" in cli(*WARP, "--output", "w.pkl", "--chunk-size", "0", fails=True).err


def test_the_help_of_a_subcommand_has_its_example(cli):
    assert "modelkiln release check . --target qcom" in cli("release", "check", "--help").out


def test_a_bundle_takes_a_name_with_a_colon_and_its_check_reports_receipts(cli):
    cli(*WARP, "--output", "a:b.pkl")
    cli("release", "build", "r.tar", "a:b.pkl")
    report = json.loads(cli("release", "check", "r.tar", "--json", "--compiler-tree", INSTALLED_TREE).out)
    assert [artifact["has_receipt"] for artifact in report["artifacts"]] == [True]
