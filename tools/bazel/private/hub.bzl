"""Files from the Hugging Face Hub as a repository."""

load(":host.bzl", "run_on_host")

_BUILD = """\
FILES = glob(["**"], exclude = ["BUILD.bazel", "REPO.bazel", "WORKSPACE", "WORKSPACE.bazel"])

exports_files(FILES)

filegroup(name = "all_files", srcs = FILES, visibility = ["//visibility:public"])
"""

def _hub_files_impl(ctx):
    lock = ctx.path(ctx.attr.lock)
    ctx.watch(lock)
    problem = ctx.read(Label("@modelkiln_host//:problem.txt"))
    if problem:
        fail(problem)
    python = ctx.read(Label("@modelkiln_host//:python.txt"))
    asked = {"lock": str(lock), "patterns": ctx.attr.patterns, "repo": ctx.attr.repo, "revision": ctx.attr.revision, "sha256": ctx.attr.sha256}
    found = json.decode(run_on_host(ctx, python, "modelkiln.frontends.bazel.hub", [json.encode(asked)]))
    login = {"password": found["token"], "pattern": "Bearer <password>", "type": "pattern"}

    # Bazel fetches the rest itself, so that its repository cache, --distdir and credential helpers apply.
    for name, file in found["files"].items():
        auth = {file["url"]: login} if found["token"] else {}
        if not ctx.download(file["url"], name, sha256 = file["sha256"], auth = auth, allow_fail = True).success:
            fail("{}: cannot fetch {}. Check the network. For a private repository, run `hf auth login` or set HF_TOKEN.".format(ctx.attr.repo, name))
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
