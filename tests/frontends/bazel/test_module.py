"""Bazel 9, with modelkiln as a module and persistent workers."""

import hashlib
import importlib.util
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from modelkiln.core.receipt import read_receipt
from modelkiln.pickles.scan import scan_file
from tests.cameras.support import write_camera_info
from tests.formats.samples import write_model
from tests.frontends.bazel.scripts import runs_scripts_and_writes_a_bare_pickle
from tests.frontends.bazel.workspace import PRODUCTS
from tests.hub.server import REPO
from tests.onnx_models import save
from tests.support import copy_tree, edit_in_place, need

pytestmark = pytest.mark.slow

WARP = ("warp", "--frame", "64x48", "--warp-to", "32x16", "--border-fill", "16", "--output")
LOAD = (
    'load("@modelkiln//tools/bazel:defs.bzl", "release_bundle", "tensorrt_plan", "tinygrad_model", "tinygrad_warp")\n'
)


def test_the_rules_build_what_the_other_front_ends_do(start_bazel, cli, project, by_hand, hub):
    need(importlib.util.find_spec("tensorrt_rtx"), "tensorrt-rtx is not installed")
    need(importlib.util.find_spec("tinymesa"), "tinymesa is not installed")
    bazel = start_bazel("9.0.0")
    bazel.vendor_as_the_manual_says()
    bazel.append("MODULE.bazel", MODULE)
    bazel.environment["MODELKILN_PYTHON"] = "not-this-one"
    pin_on_the_hub(bazel, cli, hub, write_model(project / "hub/onnx/model.onnx", external=True).parent)

    assert bazel.build("//...", "//:engine").ran == dict.fromkeys(("net", "warp", "release", "engine"), "worker")
    assert bazel.build("//...").ran == {}
    matches_scons_and_the_command_line(bazel, cli, project, by_hand)
    fetches_through_bazels_downloader(bazel, hub)
    takes_the_other_options(bazel, cli)
    follows_a_cameras_calibration(bazel)
    tells_other_rules_where_the_files_are(bazel)
    builds_for_the_platform(bazel)
    never_builds_for_the_executor_by_mistake(bazel)
    runs_tests_and_commands(bazel)
    sees_only_declared_inputs(bazel)
    imports_from_a_package(bazel, cli)
    runs_scripts_and_writes_a_bare_pickle(bazel)


def matches_scons_and_the_command_line(bazel, cli, project, by_hand):
    shutil.copy(bazel.path / "net.onnx", project.folder)
    project.sconstruct("""
        net = env.TinygradModel("net.pkl", "net.onnx", shapes={"x": (1, 32)}, container="frames")
        warp = env.TinygradWarp("warp.pkl", frame=modelkiln.Nv12.for_camera(64, 48), size=(32, 16), border_fill=16)
        env.ReleaseBundle("release.tar", [net, warp])
    """)
    project.scons()
    assert bazel.products() == {name: (project / name).read_bytes() for name in PRODUCTS} == by_hand
    cli("plan", project / "net.onnx", project / "engine.plan", "--profile=x=1x32:4x32:8x32", "--compute-capability=8.9")
    for name in ("net.pkl", "warp.pkl", "engine.plan"):
        assert read_receipt(bazel.output(name)).key == read_receipt(project / name).key


MODULE = f"""
use_extension("@modelkiln//tools/bazel:extensions.bzl", "host").python(path = {json.dumps(sys.executable)})
hub_files = use_repo_rule("@modelkiln//tools/bazel:repositories.bzl", "hub_files")
NAMES = ["tiny", "again", "offline"]
[hub_files(name = n, repo = "{REPO}", patterns = ["onnx/*.onnx"], lock = "//:hub.lock.json") for n in NAMES]
"""


def pin_on_the_hub(bazel, cli, hub, folder):
    """A private repository, and its lock file. Bazel's machine has a token, and has fetched nothing."""
    hub.push({f"onnx/{path.name}": path.read_bytes() for path in folder.iterdir()})
    cli("hub", REPO, "onnx/*.onnx", "--lock", bazel.path / "hub.lock.json")
    hub.token, hub.downloads[:] = "hf_secret", []
    bazel.environment |= {"HF_HOME": str(bazel.folder / "hub-home"), "HF_ENDPOINT": hub.url, "HF_TOKEN": hub.token}


def fetches_through_bazels_downloader(bazel, hub):
    cache = f"--repository_cache={bazel.folder / 'repository-cache'}"
    bazel.build("@tiny//:all_files", cache, "--norepository_disable_download")
    assert sorted(hub.downloads) == ["onnx/model.bin", "onnx/model.onnx"]
    bazel.build("@again//:all_files", cache)  # with downloads turned off
    assert len(hub.downloads) == 2 and not list(bazel.folder.glob("hub-home/**/*.onnx"))
    bazel.build("@offline//:all_files", f"--repo_env=HF_HOME={hub.home}", "--repo_env=HF_HUB_OFFLINE=1")


def takes_the_other_options(bazel, cli):
    cli("keygen", bazel.path / "more/key")
    bazel.write("more/export.json", "{}")
    bazel.write("more/net/config.pbtxt", 'backend: "tensorrt"')
    bazel.write("more/net.tuning", "modelkiln tuning 1\n")
    bazel.write(
        "more/BUILD.bazel",
        LOAD
        + f"""
load("@modelkiln//tools/bazel:defs.bzl", "expected_outputs")
expected_outputs(name = "calls", src = "@tiny//:onnx/model.onnx", data = ["@tiny//:all_files"])
tinygrad_model(name = "hub", out = "modèle 1.pkl", src = "@tiny//:onnx/model.onnx", data = ["@tiny//:all_files"],
               chunks = 2048, container = "arena", rtol = 1e-3, cpu = "native", settings = {{"NOOPT": True}},
               expected = ":calls", tuning = "net.tuning", precision = "fp32", visibility = ["//visibility:public"])
tensorrt_plan(name = "half", out = "net/1/model.plan", expected = ":calls",
              src = "@tiny//:onnx/model.onnx", data = ["@tiny//:all_files"], precision = "fp16",
              compute_capabilities = 8.6, workspace = "64MiB", optimization_level = 0, export_manifest = "export.json",
              pins = {{"key.pub": "{hashlib.sha256((bazel.path / "more/key.pub").read_bytes()).hexdigest()}"}},
              preflight_commands = [["test", "a 'b", "=", "a 'b"]], tensorrt_package = "tensorrt-rtx")
release_bundle(name = "signed", artifacts = [":hub", ":half"], signing_key = "key", hub_folder = "upload")
release_bundle(name = "served", artifacts = [":half"], files = ["net/config.pbtxt"], version = "1.4", gpus = [8.6])
""",
    )
    assert "model.plan: check NOT run" in bazel.build("//more:signed", "//more:served").output
    served = json.loads(cli("inspect", bazel.output("more/served.tar"), "--json").out)
    assert served["release"]["version"] == "1.4" and {"net/config.pbtxt", "net/1/model.plan.expected.npz"} < {
        *served["files"]
    }
    model = read_receipt(bazel.output("more/modèle 1.pkl.files/modèle 1.pkl"))
    assert (model.chunk_size, model.details["container"]) == (2048, "arena")
    assert (model.key.facts["option rtol"], model.key.facts["setting NOOPT"]) == ("0.001", "1")
    assert "source tuning" in model.key.facts and "(recorded)" in model.checks[0].note
    plan = read_receipt(bazel.output("more/net/1/model.plan")).key.tagged("option")
    assert (plan["precision"], plan["optimization_level"], plan["compute_capabilities"]) == ("fp16", "0", '["8.6"]')
    tree = ("--compiler-tree", bazel.output_base / "external/modelkiln++host+modelkiln_host")
    for release in ("more/signed.tar", "more/upload"):
        ran = cli("release", "check", bazel.output(release), *tree, "--trusted-keys", bazel.path / "more/key.pub")
        assert "2 artifacts, 0 faults" in ran.out


def follows_a_cameras_calibration(bazel):
    bazel.write(
        "camera/BUILD.bazel",
        LOAD
        + """
tinygrad_model(name = "eye", src = "eye.onnx", data = ["left eye.yaml"], tags = ["manual"],
               preprocess = {"x": "70x46 nv12 mean=1,2,3 camera_info='camera/left eye.yaml'"})
""",
    )
    save(bazel.path / "camera/eye.onnx", "(float[3,8,8] x) => (float[3,8,8] y) { y = Identity(x) }")
    file = write_camera_info(bazel.path / "camera/left eye.yaml", 70, 46)
    bazel.build("//camera:eye")
    described = read_receipt(bazel.output("camera/eye.pkl")).details["preprocess"]["x"]
    assert (described["mean"], described["camera"]["distortion_model"]) == ([1, 2, 3], "plumb_bob")
    write_camera_info(file, 64, 48)
    assert "it calibrates frames of 64x48" in bazel.build("//camera:eye", fails=True).output


CONSUMER = """
load("@modelkiln//tools/bazel:defs.bzl", "ModelkilnInfo")

def _impl(ctx):
    infos = [model[ModelkilnInfo] for model in ctx.attr.models]
    script = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.write(script, "\\n".join([info.runfiles_path for info in infos]), is_executable = True)
    runfiles = ctx.runfiles().merge_all([model[DefaultInfo].default_runfiles for model in ctx.attr.models])
    return [DefaultInfo(executable = script, runfiles = runfiles)]

consumer = rule(_impl, attrs = {"models": attr.label_list(providers = [ModelkilnInfo])}, executable = True)
"""


def tells_other_rules_where_the_files_are(bazel):
    bazel.write("consumer.bzl", CONSUMER)
    bazel.append(
        "BUILD.bazel", 'load(":consumer.bzl", "consumer")\nconsumer(name = "app", models = [":net", "//more:hub"])\n'
    )
    assert bazel.build("//:app").ran == {}
    paths = bazel.output("app").read_text(encoding="utf-8").splitlines()
    found = [scan_file(bazel.output("app.runfiles/_main") / path) for path in paths]
    assert [scan.layout.container for scan in found] == ["frames", "arena"]


# Bazel 9 builds a test only if some execution platform could run it.
ON_THIS_MACHINE = ["--extra_execution_platforms=//offline:here,//arm:board"]
REGISTERED = "--extra_toolchains=//arm:for_board"
PLATFORMS = """
load("@modelkiln//tools/bazel:defs.bzl", "modelkiln_test", "modelkiln_toolchain", "release_bundle", "tensorrt_plan",
     "tinygrad_model", "tinygrad_script", "tinygrad_warp")
ARM = ["@platforms//os:linux", "@platforms//cpu:aarch64"]
platform(name = "board", constraint_values = ARM + ["@modelkiln//tools/bazel/device:cpu"])
platform(name = "jetson", constraint_values = ARM + ["@modelkiln//tools/bazel/device:cuda"])
modelkiln_toolchain(name = "own", interpreter = "python.sh", libraries = ["site-packages/numpy_extra.py"])
toolchain(name = "for_board", toolchain = ":own", toolchain_type = "@modelkiln//tools/bazel:toolchain_type",
          target_compatible_with = ["@modelkiln//tools/bazel/device:cpu"])
tinygrad_warp(name = "warp", frame = (64, 48), size = select({"//conditions:default": "32x16"}))
genrule(name = "where", srcs = [":warp.pkl"], outs = ["where.txt"], cmd = "echo $(rlocationpath :warp.pkl) > $@")
tensorrt_plan(name = "plan", src = "net.onnx", profiles = select({"//conditions:default": ["batch=1:4:8"]}))
tinygrad_model(name = "net", src = "net.onnx", shapes = {"batch": 1})
tinygrad_script(name = "own_cpu", src = "make.py", args = ["$TARGET", "--cpu=x86-64"], out = "own.txt")
release_bundle(name = "release", artifacts = [":net"])
alias(name = "python",
      actual = select({"@platforms//cpu:aarch64": "arm-python.sh", "//conditions:default": "python.sh"}))
modelkiln_toolchain(name = "either", interpreter = ":python")
modelkiln_test(name = "checks", releases = [":release"], toolchain = ":either")
modelkiln_toolchain(name = "arm_image", python = "/bin/false", identity = ["make.py"], exec_compatible_with = ARM)
tinygrad_warp(name = "misplaced", frame = (64, 48), size = (32, 16), toolchain = ":arm_image")
"""


def builds_for_the_platform(bazel):
    bazel.write("arm/BUILD.bazel", PLATFORMS)
    shutil.copy(bazel.path / "net.onnx", bazel.path / "arm")
    bazel.write("arm/site-packages/numpy_extra.py", "")
    marker = bazel.folder / "ran-own-python"
    bazel.write("arm/python.sh", f'#!/bin/sh\necho "$PYTHONPATH" > {marker}\nexec {sys.executable} "$@"\n')
    (bazel.path / "arm/python.sh").chmod(0o755)
    shutil.copy(bazel.path / "arm/python.sh", bazel.path / "arm/arm-python.sh")
    bazel.write("arm/make.py", "import sys\nopen(sys.argv[1], 'w').write(' '.join(sys.argv[2:]))\n")
    refusal = bazel.build("//arm:plan", "--platforms=//arm:jetson", REGISTERED, fails=True).output
    assert "cuda code for arm64 linux is not built on x86_64" in refusal and not marker.exists()
    bazel.build("//arm:where", "//arm:checks", "--platforms=//arm:board", REGISTERED, *ON_THIS_MACHINE)
    for name in ("warp.pkl", "net.pkl"):
        assert read_receipt(bazel.output(f"arm/{name}")).key.facts["hardware CPU"] == "cortex-a53"
    assert bazel.output("arm/net.pkl.calls.npz").stat().st_size
    assert [path.name for path in bazel.output("arm/checks.sh.runfiles").rglob("*python.sh")] == ["arm-python.sh"]
    assert bazel.output("arm/where.txt").read_text() == "_main/arm/warp.pkl\n"
    assert marker.read_text().endswith(":arm/site-packages\n")


def never_builds_for_the_executor_by_mistake(bazel):
    """Bazel is told that it runs on an Arm laptop, and that this machine is its executor."""
    flags = (
        "--host_platform=//offline:laptop",
        "--platforms=//offline:laptop",
        "--extra_execution_platforms=//offline:here",
    )
    refusal = bazel.build("//arm:warp", "//arm:misplaced", "//arm:own_cpu", "--keep_going", *flags, fails=True).output
    assert read_receipt(bazel.output("arm/warp.pkl")).key.facts["hardware CPU"] == "cortex-a53"
    assert "this runs on x86_64 linux, but its modelkiln toolchain is for arm64 linux" in refusal
    assert re.search("own.txt: .* cannot run cortex-a53 code", refusal)  # a script's own --cpu is not ours


CAPTURE = """
import modelkiln

def build(factor, offset):
    added = int(open(offset).read())
    scale = lambda x: x * factor + added
    return {"run": modelkiln.Capture(scale, {"x": ((4,), "float32")}, oracle=scale)}
"""
TESTS = """
load("@modelkiln//tools/bazel:defs.bzl", "modelkiln_test", "tinygrad_capture")
tinygrad_capture(name = "scale", src = "scale.py", arguments = {"factor": 2}, files = {"offset": "offset.txt"})
modelkiln_test(name = "sound", artifacts = [":scale"], releases = [":release"])
modelkiln_test(name = "for_comma", releases = [":release"], targets = ["qcom"])
"""


def runs_tests_and_commands(bazel):
    bazel.write("scale.py", CAPTURE)
    bazel.write("offset.txt", "3")
    bazel.append("BUILD.bazel", TESTS)
    ran = bazel.build("//:sound", "//:for_comma", "--test_output=all", command="test", fails=True).output
    assert "scale.pkl: whole, verified" in ran and "2 artifacts, 0 faults" in ran
    assert re.search(r"//:sound +PASSED", ran) and re.search(r"//:for_comma +FAILED", ran)
    shown = bazel.build("@modelkiln//tools/bazel:modelkiln", "--", "inspect", "bazel-bin/scale.pkl", command="run")
    assert "whole" in shown.output


def sees_only_declared_inputs(bazel):
    write_model(bazel.path / "weights/net.onnx", external=True)
    build_file = LOAD + 'tinygrad_model(name = "net", src = "net.onnx", data = [%s])'
    bazel.write("weights/BUILD.bazel", build_file % "")
    refusal = bazel.build("//weights:net", fails=True).output
    assert 'weights/net.onnx: external data "net.bin" is missing' in refusal and "Traceback" not in refusal
    bazel.write("weights/BUILD.bazel", build_file % '"net.bin"')
    bazel.build("//weights:net")
    before = bazel.output("weights/net.pkl").read_bytes()
    write_model(bazel.path / "weights/net.onnx", seed=1, external=True)
    assert bazel.build("//weights:net").ran == {"net": "worker"}
    assert bazel.output("weights/net.pkl").read_bytes() != before


def imports_from_a_package(bazel, cli):
    cli(*WARP, "device/warp.pkl", "--target", "qcom-ir3")
    cli("package", "record", bazel.path / "laptop/package", "device/warp.pkl")
    rule = 'tinygrad_warp(name = "warp", frame = (64, 48), size = (32, 16), border_fill = %d, package = ":files")'
    build_file = f'{LOAD}filegroup(name = "files", srcs = glob(["package/**"]))\n{rule}'
    target = "--@modelkiln//tools/bazel:target=qcom-ir3"
    bazel.write("laptop/BUILD.bazel", build_file % 16)
    assert "laptop/warp.pkl: imported" in bazel.build("//laptop:warp", target).output
    assert bazel.output("laptop/warp.pkl").read_bytes() == (bazel.folder.parent / "device/warp.pkl").read_bytes()
    bazel.write("laptop/BUILD.bazel", build_file % 0)
    assert "option border_fill 16 -> 0" in bazel.build("//laptop:warp", target, fails=True).output


def test_no_worker_or_cache_outlives_an_edit_of_the_compiler_or_toolchain(start_bazel):
    need(clang := shutil.which("clang"), "clang is not installed")
    bazel = start_bazel("9.0.0")
    jit = copy_tree(bazel.path / "tinygrad_repo") / "tinygrad/engine/jit.py"
    jit.write_text(jit.read_text() + "# remark 1\nREVISION = 1\n")
    bazel.append("BUILD.bazel", 'filegroup(name = "tree", srcs = glob(["tinygrad_repo/**"]))\n')
    (compiler := bazel.folder.with_name("my-clang")).write_text(f'#!/bin/sh\nexec {clang} "$@" # release 1\n')
    compiler.chmod(0o755)
    bazel.environment["MODELKILN_CC"] = str(compiler)

    def build():
        flags = ("--@modelkiln//tools/bazel:compiler_tree=//:tree", f"--disk_cache={bazel.folder / 'disk-cache'}")
        return bazel.build("//:warp", *flags), read_receipt(bazel.output("warp.pkl"))

    def sha256(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    (built, first), clang = build(), "toolchain clang"
    assert "warp.pkl: compiled" in built.output
    edit_in_place(jit, b"remark 1", b"remark 2")
    assert "warp.pkl: from the cache" in build()[0].output
    edit_in_place(jit, b"REVISION = 1", b"REVISION = 2")
    built, receipt = build()
    assert "warp.pkl: compiled" in built.output and receipt.reads["compiler tinygrad/engine/jit.py"] == sha256(jit)
    edit_in_place(compiler, b"release 1", b"release 2")
    built, receipt = build()
    assert "warp.pkl: compiled" in built.output and receipt.key.facts[clang] != first.key.facts[clang]
    edit_in_place(compiler, b"release 2", b"release 1")
    built, receipt = build()
    assert built.ran == {"warp": "disk cache hit"} and receipt.key.facts[clang] == first.key.facts[clang]

    bazel.environment["MODELKILN_CACHE"] = "~/my cache"
    assert build()[0].ran == {}
    edit_in_place(jit, b"remark 2", b"remark 3")
    assert "warp.pkl: compiled" in build()[0].output and any(Path(bazel.environment["HOME"], "my cache").iterdir())

    bazel.append("BUILD.bazel", 'filegroup(name = "part", srcs = glob(["tinygrad_repo/**"], exclude = ["**/jit.py"]))')
    partial = bazel.build("//:warp", "--@modelkiln//tools/bazel:compiler_tree=//:part", fails=True)
    assert "tinygrad/engine/jit.py, which compiler_tree lacks" in partial.output
