"""Toolchain and hardware facts. Bazel keys an action on these, and the action checks them."""

import contextlib
import os
from collections.abc import Callable, Mapping

from modelkiln.base.errors import KilnError
from modelkiln.core.key import Key
from modelkiln.core.session import Session
from modelkiln.toolchain import gpus
from modelkiln.toolchain.compilers import find_clang, find_llvm
from modelkiln.toolchain.cpu import choose_cpu
from modelkiln.toolchain.interpreter import find_interpreter
from modelkiln.toolchain.opencl import find_opencl

Facts = dict[str, str]


def own_variables() -> dict[str, str]:
    """The environment, less the PYTHONPATH entry that the rules add for modelkiln."""
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)[1:])
    # Absolute, since commands run in another folder than the action starts in.
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders))}


def _software(session: Session) -> Facts:
    interpreter = find_interpreter(None, session)
    facts = interpreter.facts("numpy", "onnx", "onnxruntime", "tinymesa")
    with contextlib.suppress(KilnError):  # a plan needs none, and a model says what is missing
        facts["toolchain clang"] = find_clang(interpreter, session).fact
    if llvm := find_llvm(interpreter, session):
        facts["toolchain LLVM"] = llvm.fact
    return facts


def _gpu(session: Session) -> Facts:
    facts: Facts = {}
    for find in (gpus.find_cuda, gpus.find_metal, gpus.find_qcom, find_opencl):
        with contextlib.suppress(KilnError):
            for name, value in find(find_interpreter(None, session), session).facts.items():
                facts.setdefault(name, value)
    return facts


def _tensorrt(session: Session) -> Facts:
    from modelkiln.backends.tensorrt.recipes.host import Host

    host = Host(None, (), None, session)
    facts = host.interpreter.facts(
        *(name for name in host.interpreter.versions if name.startswith(("tensorrt", "nvidia")))
    )
    with contextlib.suppress(KilnError):
        found = host.tensorrt(None)
        facts[f"toolchain {found.package}"] = found.version
        facts |= {f"toolchain {os.path.basename(path)}": f"{size} bytes" for path, size in found.libraries.items()}
        if gpu := host.gpu()["gpu"]:
            facts["hardware GPU"] = f"{gpu['name']} {gpu['capability']}"
    return facts


# In groups, so that machines share the actions that do not depend on how they differ.
GROUPS: dict[str, Callable[[Session], Facts]] = {
    "software": _software,
    "cpu": lambda session: choose_cpu(None).facts,
    "native": lambda session: {"hardware CPU": choose_cpu("native").fact},
    "gpu": _gpu,
    "tensorrt": _tensorrt,
}


def require(expected: Mapping[str, Facts], session: Session) -> None:
    """Refuse to run with other facts than the action's key has, which would poison Bazel's cache."""
    for group, facts in expected.items():
        if changes := Key(facts).changes_to(Key(GROUPS[group](session))):
            raise KilnError(
                f"this action runs with another toolchain than Bazel found on the host: {'; '.join(changes)}",
                "Run `bazel shutdown` to look again. For remote executors, declare a modelkiln_toolchain.",
            )
