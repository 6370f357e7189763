"""The SConstruct of a device repository: strict, scrubbed, and with its own ideas about SCons."""

import os
import re
import shutil
import site
import subprocess
import sys
import venv

import pytest

from tests.kit import leftovers, obedient_tree, write_model
from tests.support import SITE_SCONS, TINY_WARP, Project, copy_tree

SCONSTRUCT = """
    import os, SCons.Warnings
    SCons.Warnings.warningAsException(True)
    Decider("MD5-timestamp")
    CacheDir("scons cache")
    env = Environment(ENV={{"PATH": os.environ["PATH"]}}, tools=["modelkiln"])
    env.Replace(MODELKILN_COMPILER_TREE="#tinygrad repo", MODELKILN_CACHE={cache!r})
    SConscript("model d/SConscript", variant_dir="out dir", duplicate=int(ARGUMENTS.get("copy", 0)), exports="env")
"""
SCONSCRIPT = f"""
    import modelkiln
    Import("env")
    (model,) = [env.TinygradModel("a $$model.pkl", file, chunks=4096) for file in env.OnnxFiles("my models")]
    env.TinygradWarp("a warp.pkl", {TINY_WARP})
    env.Command("after", model, Action("touch $TARGET", None))
"""
TARGETS = ["out dir/a $model.pkl", "out dir/a warp.pkl"]


def snapshot(*folders):
    paths = [path for folder in folders for path in folder.rglob("*") if "site_scons" not in path.parts]
    return {path: path.is_file() and path.stat().st_ctime_ns for path in paths}


@pytest.fixture(scope="module")
def repo(tmp_path_factory, new_cache):
    repo = Project(tmp_path_factory.mktemp("device") / "my repo", None)
    repo.environment, repo.cache = {"PATH": os.defpath}, new_cache()
    shutil.copytree(SITE_SCONS, repo / "site_scons")
    repo.tree = snapshot(copy_tree(repo / "tinygrad repo"))
    write_model(repo / "model d/my models/a model.onnx", external="a model.data")
    repo.write("SConstruct", SCONSTRUCT.format(cache=str(repo.cache)))
    repo.write("model d/SConscript", SCONSCRIPT)
    before = snapshot(repo.folder, repo.cache)
    repo.dry_run = repo.scons("-n")
    repo.dry_run_wrote = snapshot(repo.folder, repo.cache).keys() - before.keys()
    # With no network at all, where the kernel lets us take it away.
    offline = ["unshare", "--map-root-user", "--net"]
    usable = shutil.which("unshare") and not subprocess.run([*offline, "true"], capture_output=True).returncode
    repo.first = repo.run(*(offline if usable else ()), sys.executable, "-m", "SCons", "-Q", "-j8", "--warn=all")
    return repo


def test_a_dry_run_names_the_work_and_writes_nothing(repo):
    assert repo.dry_run.text.splitlines() == [f"{target}: would be built (new)" for target in TARGETS]
    of_scons_itself = {"scons cache", "config", "CACHEDIR.TAG", ".sconsign.dblite"}
    assert {path.name for path in repo.dry_run_wrote} <= of_scons_itself


def test_one_short_line_a_target_and_no_warning(repo):
    lines = [line for line in repo.first.text.splitlines() if not re.search(r"\(\d+ s\)$", line)]
    assert sorted(re.sub(r"[\d.]+ s", "N s", line) for line in lines) == [
        f"{target}: compiled in N s, verified (new)" for target in TARGETS
    ]
    assert repo.scons("-j8").text == "scons: `.' is up to date.\n"
    repo.scons("-q")


def test_nothing_is_written_into_the_compiler_tree_or_left_behind(repo):
    assert snapshot(repo / "tinygrad repo") == repo.tree
    assert leftovers(repo.folder, repo.cache) == []
    assert not list(repo.folder.glob(".modelkiln*"))


def test_clean_removes_every_file_and_the_cache_restores_them(repo):
    def built():
        return {path.name: path.read_bytes() for path in (repo / "out dir").glob("a *")}

    before = built()
    repo.write("out dir/.a warp.pkl.kiln-tmp/out/a warp.pkl", "what a kill left")
    repo.scons("-c")
    assert list((repo / "out dir").iterdir()) == []
    assert repo.scons("copy=1").cached == TARGETS
    assert built() == before and len(before) > 5


def test_damage_that_the_timestamp_decider_misses_is_mended(repo):
    whole, status = (path := repo / TARGETS[1]).read_bytes(), path.stat()
    path.write_bytes(whole[:-1] + b"?")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    repo.scons("-q", fails=True)
    assert repo.scons("-n").out == f"{TARGETS[1]}: would be built (the file was edited)\n"
    notice, outcome = repo.scons().out.splitlines()
    assert outcome == f"{TARGETS[1]}: from the cache (the file was edited)"
    assert (repo / notice.partition("A copy is at ")[2]).read_bytes() == whole[:-1] + b"?"
    assert path.read_bytes() == whole


def test_what_depends_on_a_chunked_model_follows_its_weights(repo):
    before = (repo / "out dir/after").stat().st_ctime_ns
    write_model(repo / "model d/my models/a model.onnx", 1, external="a model.data")
    ran = repo.scons()
    assert ran.compiled == TARGETS[:1] and "(model d/my models/a model.data changed)" in ran.out
    assert (repo / "out dir/after").stat().st_ctime_ns != before


# A compile holds a folder that no other can make, and ends only once SCons has run another command beside it.
EXCLUSIVE = """
if compiling and not os.path.exists(f"seen{os.getpid()}"):
    os.mkdir(f"seen{os.getpid()}"), os.mkdir("alone")
    while not os.path.exists("other"): time.sleep(0.01)
    time.sleep(0.5)
    os.rmdir("alone")
"""


@pytest.mark.parametrize("scarce", ["MODELKILN_MEMORY=1G", "MODELKILN_FLAGS=DEV=PYTHON"], ids=["memory", "device"])
def test_compiles_take_turns_while_the_rest_runs_on_and_report_progress(project, scarce):
    obedient_tree(project / "tree", project.write("orders.py", EXCLUSIVE))
    for seed in (0, 1):
        write_model(project / f"m{seed}.onnx", seed)
    project.sconstruct("""
        import modelkiln.core.workspace
        modelkiln.core.workspace.PROGRESS_SECONDS = 0.3
        for name in ("m0", "m1"):
            env.TinygradModel(f"{name}.pkl", f"{name}.onnx", verify=False, MODELKILN_COMPILER_TREE="tree")
        env.Command("other", [], "until [ -d alone ]; do sleep 0.05; done; touch other")
    """)
    ran = project.scons("-j2", scarce, "MODELKILN_TIMEOUT=200", "m0.pkl", "m1.pkl", "other")
    assert ran.compiled == ["m0.pkl", "m1.pkl"] and len(list(project.folder.glob("seen*"))) == 2
    assert re.search(r"^m0.pkl: compiling.* \(\d+ s\)$", ran.out, re.MULTILINE)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ('env.TinygradWarp("w.pkl", sise=1)', "Its arguments are: target, frame, size,"),
        (f'env.TinygradWarp("w.pkl", {TINY_WARP}, MODELKILN_TARGET="gpu")', 'no target "gpu". Choose from cpu,'),
        (f'env.TinygradWarp("w.pkl", {TINY_WARP}, MODELKILN_COMPILER_TREE=".")', "holds no tinygrad/ package"),
        (f'env.TinygradWarp("w.pkl", {TINY_WARP}, MODELKILN_PYTHON="/bin/true")', "is not a working Python"),
        (f'env.TinygradWarp("w.pkl", {TINY_WARP}, MODELKILN_CACHE_SIZE="big")', "'big' is not a size"),
        (f'env.TinygradWarp("w.pkl", {TINY_WARP}, MODELKILN_MEMORY="big")', "'big' is not a size"),
        (f'[env.TinygradWarp("w.pkl", {TINY_WARP}, frames=n) for n in (1, 2)]', "is declared twice, differently"),
    ],
)
def test_a_mistake_gets_one_error(project, line, error):
    project.sconstruct(line)
    ran = project.scons(fails=True)
    assert error in ran.err and ran.text.count("scons: ***") == 1 and not list(project.folder.glob("*pkl*"))


def test_declaring_opens_no_device_and_imports_nothing_heavy(project):
    project.sconstruct(f"""
        import sys
        sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "ctypes.dlopen") and print(event))
        for name in ("cpu", "cuda", "metal", "qcom"):
            env.TinygradWarp(f"{{name}}.pkl", {TINY_WARP}, MODELKILN_TARGET=name)
            env.TinygradModel(f"{{name}}-model.pkl", "absent.onnx", MODELKILN_TARGET=name)
        print(sys.modules.keys() & {{"tinygrad", "numpy", "onnx", "onnxruntime"}})
    """)
    assert project.scons("-c").out == "set()\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins processes to cores")
def test_a_target_has_its_own_interpreter_cache_folder_and_cores(project):
    venv.create(project / "own python", symlinks=True)
    (packages,) = project.folder.glob("own python/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    orders = "open('seen', 'a').write(repr([sys.prefix, os.environ['CACHEDB'], *os.sched_getaffinity(0)]) + '\\n')"
    obedient_tree(project / "tree", project.write("orders.py", orders))
    core = max(os.sched_getaffinity(0))
    project.sconstruct(f"""
        tools = dict(compiler_tree="tree", python="#own python/bin/python", cache_dir="#caches", affinity=[{core}])
        env.TinygradWarp("w.pkl", {TINY_WARP}, MODELKILN_TARGET=modelkiln.Target("cpu", **tools))
        env["MODELKILN_COMSTR"] = "Baking $TARGET"
    """)
    assert project.scons().out.startswith("Baking w.pkl\n")
    expected = repr([str(project / "own python"), str(project / "caches/tinygrad/cache.db"), core])
    assert set((project / "seen").read_text().splitlines()) == {expected}


def test_an_interactive_session_looks_again_at_each_build(repo):
    repo.scons()
    with repo.start(sys.executable, "-m", "SCons", "-Q", "--interactive", stdin=subprocess.PIPE) as scons:
        out, _ = scons.communicate(f"build\nshell cp SConstruct '{TARGETS[1]}'\nbuild\nexit\n", timeout=600)
    assert "is up to date" in out and f"{TARGETS[1]}: from the cache (the file was cut short)" in out
