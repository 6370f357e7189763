"""A QCOM device for machines that have none. Mesa compiles its kernels; the host runs their UOps."""

import ctypes
import ctypes.util
import functools
from dataclasses import replace
from typing import Any

from tinygrad.device import Compiled, Device, Program, TinyELF
from tinygrad.engine.jit import GraphRunner
from tinygrad.engine.realize import run_linear
from tinygrad.helpers import IMAGE, mv_address
from tinygrad.renderer.nir import IR3Renderer
from tinygrad.runtime.ops_python import PythonAllocator
from tinygrad.runtime.support.compiler_mesa import IR3Compiler
from tinygrad.uop.ops import Ops, UOp

from modelkiln.backends.tinygrad.internals import patches
from modelkiln.backends.tinygrad.worker.adreno.host_renderer import MATH_FUNCTIONS, HostRenderer
from modelkiln.backends.tinygrad.worker.adreno.machine_code import require_launchable, without_pointers
from modelkiln.base.errors import KilnError

_programs: dict[bytes, UOp] = {}


class HostReplay(Program):  # type: ignore[misc]
    """Runs one kernel's UOps on the CPU."""

    def __init__(self, device: Compiled, binary: TinyELF) -> None:
        program, host = _programs[binary.profile_key], Device["CPU"]
        lines = list(program.src[1].src)
        if lines[-1].op is not Ops.SINK or program.arg.target.renderer != "IR3":
            raise KilnError(f"kernel {binary.name} was not built for qcom-ir3, so it runs only on the device")
        if program.arg.local_size is None:
            raise KilnError("NOLOCALS=1 picks group sizes by timing the device", "Build for qcom-ir3 without it.")
        require_launchable(binary.name, binary.lib, program.arg.local_size)
        renderer = HostRenderer(replace(host.renderer.target, renderer="CLANG"))
        library = renderer.compiler.compile_cached(renderer.render_launch(lines, program.arg.local_size))
        self._loaded = host.runtime(replace(binary, lib=library, target=renderer.target))

    def __call__(
        self, *buffers: memoryview, global_size: tuple[int, ...], vals: tuple[int, ...] = (), **_: Any
    ) -> None:
        arguments = (*map(mv_address, buffers), *vals, *global_size, *_math_addresses())
        self._loaded.fxn(*map(ctypes.c_uint64, arguments))


class _Batch(GraphRunner):  # type: ignore[misc]
    """Batches the same calls as the device's own graph runner: kernels, and no copies."""

    def __call__(self, input_uops: tuple[UOp, ...], var_vals: dict[str, int], wait: bool = False) -> None:
        run_linear(self.linear, var_vals, input_uops, update_stats=False, jit=True)


class _Memory(PythonAllocator):  # type: ignore[misc]
    def _alloc(self, size: int, options: Any) -> memoryview:
        if options.external_ptr is not None:
            return memoryview((ctypes.c_ubyte * size).from_address(options.external_ptr)).cast("B")
        # Page-aligned like the device's, since kernels use aligned vector loads.
        memory = memoryview(bytearray(size + 4096))
        start = -mv_address(memory) % 4096
        return memory[start : start + size]


class StandIn(Compiled):  # type: ignore[misc]
    def __init__(self, device: str) -> None:
        # Without the pitch alignment, IMAGE=1 silently uses no images.
        architecture = "a630,IMAGE_PITCH_ALIGNMENT=64" if IMAGE else "a630"
        super().__init__(device, _Memory(self), [IR3Renderer], HostReplay, _Batch, arch=architecture)


@functools.cache
def install() -> None:
    """Replace the QCOM device with the stand-in. Call it before anything opens the device."""
    to_elf, compile_shader = UOp.to_elf, IR3Compiler.compile

    def remember(program: UOp) -> Any:
        _programs[program.key] = program  # a runtime is handed the binary alone, and the replay needs the UOps
        return to_elf(program)

    def compile_cleanly(compiler: Any, source: Any) -> bytes:
        return without_pointers(compile_shader(compiler, source))

    patches.install("tinygrad.runtime.ops_qcom:QCOMDevice", StandIn)
    patches.install("tinygrad.uop.ops:UOp.to_elf", remember)
    patches.install("tinygrad.runtime.support.compiler_mesa:IR3Compiler.compile", compile_cleanly)


@functools.cache
def _math_addresses() -> tuple[int, ...]:
    library = ctypes.CDLL(ctypes.util.find_library("m") or "libm.so.6")
    return tuple(ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in MATH_FUNCTIONS)
