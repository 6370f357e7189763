"""Find a target's tools on this machine, the key's facts about them, and the workers' environment."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from modelkiln.backends.tinygrad.internals import contract
from modelkiln.backends.tinygrad.recipes import probes
from modelkiln.backends.tinygrad.recipes.older_trees import THREADS, adapt_settings, host_programs_use_llvm
from modelkiln.backends.tinygrad.recipes.target import Target
from modelkiln.base.errors import KilnError
from modelkiln.core.job import SCRATCH, TOOLCHAIN_VARIABLE, Runtime
from modelkiln.core.key import Key
from modelkiln.core.session import Session
from modelkiln.toolchain import compiler_tree, gpus
from modelkiln.toolchain.compilers import NoClang, find_clang, find_llvm, require_arm_cpu
from modelkiln.toolchain.cpu import CPU_VARIABLE, choose_cpu
from modelkiln.toolchain.gpus import find_mesa
from modelkiln.toolchain.interpreter import Interpreter, find_interpreter
from modelkiln.toolchain.opencl import find_opencl

GPUS: dict[str, Callable[[Interpreter, Session], gpus.Gpu]] = {
    "CL": find_opencl,
    "CUDA": gpus.find_cuda,
    "METAL": gpus.find_metal,
    "QCOM": gpus.find_qcom,
}
# What a script starts from.
SCRIPT_SETTINGS = {
    # The build decides how many cores compile.
    "PARALLEL": "0",
    # Operation names for the debugger depend on what the process traced earlier.
    "TRACEMETA": "0",
}
# What our own compile code starts from. The core count would change its kernels, and it has its own cache of them.
COMMON_SETTINGS = {**SCRIPT_SETTINGS, "NUM_CPU_THREADS": "1", "CCACHE": "0"}


@dataclass(frozen=True)
class Host:
    interpreter: Interpreter
    tree: compiler_tree.CompilerTree
    # The settings, the toolchain and the hardware: with the compiler's code, all that decides a kernel.
    facts: dict[str, str]
    runtime: Runtime
    # The artifact's CPU, such as "arm64,cortex-a75", if this machine cannot run its code.
    cross_cpu: str | None = None
    # The optimizations that do not work on this tree, each with the reason.
    off: dict[str, str] = field(default_factory=dict)


def settings_for(target: Target) -> dict[str, str]:
    """A target's settings on any machine, before they are spelled for its tree."""
    return {**(SCRIPT_SETTINGS if target.runs_scripts else COMMON_SETTINGS), **target.all_settings}


def find_host(target: Target, session: Session) -> Host:
    interpreter = find_interpreter(target.python, session)
    tree = compiler_tree.find_tree(Path(target.compiler_tree) if target.compiler_tree else None, interpreter, session)
    settings = settings_for(target)
    facts = {"target name": target.name}
    environment = dict(interpreter.environment)
    if find_gpu := find_mesa if target.is_stand_in else GPUS.get(target.device):
        gpu = find_gpu(interpreter, session)
        if settings.get("IMAGE", "0") != "0" and not gpu.has_images:
            raise KilnError(
                f"the {target.name} target needs images made from buffers (cl_khr_image2d_from_buffer), which "
                f"{gpu.facts['hardware GPU']} lacks",
                "Choose another OpenCL runtime with OCL_ICD_FILENAMES.",
            )
        facts.update(gpu.facts)
        environment.update(gpu.environment)

    # The CPU device needs clang even to open, and every GPU runtime but CUDA's opens it too.
    with contextlib.suppress(NoClang) if target.device == "CUDA" else contextlib.nullcontext():
        clang = find_clang(interpreter, session)
        facts["toolchain clang"] = clang.fact
        environment.update(clang.environment)
    renderer, architecture = [*settings["DEV"].split(";")[0].rpartition("+")[2].split(":"), "", ""][1:3]
    for_kernels = renderer.upper() == "LLVM" or (target.device == "CPU" and not renderer)
    for_host_programs = target.device != "CPU" and host_programs_use_llvm(tree, settings, session)
    if llvm := find_llvm(interpreter, session) if for_kernels or for_host_programs else None:
        facts["toolchain LLVM"] = llvm.fact
        environment.update(llvm.environment)
    elif for_host_programs:
        # It follows from this machine's tools, so it is no setting in the key.
        environment["HCQ_RUNTIME_DEV"] = "CPU:CLANG"
        facts["toolchain host programs"] = find_clang(interpreter, session).fact
    if target.device == "AMD":
        variables = {**environment, **settings}
        facts["hardware GPU"] = architecture or gpus.amd_architecture(interpreter, tree.folder, variables, session)
    cross_cpu = None
    if target.device == "CPU":
        if for_kernels:
            renderer = "LLVM" if llvm else "CLANG"
        if not architecture or "native" in architecture:
            cpu = choose_cpu("native" if architecture else target.cpu)
            facts, architecture = facts | cpu.facts, architecture or cpu.architecture
            environment[CPU_VARIABLE] = cpu.name
            if cpu.host:
                require_arm_cpu(cpu.fact, clang, interpreter, session)
                _require_cross_buildable(target, cpu.fact)
                cross_cpu, architecture = architecture, cpu.host.architecture
        settings["DEV"] = f"CPU:{renderer}:{architecture}"

    adapt_settings(tree, settings, facts, target, session)
    facts.update({f"setting {name}": value for name, value in settings.items()})
    if threads := facts.get(THREADS):
        environment.update(NUM_CPU_THREADS=threads, CPU_COUNT=threads)
    # tinygrad's cache of binaries ignores the compiler's version, so it must not outlast a job.
    environment["CCACHE"] = "0"
    if target.cache_dir is None:
        environment["CACHELEVEL"] = "0"
    else:
        environment["XDG_CACHE_HOME"] = os.fspath(target.cache_dir)
        environment["CACHEDB"] = os.path.join(target.cache_dir, "tinygrad", "cache.db")
    runtime = Runtime(
        python=interpreter.executable,
        environment={**environment, **settings},
        roots={compiler_tree.TAG: tree.folder},
        packages={"tinygrad": compiler_tree.TAG},
        affinity=target.cores,
    )
    host = Host(interpreter, tree, facts, runtime, cross_cpu)
    if target.runs_scripts:
        return _with_job_cache(host, target)
    host = _probed(host, target, session)
    return _with_job_cache(host, target) if contract.searches_group_sizes(settings, host.off) else host


def _with_job_cache(host: Host, target: Target) -> Host:
    """Give each job an empty cache of tinygrad's. Its search for group sizes would compile a kernel for each size."""
    settings = target.all_settings
    keeps_searches = target.cache_dir and any(settings.get(name, "0") != "0" for name in ("BEAM", "JITBEAM"))
    cache = {"CCACHE": "1", "CACHELEVEL": "2", "CACHEDB": f"{SCRATCH}/tinygrad-cache.db"}
    if keeps_searches or cache.keys() & settings.keys():
        return host
    return replace(host, runtime=replace(host.runtime, job_environment=cache))


def _probed(host: Host, target: Target, session: Session) -> Host:
    """The host, with the optimizations that its tree cannot use turned off in the key and in the workers."""
    environment = {**host.runtime.environment, TOOLCHAIN_VARIABLE: _toolchain(host)}
    runtime, device = replace(host.runtime, environment=environment), None if target.device == "CPU" else target.device
    # These two targets work through patches of their own, so the optimizations are tested on the plain CPU.
    if is_simulated := target.name in ("cpu-hcq", "qcom-ir3"):
        plain = {**runtime.environment, "DEV": "CPU", "HCQ2": "0", "IMAGE": "0", "FLOAT16": "0"}
        runtime, device = replace(runtime, environment=plain), None
    off = probes.failing_optimizations(
        host.tree, runtime, device, host.facts | host.interpreter.facts("numpy"), session
    )
    if (is_simulated or host.cross_cpu) and contract.CAPTURE in off:
        what = f"the {target.name} target" if is_simulated else f"a build for {host.cross_cpu}"
        raise KilnError(
            f"{what} needs internals that this tinygrad tree has changed ({next(iter(off.values()))})",
            "Build on the device, or with tinygrad 0.14.",
        )
    environment = {**environment, contract.VARIABLE: ",".join(off)}
    facts = {**host.facts, **{f"optimization {name}": "off" for name in off}}
    return replace(host, facts=facts, runtime=replace(host.runtime, environment=environment), off=off)


def _toolchain(host: Host) -> str:
    """A digest of what compiles our own kernels, whatever the tree. "native" code depends on this very CPU."""
    names = ("toolchain clang", "toolchain NVRTC", "setting CC", "setting NVRTC_PATH")
    compilers = {name: host.facts.get(name, "") for name in names}
    return Key({**compilers, "hardware CPU": choose_cpu("native").fact}).digest


def _require_cross_buildable(target: Target, cpu: str) -> None:
    """Refuse settings that run the artifact's kernels during the build."""
    settings = target.all_settings
    causes = [f"{name}={settings[name]}" for name in ("HCQ2", "BEAM", "JITBEAM") if settings.get(name, "0") != "0"]
    causes += ['driver="scripts"'] if target.runs_scripts else []
    if causes:
        raise KilnError(
            f"with {causes[0]} the build runs its kernels, and this machine cannot run {cpu} code",
            "Build without it, or on the device.",
        )
