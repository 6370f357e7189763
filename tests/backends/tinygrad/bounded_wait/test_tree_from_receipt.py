"""Which tinygrad `modelkiln harden` rewrites with."""

import pytest

from tests.adreno_support import ARTIFACTS, TREE, device_checkout, receipt_of
from tests.support import INSTALLED_TREE


@pytest.mark.slow
def test_the_tree_is_the_receipts_unless_one_is_named(cli, tmp_path, tmp_path_factory, session):
    built = device_checkout(tmp_path_factory, session)

    def tree_used(source, output, *options):
        cli("harden", source, output, *options)
        return (tmp_path / receipt_of(tmp_path / output)["recipe"]["compiler_tree"]["$path"]).resolve()

    assert tree_used(built / ARTIFACTS[0], "once.pkl") == (built / TREE).resolve()
    assert tree_used("once.pkl", "twice.pkl") == (built / TREE).resolve()
    assert tree_used("once.pkl", "named.pkl", "--compiler-tree", INSTALLED_TREE) == INSTALLED_TREE.resolve()
