"""A build with nothing to do goes by file stamps. Any change must still be seen."""

import pytest

from tests.support import TINY_WARP, Project, copy_tree, edit_in_place

SCONSTRUCT = f"""
import sys
def tell(event, arguments):
    if event == "open" and str(arguments[0]).endswith("whole.pkl.receipt.json"):
        print("opened the receipt")
sys.addaudithook(tell)
env["MODELKILN_COMPILER_TREE"] = "tree"
env.TinygradWarp("out/whole.pkl", {TINY_WARP})
chunked = env.TinygradWarp("out/split.pkl", {TINY_WARP}, chunks=int(ARGUMENTS.get("chunks", 1024)))
if ARGUMENTS.get("patch"):
    def patch(target, source, env):
        with open("tree/tinygrad/tensor.py", "a") as file:
            file.write("PATCHED = 1\\n")
    step = env.Command("patched", "out/whole.pkl", [Action(patch, None), Touch("$TARGET")])
    patched = File("tree/tinygrad/tensor.py")
    if ARGUMENTS["patch"] == "through a source":
        env.Depends(patched, step)
    waited_for = {{"directly": lambda: step, "as a side effect": lambda: env.SideEffect(patched, step)}}
    env.Requires(chunked, waited_for.get(ARGUMENTS["patch"], lambda: patched)())
"""


def settle(project):
    """Build until the receipts are no longer read."""
    runs = (project.scons() for _ in range(4))
    assert any("opened the receipt" not in ran.out and "is up to date" in ran.out for ran in runs)


@pytest.mark.slow
def test_each_change_is_seen_after_stamps_have_settled(tmp_path):
    project = Project(tmp_path / "project", tmp_path / "cache")
    copy_tree(project / "tree")
    project.sconstruct(SCONSTRUCT)
    out = project / "out"
    changes = {
        "the file was edited": lambda: edit_in_place(out / "whole.pkl", b"metadata", b"metadatb"),
        "a stale chunk manifest hides the file": lambda: (out / "whole.pkl.chunkmanifest").write_text("1"),
        "stale chunks lie beside it": (out / "split.pkl.chunk01of99").touch,
        "a whole file lies beside the chunks": (out / "split.pkl").touch,
        "a chunk is missing": lambda: min(out.glob("split.pkl.chunk0*")).unlink(),
        "no valid receipt": lambda: edit_in_place(out / "whole.pkl.receipt.json", b"modelkiln key", b"modelkiln kez"),
    }
    for reason, change in changes.items():
        settle(project)
        change()
        assert reason in project.scons().out
    settle(project)
    assert "the chunk size changed" in project.scons("chunks=2048").out
    settle(project)
    assert "must be bounded" in project.scons("MODELKILN_REQUIRE=bounded", fails=True).text
    for how in ("directly", "as a side effect", "through a source"):
        settle(project)
        (project / "patched").unlink(missing_ok=True)
        assert "out/split.pkl" in project.scons(f"patch={how}", "out/split.pkl.chunkmanifest").compiled
