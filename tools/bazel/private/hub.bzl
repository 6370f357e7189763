"""Files from the Hugging Face Hub as a repository."""

load(":action.bzl", "flags")
load(":host.bzl", "run_on_host")

_BUILD = """\
FILES = glob(["**"], exclude = ["BUILD.bazel", "REPO.bazel", "WORKSPACE", "WORKSPACE.bazel"])

exports_files(FILES)

filegroup(name = "all_files", srcs = FILES, visibility = ["//visibility:public"])
"""

def _hub_files_impl(ctx):
    lock = ctx.path(ctx.attr.lock)
    ctx.watch(lock)
    options = flags(locked = True, lock = lock, folder = ".", revision = ctx.attr.revision, sha256 = ctx.attr.sha256)
    problem = ctx.read(Label("@modelkiln_host//:problem.txt"))
    if problem:
        fail(problem)
    python = ctx.read(Label("@modelkiln_host//:python.txt"))
    run_on_host(ctx, python, "modelkiln", ["hub"] + options + ["--", ctx.attr.repo] + ctx.attr.patterns)
    ctx.file("BUILD.bazel", _BUILD, executable = False)

hub_files = repository_rule(
    implementation = _hub_files_impl,
    doc = "Each file is a target under its path in the repository, and `all_files` holds them all.",
    attrs = {
        "lock": attr.label(doc = "The lock file that `modelkiln hub` wrote for these patterns.", mandatory = True),
        "patterns": attr.string_list(doc = "File names or patterns. External data comes along.", mandatory = True),
        "repo": attr.string(doc = "OWNER/NAME.", mandatory = True),
        "revision": attr.string(doc = "A branch, a tag or a commit.", default = "main"),
        "sha256": attr.string_dict(doc = "Pins by file name. Code needs one."),
    },
)
