"""Real Bazel on a copy of the example workspace, with no network."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support import ROOT, need

PRODUCTS = ("net.pkl", "warp.pkl", "release.tar")
TOP_FILES = ("MODULE.bazel", "BUILD.bazel", "WORKSPACE.bazel", ".bazelignore")
IGNORED = shutil.ignore_patterns("__pycache__", "bazel-*", "build", ".sconsign*")
# What Bazel 9's own toolchains load from the modules that are stubs here.
LOADED_BY_BAZEL = {
    "platforms/BUILD": 'filegroup(name = "license", visibility = ["//visibility:public"])',
    "platforms/host/BUILD": "",
    "platforms/host/constraints.bzl": "HOST_CONSTRAINTS = []",
    "rules_shell/shell/BUILD": "",
    "rules_shell/shell/sh_binary.bzl": "def sh_binary(name, srcs, **_): native.filegroup(name = name, srcs = srcs)",
}
OFFLINE_BUILD = """
platform(name = "here", constraint_values = ["@platforms//os:linux", "@platforms//cpu:x86_64"])
platform(name = "laptop", constraint_values = ["@platforms//os:linux", "@platforms//cpu:aarch64"])
filegroup(name = "nothing")
"""
# Debian's is the only rules_cc in a package registry. It serves Bazel 7, but is too old for Bazel 9.
RULES_CC = Path("/usr/share/bazel/rules/cc")


def prefix_of(version: str) -> Path:
    return ROOT / f"third_party/bazel-{version}"


class Workspace:
    """Bazel 9 uses MODULE.bazel. Bazel 7 uses WORKSPACE if the example has one, and can compile C++."""

    def __init__(self, version: str, folder: Path, example: str = "bazel"):
        need((prefix_of(version) / "bin/bazel-real").exists(), "Bazel is not installed: run .ci/setup.d/bazel.sh")
        self.prefix, self.folder = prefix_of(version), folder
        self.path, self.product = folder / "examples" / example, folder
        for name in (f"examples/{example}", "site_scons", "tools/bazel"):
            shutil.copytree(ROOT / name, folder / name, ignore=IGNORED)
        for name in TOP_FILES:
            shutil.copy(ROOT / name, folder / name)
        self.output_base = folder.with_name(f"{folder.name}-output")
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.output_base.with_suffix(".home")),
            "USER": "test",
            "JAVA_HOME": str(self.prefix / "lib/jvm"),
            "MODELKILN_PYTHON": sys.executable,
        }
        self.write("offline/BUILD.bazel", OFFLINE_BUILD)
        (registry := folder / "offline/registry").mkdir(parents=True)
        self._flags = [f"--registry={registry.as_uri()}", "--lockfile_mode=off", "--repository_disable_download"]
        # The sandbox has a /tmp of its own, which would hide a Python or a Bazel that is installed there.
        self._flags += [f"--sandbox_add_mount_pair={prefix}" for prefix in (sys.prefix, self.prefix)]
        if version.startswith("9"):
            self._flags += self._modules_for_9()
        else:
            need(RULES_CC.exists(), "rules_cc is not installed: run .ci/setup.d/bazel.sh")
            self._flags += self._repositories() if (self.path / "WORKSPACE.bazel").exists() else self._modules_for_7()

    def write(self, name: str, text: str) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def append(self, name: str, text: str) -> None:
        self.write(name, (self.path / name).read_text() + text)

    def vendor_as_the_manual_says(self) -> None:
        """Move modelkiln, with an example of its own, to third_party/, and take the set-up from docs/bazel.md."""
        vendored = self.path / "third_party/modelkiln"
        shutil.copytree(ROOT / "examples/camera_node", vendored / "examples/camera_node", ignore=IGNORED)
        for name in ("site_scons", "tools", *TOP_FILES):
            shutil.move(self.folder / name, vendored / name)
        blocks = re.findall(
            r"```\w*\n# (\.bazelignore|WORKSPACE)\n(.*?)```", (ROOT / "docs/bazel.md").read_text(), re.DOTALL
        )
        for name, text in blocks:
            self.write(name.replace("WORKSPACE", "WORKSPACE.bazel"), text)
        self.write("MODULE.bazel", (self.path / "MODULE.bazel").read_text().replace("../..", "third_party/modelkiln"))

    def build(self, *arguments: str, fails: bool = False, command: str = "build") -> "Build":
        log = self.folder / "spawns.json"
        log.unlink(missing_ok=True)
        quiet = ["--color=no", "--noshow_progress", "--jobs=1", f"--execution_log_json_file={log}"]
        done = self._run(command, *self._flags, *quiet, *arguments)
        assert (done.returncode != 0) == fails, done.stdout + done.stderr
        return Build(done.stdout + done.stderr, log.read_text() if log.exists() else "")

    def actions(self, target: str) -> list[dict]:
        done = self._run("aquery", *self._flags, "--output=jsonproto", target)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["actions"]

    def output(self, name: str) -> Path:
        return self.path / "bazel-bin" / name

    def products(self) -> dict[str, bytes]:
        return {name: self.output(name).read_bytes() for name in PRODUCTS}

    def shut_down(self) -> None:
        self._run("shutdown")
        subprocess.run(["chmod", "-R", "u+w", self.output_base], check=False)
        shutil.rmtree(self.output_base, ignore_errors=True)

    def _run(self, *arguments: str) -> subprocess.CompletedProcess:
        startup = [
            "--ignore_all_rc_files",
            f"--output_user_root={self.prefix}/share/bazel",
            f"--output_base={self.output_base}",
            "--max_idle_secs=120",  # in case the tests are killed
            "--host_jvm_args=-XX:TieredStopAtLevel=1",
            "--host_jvm_args=-XX:+UseSerialGC",
        ]
        command = [self.prefix / "bin/bazel-real", *startup, *arguments]
        return subprocess.run(command, cwd=self.path, env=self.environment, capture_output=True, text=True, timeout=500)

    def _repositories(self) -> list[str]:
        """Resolving any toolchain loads Bazel 7's own, which load two downloads for targets that we never use."""
        macros = ("bzl_library", "py_binary", "py_library", "py_runtime_pair", "py_test")
        flags = ["--noenable_bzlmod", f"--override_repository=rules_cc={RULES_CC}"]
        for name in ("rules_python/python/defs.bzl", "bazel_skylib/bzl_library.bzl"):
            file, repository = self.folder / "offline" / name, self.folder / "offline" / name.partition("/")[0]
            file.parent.mkdir(parents=True)
            file.write_text("".join(f"def {macro}(**_): pass\n" for macro in macros))
            file.with_name("BUILD").touch()
            (repository / "WORKSPACE").touch()
            flags.append(f"--override_repository={repository.name}={repository}")
        return flags

    def _stub_modules(self) -> list[str]:
        """Bazel's built-in module depends on others that only a registry has. The rules use only `platforms`."""
        with zipfile.ZipFile(self.prefix / "bin/bazel-real") as program:
            built_in = program.read("embedded_tools/MODULE.bazel").decode()
        flags = []
        for name in re.findall(r'^bazel_dep\(name = "([^"]+)"(?!.*repo_name = None)', built_in, re.MULTILINE):
            (stub := self.folder / "offline" / name).mkdir()
            (stub / "MODULE.bazel").write_text(f'module(name = "{name}")\n')
            flags.append(f"--override_module={name}={stub}")
        with zipfile.ZipFile(prefix_of("7.7.1") / "bin/bazel-real") as program:  # it carries the real constraints
            program.extractall(self.folder / "offline", [n for n in program.namelist() if n.startswith("platforms/")])
        return flags

    def _modules_for_7(self) -> list[str]:
        flags = [*self._stub_modules(), "--noenable_workspace"]
        shutil.copytree(RULES_CC / "cc", self.folder / "offline/rules_cc/cc")
        with (self.folder / "offline/platforms/MODULE.bazel").open("a") as module:
            module.write('use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")\n')
        return flags

    def _modules_for_9(self) -> list[str]:
        flags = [*self._stub_modules(), "--host_platform=//offline:here", "--platforms=//offline:here"]
        for name, text in LOADED_BY_BAZEL.items():
            (self.folder / "offline" / name).parent.mkdir(exist_ok=True)
            (self.folder / "offline" / name).write_text(text)
        self.append("MODULE.bazel", 'bazel_dep(name = "platforms", version = "0.0.10")\n')
        return [*flags, "--coverage_report_generator=//offline:nothing", "--incompatible_autoload_externally="]


class Build:
    def __init__(self, output: str, log: str):
        self.output = output
        spawns = json.loads("[" + log.replace("\n}{", "\n},{") + "]")
        # How each action that was not up to date was run, by the name of its target.
        self.ran = {spawn["targetLabel"].rpartition(":")[2]: spawn["runner"] for spawn in spawns}
