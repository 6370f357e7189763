"""The compile and verify steps that every kind of tinygrad artifact goes through."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelkiln.backends.tinygrad.constants import uses_hcq2
from modelkiln.backends.tinygrad.internals import contract
from modelkiln.backends.tinygrad.internals.bare import storable
from modelkiln.backends.tinygrad.internals.unpickle import layout_of, prepared, unpickle
from modelkiln.backends.tinygrad.loader import captures_in
from modelkiln.backends.tinygrad.recipes import jobs
from modelkiln.backends.tinygrad.recipes.tuning_file import Section
from modelkiln.backends.tinygrad.runtime.ports import variant_of
from modelkiln.backends.tinygrad.worker.approximations import approximations_on
from modelkiln.base.errors import KilnError
from modelkiln.core.code_digest import code_digest
from modelkiln.core.job import Json
from modelkiln.core.receipt import Check
from modelkiln.toolchain.cpu import NEEDED_CPU
from modelkiln.workers.process import context


def compile_artifact(task: jobs.Compile, write: Callable[[Any, Json], None] | None = None) -> jobs.Compiled:
    """`write` takes the captures and the receipt's details, and makes another kind of file than a pickle."""
    from tinygrad import Device

    from modelkiln.backends.tinygrad.internals import counts, cross_cpu, exact, launch, portable, unaligned

    is_exact = exact.install()
    if isinstance(task.spec, jobs.ModelSpec):
        unaligned.install()
    cache = None
    if contract.uses(contract.KERNEL_CACHE):
        from modelkiln.backends.tinygrad.internals import tuned_kernels

        tuning = task.tuning or Section()
        cache = tuned_kernels.install(task.kernel_scope, tuning.choices, tuning.names)
    off = {name: contract.COSTS[name] for name in contract.turned_off()}
    if contract.STORAGE in off and not portable.number_buffers_from(f"{task.base_key} {_script_digest(task.spec)}"):
        off[contract.STORAGE] += "; so may two different artifacts, so load one in each process"
    if task.stand_in and cache:
        _use_stand_in()
        cache.keep_uops = True  # they are what the host runs
    cross_cpu.architecture = task.cross_cpu
    if task.retargetable:
        if task.cross_cpu:
            raise KilnError("a retargetable file is compiled for the CPU that loads it", "Unset MODELKILN_CPU.")
        os.environ["NATIVE"] = "0"  # our own kernels are C, which the loader's compiler may not take
        if cache:
            cache.keep_uops = True
    if task.abi == "jit":
        from modelkiln.backends.tinygrad.worker import bare

        artifact, details = bare.make(task.spec, task.metadata_file)
    else:
        artifact, details = _make(task.spec)
    if task.retargetable:
        from modelkiln.backends.tinygrad.internals.retarget import drop_cpu_binaries

        drop_cpu_binaries(artifact)
        details["retargetable"] = True
    if isinstance(task.spec, jobs.ModelSpec) and Device.DEFAULT == "CPU" and not task.retargetable:
        details["takes_unaligned"] = unaligned.is_in_effect()
    if needed := launch.needed_cpu():
        details[NEEDED_CPU] = needed
    details["counts"] = counts.count(artifact)
    if approximations := approximations_on(Device.DEFAULT, is_exact):
        details["approximations"] = approximations
    if off:
        details["pieces_off"] = off
    if task.tuning is not None and cache:
        details["tuning"] = cache.replay_outcome()
    if task.cross_cpu:
        details["cross_cpu"] = task.cross_cpu
    if write:
        write(artifact, details)
    else:
        _write_pickle(artifact, task)
    generated, reused = (cache.generated, cache.reused) if cache else (details["counts"].get("kernels", 0), 0)
    generated, reused = generated + launch.newly_compiled, reused + len(launch.binaries) - launch.newly_compiled
    for name, own in details.get("variants", {}).items():
        own |= describe(artifact["variants"][name], None)
    return jobs.Compiled({**describe(artifact, None if write else task.container), **details}, generated, reused)


def _write_pickle(artifact: Any, task: jobs.Compile) -> None:
    from tinygrad import Device

    from modelkiln.backends.tinygrad.internals import cross_cpu

    if uses_hcq2() and Device.DEFAULT == "CPU":
        from modelkiln.backends.tinygrad.internals.addresses import unbind

        unbind(artifact)
    if not isinstance(task.spec, jobs.ScriptSpec):
        finish_captures(artifact, links=isinstance(task.spec, jobs.ModelSpec))
    if task.cross_cpu:
        cross_cpu.finish(artifact, context.scratch)
    write_artifact(storable(artifact), task.artifact, task.container)


def finish_captures(artifact: Any, links: bool) -> None:
    """Link the kernels of captures that keep no state, and drop what running them has left."""
    from modelkiln.backends.tinygrad.internals import portable

    captures = list(captures_in(artifact).values()) if contract.uses(contract.LINKING) else []
    if links and captures:
        from modelkiln.backends.tinygrad.internals.linking import link_kernels

        link_kernels(captures)
    for capture in () if contract.uses(contract.CAPTURE) else captures:
        portable.drop_scratch(capture)
    if links and captures[1:]:  # each variant has got its own copy of the pool of small weights
        from modelkiln.backends.tinygrad.internals.shared_weights import SharedWeights

        weights = SharedWeights()
        for capture in captures:
            weights.share(capture)


def write_artifact(artifact: Any, path: Path, container: str) -> None:
    if contract.uses(contract.STORAGE):
        from modelkiln.backends.tinygrad.internals.containers import write
    else:
        from modelkiln.backends.tinygrad.internals.portable_containers import write
    write(artifact, path, container)


def _script_digest(spec: jobs.Spec) -> str:
    """What tells two scripts of one name apart, which their base keys do not."""
    return code_digest(spec.script.read_bytes(), context.blob_cache) if isinstance(spec, jobs.ScriptSpec) else ""


def verify_artifact(task: jobs.Verify) -> list[Check]:
    if task.stand_in:
        _use_stand_in()
    if task.cross_cpu:
        from modelkiln.backends.tinygrad.internals.cross_cpu import use_host_kernels

        use_host_kernels(context.scratch)
    if task.loader and task.files:
        from modelkiln.backends.tinygrad.worker.staged import at_real_paths
        from modelkiln.backends.tinygrad.worker.user_functions import load_with

        with at_real_paths(task.files):
            loaded = load_with(task.loader, task.artifact)
        checks = _check(prepared(loaded, task.artifact), task)
        return [*checks, Check("loader", "passed", f"{task.loader[0].name}:{task.loader[1]} loaded it")]
    return _check(unpickle(task.artifact, None), task)


def _check(loaded: dict[Any, Any], task: jobs.Verify) -> list[Check]:
    if isinstance(task.spec, jobs.ModelSpec):
        from modelkiln.backends.tinygrad.worker.checks import model

        subject = model.Pickled(variant_of(loaded, task.spec.variant))
        return model.check(subject, task.spec, task.artifact if task.stand_in or task.cross_cpu else None)
    if isinstance(task.spec, jobs.ScriptSpec):
        from modelkiln.backends.tinygrad.internals import exact
        from modelkiln.backends.tinygrad.worker.capture import script

        exact.install()  # its functions run again here
        return script.check(loaded, task.spec)
    from modelkiln.backends.tinygrad.worker.checks import warp

    return warp.check(loaded, task.spec)


def _make(spec: jobs.Spec) -> tuple[dict[Any, Any], Json]:
    """The dict to pickle, and the receipt's details. Only this kind's code is imported, and so goes in the key."""
    make: Callable[[Any], tuple[dict[Any, Any], Json]]
    if isinstance(spec, jobs.ModelSpec) and spec.variants:
        from modelkiln.backends.tinygrad.worker.model.variants import make
    elif isinstance(spec, jobs.ModelSpec):
        from modelkiln.backends.tinygrad.worker.model.compile import make
    elif isinstance(spec, jobs.ScriptSpec):
        from modelkiln.backends.tinygrad.worker.capture.script import make
    else:
        from modelkiln.backends.tinygrad.worker.warp.compile import make
    return make(spec)


def _use_stand_in() -> None:
    from modelkiln.backends.tinygrad.worker.adreno import stand_in

    stand_in.install()


def describe_file(task: jobs.Describe) -> Json:
    # The script chooses the format, and the user's loader expects the one that was asked for.
    if (container := layout_of(task.artifact).container) != task.container:
        raise KilnError(f"{task.script} wrote the {container} container", f'Ask for container="{container}".')
    return describe(unpickle(task.artifact, None), container)


def describe(artifact: Json, container: str | None) -> Json:
    """An artifact's inputs and outputs, and a pickle's keys, as the receipt gives them."""
    import numpy as np
    from tinygrad import Device

    keys = [key if isinstance(key, str) else repr(key) for key in artifact]
    described: Json = {"device": Device.DEFAULT, **({"container": container, "keys": keys} if container else {})}
    for name, key in (("inputs", "input_specs"), ("outputs", "output_specs")):
        described[name] = [
            {"name": port, "shape": list(shape), "dtype": np.dtype(dtype).name if dtype[0] in "<|" else dtype}
            for port, (shape, dtype, _) in artifact.get(key, {}).items()
        ]
    return described
