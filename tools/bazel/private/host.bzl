"""A repository that describes this machine's toolchain, and is made again when any part of it changes."""

_BUILD = """\
load({toolchain_bzl}, "modelkiln_toolchain")

package(default_visibility = ["//visibility:public"])

modelkiln_toolchain(
    name = "toolchain",
    env = {env},
    facts = {facts},
    identity = ["software.json"],
    python = {python},
    target = {target},
)

exports_files(["personal/anchor"])

filegroup(
    name = "tinygrad_tree",
    srcs = glob(["tinygrad/**"], exclude = ["**/__pycache__/**"], allow_empty = True),
)
"""

# Bazel 9 moved these symbols to rules_cc, whose old releases lack them. A `load` cannot choose, but a generated file can.
_CC_LOADS = """\
load("@rules_cc//cc/common:cc_common.bzl", "cc_common")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
"""
_CC_SYMBOLS = "cc = struct(common = cc_common, Info = CcInfo)\n"

PYTHON_ATTR = attr.string(
    doc = "A Python 3.11+ with modelkiln's requirements: a name on `PATH`, or a path, which may be relative to " +
          "the workspace. The default is `MODELKILN_PYTHON`, or else `python3`.",
)

_OTHER_PYTHON = "Name a Python 3.11+ with modelkiln's requirements: --repo_env=MODELKILN_PYTHON=/path/to/python"

def _find_python(ctx):
    """The host's Python, or None and why."""
    name = ctx.attr.python or ctx.getenv("MODELKILN_PYTHON") or "python3"
    ctx.getenv("PATH")
    if "/" in name:
        python = ctx.path(name if name.startswith("/") else "{}/{}".format(ctx.workspace_root, name))
    else:
        python = ctx.which(name)
    if not python or not python.exists:
        return None, "{}: no such Python. {}".format(name, _OTHER_PYTHON)
    if ctx.execute([python, "-c", "import sys; sys.exit(sys.version_info < (3, 11))"]).return_code:
        return None, "{}: this Python is too old, or does not run. {}".format(python, _OTHER_PYTHON)
    return python, None

def run_on_host(ctx, python, module, arguments):
    """Runs one of modelkiln's modules for a repository rule, and returns what it printed."""
    sources = ctx.path(Label("//site_scons:BUILD.bazel")).dirname.realpath
    done = ctx.execute(
        [python, "-P", "-B", "-m", module] + arguments,
        environment = {"PYTHONPATH": ":".join([str(path) for path in [sources, ctx.getenv("PYTHONPATH")] if path])},
        timeout = 24 * 3600,
    )
    if done.return_code:
        fail(done.stderr.strip())
    return done.stdout

def _with_absolute_cache(ctx, variables):
    """An action has neither the user's home nor the workspace as its folder."""
    folder = variables.get("MODELKILN_CACHE", "").strip()
    if folder.startswith("~/"):
        return variables | {"MODELKILN_CACHE": ctx.getenv("HOME", "") + folder[1:]}
    if folder.lower() in ["", "0", "false", "no", "none", "off"] or folder.startswith("/"):
        return variables
    return variables | {"MODELKILN_CACHE": "{}/{}".format(ctx.workspace_root, folder)}

def _modelkiln_host_impl(ctx):
    python, problem = _find_python(ctx)
    if python:
        host = json.decode(run_on_host(ctx, python, "modelkiln.frontends.bazel.host", []))
    else:  # A workspace that registers a toolchain needs no Python here, so only a rule that uses this one fails.
        host = {"env": {}, "facts": {"problem": problem, "software": {}}, "python": "absent", "target": "cpu", "tinygrad": None}
        host |= {"files": [], "folders": [], "variables": []}
    for name in host["variables"]:
        ctx.getenv(name)
    for path in host["files"]:
        ctx.watch(path)
    for path in host["folders"]:
        ctx.path(path).readdir(watch = "yes")
    if host["tinygrad"]:
        ctx.symlink(host["tinygrad"], "tinygrad")
    has_own_cc = native.bazel_version.startswith(("7.", "8."))
    ctx.file("cc.bzl", ("" if has_own_cc else _CC_LOADS) + _CC_SYMBOLS, executable = False)

    # Actions declare the empty anchor and read the file beside it, so that a user's cache stays out of Bazel's key.
    personal = {name: ctx.getenv(name) for name in ["MODELKILN_CACHE", "MODELKILN_CACHE_SIZE"] if ctx.getenv(name)}
    ctx.file("personal/anchor", "", executable = False)
    ctx.file("personal/variables.json", json.encode(_with_absolute_cache(ctx, personal)), executable = False)
    ctx.file("python.txt", host["python"], executable = False)
    ctx.file("problem.txt", problem or "", executable = False)
    ctx.file("software.json", json.encode_indent(host["facts"]["software"]), executable = False)
    ctx.file("BUILD.bazel", _BUILD.format(
        env = repr(host["env"]),
        facts = repr(json.encode(host["facts"])),
        python = repr(host["python"]),
        target = repr(host["target"]),
        toolchain_bzl = repr(str(Label(":toolchain.bzl"))),
    ))

modelkiln_host = repository_rule(
    implementation = _modelkiln_host_impl,
    doc = "Finds the host's Python, compilers and installed tinygrad. The rules use the one named `modelkiln_host`.",
    attrs = {"python": PYTHON_ATTR},
    configure = True,
    local = True,
)
