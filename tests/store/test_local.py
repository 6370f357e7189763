import dataclasses
import json
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelkiln.base.blob_cache import BlobCache
from modelkiln.core.pipeline import build
from modelkiln.frontends.cli.main import main
from modelkiln.store.local import LAYOUT, LocalStore
from tests.kit import leftovers
from tests.support import SITE_SCONS
from tests.toy import session_with, toy_recipe


def once(recipe, cache, name, **variables):
    """Build in a new session, into a new file."""
    recipe = dataclasses.replace(recipe, output=recipe.output.with_name(name))
    with session_with(cache, **variables) as session:
        how = build(recipe, session).how
    assert recipe.output.read_text().endswith(f"source0000 {recipe.option}")
    return how


@pytest.mark.parametrize("section", ["artifacts", "receipts", "bytecode", "code", "memo"])
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-2] + b"?" + data[-1:]], ids=["empty", "bit"])
def test_a_corrupt_entry_is_a_miss_and_is_replaced(tmp_path, section, damage):
    recipe, cache = toy_recipe(tmp_path), tmp_path / "cache"
    once(recipe, cache, "a")
    damaged = {path: damage(path.read_bytes()) for path in (cache / LAYOUT / section).rglob("*") if path.is_file()}
    assert damaged
    for path, data in damaged.items():
        path.write_bytes(data)
    if section == "bytecode":
        recipe = dataclasses.replace(recipe, option="other")
    assert once(recipe, cache, "b") == ("from the cache" if section in ("code", "memo") else "compiled")
    if section != "code":  # it is not read while the files are the same
        assert all(not path.exists() or path.read_bytes() != data for path, data in damaged.items())
    assert once(recipe, cache, "c") == "from the cache"


def test_concurrent_builds_of_one_key_compile_once(tmp_path):
    recipe = toy_recipe(tmp_path, during="import time; time.sleep(0.3)")
    with ThreadPoolExecutor(4) as threads:
        ways = sorted(threads.map(lambda name: once(recipe, tmp_path / "cache", name), "abcd"))
    assert ways == ["compiled", *["from the cache"] * 3]
    assert leftovers(tmp_path) == []


def test_concurrent_builds_of_one_file_take_turns(tmp_path):
    recipe = toy_recipe(tmp_path, during="import time; time.sleep(0.3)")
    with ThreadPoolExecutor(3) as threads:
        ways = sorted(threads.map(lambda _: once(recipe, "off", "same"), range(3)))
    assert ways == ["compiled", "up to date", "up to date"]


HOLDER = """
import sys, time
from pathlib import Path
from modelkiln.base.blob_cache import writing
from modelkiln.store.local import LocalStore
store = LocalStore(Path(sys.argv[1]), 1 << 20)
with store.claim("key", print, 60), writing(store.root / "artifacts", "blob") as file:
    print("holding", flush=True)
    time.sleep(600)
"""


def test_locks_and_unfinished_files_die_with_their_process(tmp_path):
    store, waits = LocalStore(tmp_path, 1 << 20), []
    command, environment = [sys.executable, "-c", HOLDER, tmp_path], {"PYTHONPATH": str(SITE_SCONS)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline() == b"holding\n"
            store.prune(0)
            assert len(leftovers(tmp_path)) == 2
            with store.claim("key", waits.append, 0.2):  # a holder that never ends is not waited for
                assert holder.poll() is None and waits[0].startswith(f"process {holder.pid} (python")
            with store.claim("key", lambda _: holder.kill(), 60):
                assert holder.wait() == -signal.SIGKILL
        finally:
            holder.kill()
    store.close()
    assert leftovers(tmp_path) == []


def test_the_cap_evicts_the_least_recently_used(tmp_path):
    toy, cache = toy_recipe(tmp_path), tmp_path / "cache"
    first, second, third = (dataclasses.replace(toy, option=letter * 200_000) for letter in "abc")
    cap = {"MODELKILN_CACHE_SIZE": "1100K"}  # each takes 400K: the artifact, and the option in its receipt
    assert [once(first, cache, "1", **cap), once(second, cache, "2", **cap)] == ["compiled"] * 2
    assert once(first, cache, "3", **cap) == "from the cache"
    once(third, cache, "4", **cap)
    assert sum(entry.size for entry in LocalStore(cache, 0).entries()) <= 1100 * 1024
    assert [once(recipe, cache, "5") for recipe in (first, third, second)] == [*["from the cache"] * 2, "compiled"]


@pytest.mark.parametrize("fault", ["a file", "sections are files", "no room under the cap"])
def test_an_unusable_cache_fails_no_build(tmp_path, fault):
    recipe, cache = toy_recipe(tmp_path), tmp_path / "cache"
    if fault == "a file":
        cache.write_text("")
    elif fault == "sections are files":
        (cache / LAYOUT).mkdir(parents=True)
        for section in ("artifacts", "receipts", "locks", "memo", "code", "bytecode"):
            (cache / LAYOUT / section).write_text("")
    size = "1" if fault.startswith("no room") else "1G"
    assert [once(recipe, cache, name, MODELKILN_CACHE_SIZE=size) for name in "ab"] == ["compiled"] * 2


def test_stats_and_prune(tmp_path, monkeypatch, capsys):
    once(toy_recipe(tmp_path), cache := tmp_path / "cache", "a")
    (cache / "theirs.txt").write_text("not ours")
    monkeypatch.setenv("MODELKILN_CACHE", str(cache))

    def stats():
        capsys.readouterr()
        assert main(["cache", "stats", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert stats()["artifacts"] == {"count": 1, "size": os.path.getsize(tmp_path / "a")}
    assert main(["cache", "prune"]) == 0 and stats()["artifacts"]["count"] == 1
    assert main(["cache", "prune", "--max-size", "lots"]) == 1 and "not a size" in capsys.readouterr().err
    assert main(["cache", "prune", "--max-size", "0"]) == 0 and stats()["size"] == 0
    assert (cache / "theirs.txt").exists()


@pytest.mark.parametrize(("folder", "cache"), [(0o755, 0o700), (0o2755, 0o700), (0o2775, 0o2770)])
def test_only_a_setgid_folder_that_its_group_may_write_is_shared(tmp_path, folder, cache):
    tmp_path.chmod(folder)
    (tmp_path / LAYOUT).mkdir(0o755)  # as earlier releases left it
    store = LocalStore(tmp_path, 1 << 20)
    assert stat.S_IMODE(store.root.stat().st_mode) == cache
    assert (store.root / BlobCache(store.root).private("printed")).stat().st_mode & 0o77 == 0
