"""Loads a tinygrad pickle: any container, whole or in chunks, checked against its receipt and under a deadline.

    artifact = load("models/driving_tinygrad.pkl", deadline=1.0)

This file needs only tinygrad. `modelkiln runtime` copies it into a project, and `modelkiln.load` builds on it.
"""

import bisect
import contextlib
import ctypes
import dataclasses
import functools
import gc
import hashlib
import importlib
import inspect
import io
import itertools
import json
import mmap
import os
import pickle
import platform
import signal
import struct
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, BinaryIO

__all__ = ["KilnError", "load"]

EXIT_DEADLINE, EXIT_CLOCK_FAILED = 73, 74
_BUILD_AGAIN = "Copy or build it again."
_COPY_BYTES = 32 << 20
# More buffers than any compile script makes.
_FIRST_FREE_BUFFER_NUMBER = 1 << 24
HIDDEN_CAPTURE = "a capture lies inside an object that is no dict, list or tuple (store it under a key of its own)"


class KilnError(Exception):
    """A fault in a file or an option. `subject` names the file."""

    def __init__(self, cause: str, fix: str = "", subject: str = "") -> None:
        self.cause, self.fix, self.subject = cause, fix, subject
        super().__init__(f"{subject}{': ' * bool(subject)}{cause}. {fix}".strip())


def load(path: str | os.PathLike[str], /, *, deadline: float | None = None, check: bool = True) -> Any:
    """What the pickle holds: a dict, or a bare TinyJit. Load only files that you trust.

    With `check`, the file must have the SHA-256 in `<path>.receipt.json`, and no failed check there. With a
    `deadline`, each call of a capture also waits for the device, and the process exits 73 if that takes more seconds.
    Any fault raises `KilnError`.
    """
    name = os.fspath(path)
    try:
        with io.BufferedReader(_Chunks(name)) as stream:
            loaded = {"artifact": read_pickle(stream, _checked_device(name, stream) if check else None)}
        skip_scripts_buffer_numbers()
        compile_missing_binaries(loaded)
        if deadline is not None:
            watch(loaded, deadline)
    except KilnError as error:
        raise KilnError(error.cause, error.fix, error.subject or name) from None
    except Exception as error:
        cause = f"does not load ({type(error).__name__}: {str(error)[:300]})"
        raise KilnError(cause, "Check that it is whole, and that this tinygrad built it.", name) from error
    if isinstance(found := loaded["artifact"], dict) and "output_specs" in found and callable(found.get("run")):
        found["run"] = _OutputsByName(found["run"], list(found["output_specs"]), name)
    return found


class _OutputsByName:
    """Wraps a model's `run`, because a TinyJit takes `output_buffers` by position and skips any with no memory yet."""

    def __init__(self, run: Any, outputs: list[str], name: str) -> None:
        self.unguarded, self._outputs, self._name = run, outputs, name

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        if (buffers := keywords.get("output_buffers")) is not None:
            if wrong := buffers.keys() ^ self._outputs:
                cause = f'output "{min(wrong)}" is {"unknown" if min(wrong) in buffers else "missing"}'
                raise KilnError(cause, f"The outputs are: {', '.join(self._outputs)}.", self._name)
            keywords["output_buffers"] = {name: buffers[name] for name in self._outputs}
            for tensor in buffers.values():
                if buffer_of(tensor) is None and tensor.numel():
                    buffer_of(tensor.realize())
        return self.unguarded(*positional, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "unguarded"), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.unguarded.__reduce_ex__(protocol)


# Reading the file.


class _Chunks(io.RawIOBase):
    """A file that may be split into chunks, as one stream. A manifest wins over a whole file."""

    def __init__(self, name: str) -> None:
        self._files, self._position = [name], 0
        if os.path.isfile(manifest := f"{name}.chunkmanifest"):
            with open(manifest, "rb") as file:
                text = file.read(64).removeprefix(b"\xef\xbb\xbf").strip()
            if not text.isdigit() or not 1 <= (count := int(text)) <= 9999:
                raise KilnError("holds no chunk count from 1 to 9999", _BUILD_AGAIN, manifest)
            self._files = [f"{name}.chunk{number + 1:02d}of{count:02d}" for number in range(count)]
        for missing in itertools.filterfalse(os.path.isfile, self._files):
            raise KilnError("no such file", "Check the path." if missing == name else _BUILD_AGAIN, missing)
        self._starts = [0, *itertools.accumulate(map(os.path.getsize, self._files))]

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._starts[-1])[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._starts[-1]:
            return 0
        index = bisect.bisect_right(self._starts, self._position) - 1
        with open(self._files[index], "rb", buffering=0) as file:
            file.seek(self._position - self._starts[index])
            count = file.readinto(buffer) or 0
        self._position += count
        return count


def _checked_device(name: str, stream: BinaryIO) -> str | None:
    """Refuse a file that does not match its receipt, and return the device that it was built for."""
    try:
        with open(path := f"{name}.receipt.json", "rb") as file:
            receipt = json.load(file)
        wanted, target, device = receipt["sha256"], receipt["details"].get("target"), receipt["details"].get("device")
        failures = [check["note"] for check in receipt["checks"] if check["status"] == "failed"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise KilnError("is missing or damaged", "Ship it with the artifact, or load with check=False.", path) from None
    if target in ("cpu-hcq", "qcom-ir3"):  # these need more steps after loading
        raise KilnError(f"was built for {target}", "Load it with modelkiln.load.")
    digest = hashlib.sha256()
    while block := stream.read(1 << 20):
        digest.update(block)
    if digest.hexdigest() != wanted:
        raise KilnError("does not have the SHA-256 in its receipt", _BUILD_AGAIN)
    if failures:
        raise KilnError(f"failed a later check ({failures[0]})", "Build it again.")
    return str(device) if device else None


def read_pickle(stream: BinaryIO, device: str | None, unpickler: Any = pickle.Unpickler) -> Any:
    """Unpickle any of the three containers. An arena goes to `device`, or with None to tinygrad's default."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    head = stream.read(9)
    stream.seek(0)
    # `frames` and `arena` start with the length of their opcodes, which never needs its top three bytes.
    if head[5:] != b"\0\0\0\x80":
        return unpickler(stream).load()

    def sized_block() -> bytearray:
        if (length := int.from_bytes(_read_exactly(stream, 8), "little")) > size - stream.tell():
            raise KilnError("is cut short", _BUILD_AGAIN)
        return _read_exactly(stream, length)

    def frames() -> Iterator[pickle.PickleBuffer]:
        while True:
            yield pickle.PickleBuffer(sized_block())

    opcodes = io.BytesIO(sized_block())
    # The opcodes ask either for frames or for parts of an arena.
    from_arena = functools.cache(functools.partial(arena_reader, stream, stream.tell(), size - stream.tell(), device))
    reader = type("Reader", (unpickler,), {"persistent_load": lambda _, identity: from_arena()(identity)})
    return reader(opcodes, buffers=frames()).load()


def arena_reader(stream: BinaryIO, start: int, size: int, device: str | None) -> Callable[[Any], Any]:
    """The `persistent_load` for the `size` bytes at `start`. They go to `device` when the first id is met.

    An id holds the arguments of `Buffer.view`: `(count, dtype, offset)`, or in later trees `(nbytes, offset)`.
    """
    from tinygrad import Device, dtypes
    from tinygrad.device import Buffer

    typed = buffers_have_dtypes()
    place, of_bytes = device or Device.DEFAULT, (dtypes.uint8,) if typed else ()

    def read(offset: int, length: int) -> bytearray:
        stream.seek(start + offset)
        return _read_exactly(stream, length)

    @functools.cache
    def whole() -> Any:
        arena = Buffer(place, max(size, 1), *of_bytes, preallocate=True)
        for offset in range(0, size, _COPY_BYTES):
            block = memoryview(read(offset, min(_COPY_BYTES, size - offset)))
            copy_in(arena.view(len(block), *of_bytes, offset).ensure_allocated(), block)
        return arena

    @functools.cache
    def separate(identity: tuple[Any, ...], length: int) -> Any:
        return Buffer(place, *identity[:-1], initial_value=read(identity[-1], length))

    def persistent_load(identity: Any) -> Any:
        if len(identity) != 2 + typed:
            theirs, ours = ("(count, dtype, offset)" if x else "(nbytes, offset)" for x in (not typed, typed))
            cause = f"its arena names buffers as {theirs}, and this tinygrad as {ours}"
            raise KilnError(cause, "Rebuild it with this tree, or use the tree that built it.")
        length = identity[0] * (identity[1].itemsize if typed else 1)
        if identity[-1] + length > max(size, 1):
            raise KilnError("the file is cut short inside its weights", _BUILD_AGAIN)
        # On OpenCL a buffer cannot be a part of another.
        return separate(identity, length) if place.partition(":")[0] in ("CL", "GPU") else whole().view(*identity)

    return persistent_load


def _read_exactly(stream: Any, length: int) -> bytearray:
    if stream.readinto(data := bytearray(length)) != length:
        raise EOFError("the file is cut short")
    return data


def buffers_have_dtypes() -> bool:
    from tinygrad.device import Buffer

    return "dtype" in inspect.signature(Buffer.__init__).parameters


def copy_in(buffer: Any, data: memoryview) -> None:
    """Copy bytes into a buffer with no kernel. `data` must be writable."""
    if not hasattr(buffer, "copy_from"):
        buffer.copyin(data)
    elif hasattr(buffer, "dtype"):
        buffer.copy_from(type(buffer)("PYTHON", buffer.size, buffer.dtype, opaque=data))
    else:
        buffer.copy_from(type(buffer)("NPY", buffer.nbytes, opaque=data))


def buffer_of(tensor: Any) -> Any:
    """The buffer that is exactly this tensor, allocated if it was not. None for a lazy value or a strided view."""
    with contextlib.suppress(AttributeError):
        # In the newest trees `Tensor.empty` is an ALLOC, which has no buffer until it is realized.
        is_whole = getattr(tensor.uop, "has_buffer_identity", None) or tensor.uop.is_contiguous  # until February 2026
        if tensor.numel() and is_whole() and tensor.uop.base.op.name != "ALLOC":
            return tensor.uop.base.buffer.ensure_allocated()
    return None


def skip_scripts_buffer_numbers() -> None:
    """Number new buffers above those in a plain script's pickle, or an input could overwrite one of its weights."""
    move_counters(lambda now: max(now, _FIRST_FREE_BUFFER_NUMBER))


def move_counters(moved: Callable[[int], int]) -> bool:
    """Move the counter that numbers tinygrad's buffers from 0 in each process. False if this tree has none."""
    node = getattr(sys.modules.get("tinygrad"), "UOp", object)
    counters = {name: value for name, value in vars(node).items() if isinstance(value, itertools.count)}
    for name, counter in counters.items():
        setattr(node, name, itertools.count(moved(next(counter))))
    return bool(counters)


# Finding the captures and their programs, on any tinygrad tree.


def captures_in(artifact: object) -> dict[str, Any]:
    """Each CapturedJit of a single or fused artifact, once, by the keys that lead to it."""
    found: dict[str, Any] = {}
    seen: set[int] = set()

    def visit(value: Any, path: tuple[str, ...]) -> None:
        value = getattr(value, "watched_function", value)
        value = getattr(value, "captured", value)
        if id(value) in seen:
            return
        seen.add(id(value))
        if type(value).__name__ == "CapturedJit":
            name = ".".join(path) or "run"
            found[f"{name} #{len(found)}" if name in found else name] = value
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                visit(part, path)
        elif type(value).__name__ == "Reduced":  # a partial that has not been through a pickle yet
            for part in value.arguments:
                visit(part, path)
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                visit(item, (*path, str(key)))

    visit(artifact, ())
    return found


def hides_a_capture(artifact: object) -> bool:
    """Whether the artifact holds a capture that `captures_in` does not find."""
    seen, waiting = set(map(id, captures_in(artifact).values())), [artifact]
    while waiting:
        if id(value := waiting.pop()) in seen or isinstance(value, type | types.ModuleType):
            continue
        seen.add(id(value))
        if type(value).__name__ == "CapturedJit":
            return True
        # A function's globals lead to the whole program.
        waiting += (value.__closure__ or ()) if isinstance(value, types.FunctionType) else gc.get_referents(value)
    return False


def open_devices() -> tuple[str, ...]:
    from tinygrad import Device

    # With no DEV set, asking for the default tries to open every device.
    return tuple(Device._opened_devices if hasattr(Device, "_opened_devices") else [Device.DEFAULT])


def host_info(node: Any) -> Any:
    """What a call to a host program says of the GPU work that it submits. None for any other UOp."""
    return getattr(node.arg, "aux", None) or getattr(node.arg, "hcq", None)


def outside_programs(linear: Any) -> list[Any]:
    """The UOps of a schedule, without its programs and their code."""
    return list(linear.toposort(lambda node: node.op.name != "PROGRAM", enter_calls=True))


def programs_in(linear: Any, device: str) -> list[Any]:
    """Each program that is compiled for `device`, once, whatever wraps it."""
    programs = dict.fromkeys(
        part for node in outside_programs(linear) for part in node.src if part.op.name == "PROGRAM"
    )
    return [each for each in programs if getattr(getattr(each.arg, "target", None), "device", None) == device]


# Compiling the CPU programs of a retargetable file, which are stored as source.


def compile_missing_binaries(artifact: object) -> None:
    """Compile the programs that were stored as source, for this machine."""
    for capture in captures_in(artifact).values():
        if missing := _uncompiled_programs(capture):
            capture._linear = _compiled(capture._linear, missing, lower_and_compile())


def _uncompiled_programs(capture: Any) -> list[Any]:
    if not hasattr(getattr(capture, "_linear", None), "src") or not lower_and_compile():
        return []
    return [program for program in programs_in(capture._linear, "CPU") if not is_compiled(program)]


def _compiled(linear: Any, programs: list[Any], lower: Any) -> Any:
    from tinygrad import Context, Device, helpers

    # The source is C or LLVM's IR, so it needs the compiler that it was written for, whatever the settings say.
    # The newest trees choose the compiler of host programs by a variable of its own.
    hosts = {call.src[0] for call in outside_programs(linear) if host_info(call)}
    examples = {"DEV": next((program for program in programs if program not in hosts), programs[0])}
    if isinstance(getattr(helpers, "HCQ_RUNTIME_DEV", None), type(helpers.DEV)):
        examples["HCQ_RUNTIME_DEV"] = next((program for program in programs if program in hosts), programs[0])
    settings = {
        name: dataclasses.replace(getattr(helpers, name).target("CPU"), renderer=program.arg.target.renderer)
        for name, program in examples.items()
    }
    with Context(**settings):
        architecture = Device["CPU"].renderer.target.arch
        moved = {program: _for_architecture(program, architecture) for program in programs}
        return lower(with_programs(linear, moved.get))


def _for_architecture(program: Any, architecture: str) -> Any:
    target = dataclasses.replace(program.arg.target, arch=architecture)
    return program.replace(arg=dataclasses.replace(program.arg, target=target))


def with_programs(linear: Any, replacement: Callable[[Any], Any]) -> Any:
    from tinygrad.uop.ops import Ops, PatternMatcher, UPat, graph_rewrite

    rule = PatternMatcher([(UPat(Ops.PROGRAM, name="program"), lambda ctx, program: ctx(program))])
    return graph_rewrite(linear, rule, ctx=replacement, walk=True, enter_calls=True)


def is_compiled(program: Any) -> bool:
    return bool(program.src[-1].op.name == "BINARY")


def lower_and_compile() -> Any:
    """The function lies in one of two modules, by the tree's age."""
    for name in ("tinygrad.engine.realize", "tinygrad.codegen.compile"):
        with contextlib.suppress(ImportError, AttributeError):
            return importlib.import_module(name).lower_and_compile
    return None


# The watchdog, which ends the process when a call outlasts its deadline. Python's threads and signal handlers need the
# interpreter lock, which stuck native code may hold. So each call arms two POSIX timers that exit without Python:
# - The first signals the caller, and its handler is machine code. A spinning real-time caller yields to nothing else.
# - The second runs `_exit` on a thread of libc's, for a caller that takes no signal, as in some waits inside a driver.

_SIGEV_THREAD, _SIGEV_THREAD_ID = 2, 4
_Interval = ctypes.c_long * 4  # struct itimerspec: the period, then the first expiry, each seconds and nanoseconds
_DISARMED = _Interval()
# exit_group(EXIT_DEADLINE). libc's `_exit` cannot be the handler: the status would be the signal's number.
_EXIT_INSTRUCTIONS = {
    # mov edi, status; mov eax, 231; syscall
    "x86_64": struct.pack("<BIBI2B", 0xBF, EXIT_DEADLINE, 0xB8, 231, 0x0F, 0x05),
    # mov x0, status; mov x8, 94; svc 0
    "aarch64": struct.pack("<3I", 0xD2800000 | EXIT_DEADLINE << 5, 0xD2800008 | 94 << 5, 0xD4000001),
}
_NO_DEADLINE = "Load without it."


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_long),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("receiver", ctypes.c_void_p),  # a function, or a thread's id
        ("rest", ctypes.c_byte * 40),
    )


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    return libc if hasattr(libc, "timer_create") else ctypes.CDLL("librt.so.1")  # glibc before 2.34


def _exit_handler() -> ctypes.c_char:
    """The first byte of the handler's code, which keeps its page mapped."""
    if not sys.platform.startswith("linux") or (machine := platform.machine()) not in _EXIT_INSTRUCTIONS:
        cause = f"deadline= needs Linux on x86_64 or aarch64, and this is {sys.platform} on {platform.machine()}"
        raise KilnError(cause, _NO_DEADLINE)
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    page.write(_EXIT_INSTRUCTIONS[machine])
    code = ctypes.c_char.from_buffer(page)
    if _libc().mprotect(ctypes.byref(code), ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_EXEC):
        raise KilnError("deadline= needs a page of executable memory, which this system forbids", _NO_DEADLINE)
    return code


@functools.cache
def _exit_signal() -> tuple[int, ctypes.c_char]:
    """Take an unused real-time signal, and make it end the process. Returns its number and its handler."""
    handler = _exit_handler()
    action = (ctypes.c_void_p * 32)()  # struct sigaction, which starts with the handler
    # Programs count up from SIGRTMIN, and emulators keep the last few for themselves.
    for number in range(signal.SIGRTMAX - 8, signal.SIGRTMIN - 1, -1):
        if not _libc().sigaction(number, None, action) and action[0] is None:
            _libc().signal(number, ctypes.byref(handler))
            return number, handler
    raise KilnError("deadline= needs a real-time signal, and all are in use", _NO_DEADLINE)


class _Timer:
    """A POSIX timer. It records its process, because a forked child inherits no timers."""

    def __init__(self, event: _SignalEvent) -> None:
        self.process, self.handle = os.getpid(), ctypes.c_void_p()
        if _libc().timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self.handle)):
            os._exit(EXIT_CLOCK_FAILED)
        weakref.finalize(self, _delete, self.process, self.handle).atexit = False  # an exit handler may still call

    def set(self, interval: ctypes.Array[ctypes.c_long]) -> None:
        if _libc().timer_settime(self.handle, 0, interval, None):
            os._exit(EXIT_CLOCK_FAILED)


def _delete(process: int, handle: ctypes.c_void_p) -> None:
    if process == os.getpid():
        _libc().timer_delete(handle)


def _signal_timer(number: int) -> _Timer:
    return _Timer(_SignalEvent(signal=number, notify=_SIGEV_THREAD_ID, receiver=threading.get_native_id()))


def _thread_timer() -> _Timer:
    exit_now = ctypes.cast(_libc()._exit, ctypes.c_void_p)
    # libc's thread starts here, with the caller's cores. On a pinned caller's one core, it might never run.
    if is_pinned := len(cores := os.sched_getaffinity(0)) == 1:
        with contextlib.suppress(OSError):  # there may be no other core
            os.sched_setaffinity(0, set(range(os.sysconf("SC_NPROCESSORS_CONF"))) - cores)
    try:
        return _Timer(_SignalEvent(value=EXIT_DEADLINE, notify=_SIGEV_THREAD, receiver=exit_now))
    finally:
        if is_pinned:
            os.sched_setaffinity(0, cores)


class Watched:
    """Stands in for a captured function. Each call, and the device work it starts, must end within `seconds`."""

    def __init__(self, function: Callable[..., Any], seconds: float, finish: Callable[[], None]) -> None:
        self._signal, self._handler = _exit_signal()
        self.watched_function, self._seconds, self._finish = function, seconds, finish
        self._interval = _Interval(0, 0, *divmod(round(seconds * 1e9), 10**9))
        self._threads = threading.local()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        timers = getattr(self._threads, "timers", None)
        if timers is None or timers[0].process != os.getpid():
            timers = self._threads.timers = (_signal_timer(self._signal), _thread_timer())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (self._signal,))
        try:
            for timer in timers:
                timer.set(self._interval)
            result = self.watched_function(*args, **kwargs)
            # A launch returns at once. The wait that can hang comes later, so it is brought inside the deadline.
            self._finish()
            return result
        finally:
            for timer in timers:
                timer.set(_DISARMED)

    def around(self, function: Callable[..., Any]) -> "Watched":
        """The same deadline for a function that has finished its work when it returns."""
        return Watched(function, self._seconds, lambda: None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "watched_function":  # a copy has none at first
            raise AttributeError(name)
        return getattr(self.watched_function, name)


def watch(artifact: dict[Any, Any], deadline: float) -> None:
    """Put each captured function of the artifact under the watchdog."""
    from tinygrad import Device

    if hides_a_capture(artifact):
        raise KilnError(f"cannot be given a deadline: {HIDDEN_CAPTURE}", _NO_DEADLINE)
    if isinstance(deadline, bool) or not (isinstance(deadline, int | float) and 0.001 <= deadline <= 86_400):
        raise KilnError(f"deadline is {deadline!r}", "Give a number of seconds from 0.001 to 86400.")

    def finish() -> None:
        for device in open_devices():
            Device[device].synchronize()

    def visit(value: Any) -> Any:
        if isinstance(value, functools.partial) and any(isinstance(each, Mapping) for each in value.args[:1]):
            visit(value.args[0])  # it only chooses among a model's variants
            return value
        if callable(value) and captures_in(value) and not isinstance(value, Watched):
            return Watched(value, deadline, finish)
        if callable(value) or not captures_in(value):
            return value
        if isinstance(value, MutableMapping):
            value.update({key: visit(item) for key, item in value.items()})
            return value
        return getattr(value, "_make", type(value))(map(visit, value))  # a list, a tuple or a named tuple

    visit(artifact)
