"""clang and LLVM: the system's where they work, else the clang that pip installs with `ziglang`."""

import glob
import os
import platform
import re
from dataclasses import dataclass

from modelkiln.base.errors import KilnError
from modelkiln.base.files import sha256_bytes, sha256_file
from modelkiln.core.job import Json
from modelkiln.core.memo import Watch
from modelkiln.core.session import Session
from modelkiln.toolchain.cpu import unknown_cpu
from modelkiln.toolchain.interpreter import Interpreter
from modelkiln.toolchain.programs import ProbeStopped, find_program, is_wrapper, output_of

ZIG_CLANG = os.path.join(os.path.dirname(os.path.abspath(__file__)), "zig-clang")
# LLVM 15 loads, then rejects tinygrad's real kernels. Those between are used only when named.
OLDEST_LLVM = 18

_CLANG_TRIAL = "typedef float v __attribute__((ext_vector_type(4))); void f(v *p) { p[0] *= p[1]; }"
_LLVM_VERSION = """
import ctypes, sys
numbers = [ctypes.c_uint() for _ in range(3)]
ctypes.CDLL(sys.argv[1]).LLVMGetVersion(*map(ctypes.byref, numbers))
print(*(number.value for number in numbers), sep=".")
"""


class NoClang(KilnError):
    pass


@dataclass(frozen=True)
class Tool:
    path: str
    version: str
    sha256: str
    # What tells tinygrad to use it.
    environment: dict[str, str]

    @property
    def fact(self) -> str:
        return f"{self.version} {self.sha256}"


def find_clang(interpreter: Interpreter, session: Session) -> Tool:
    """Find clang: the one that MODELKILN_CC names, or else the first that works of CC, clang and zig."""
    named, usual = session.variables.get("MODELKILN_CC"), session.variables.get("CC")
    candidates = [named] if named else [*([usual] if usual else []), "clang", "zig"]
    zig = os.path.join(interpreter.folders["ziglang"], "zig") if "ziglang" in interpreter.folders else "zig"

    def probe(watch: Watch) -> Json:
        problems = []
        for name in candidates:
            is_zig = name.lower() == "zig"
            try:
                if (path := find_program(zig if is_zig else name, interpreter.environment["PATH"], watch)) is None:
                    raise KilnError(f"{name} is not installed")
                environment = {"CC": ZIG_CLANG, "MODELKILN_ZIG": path} if is_zig else {"CC": path}
                variables, sha256 = {**interpreter.environment, **environment}, sha256_file(path)
                version = _try_clang(environment["CC"], variables)
                if is_wrapper(path):
                    sha256 = sha256_bytes(f"{sha256} {_behaviour(environment['CC'], variables)}".encode())
                return vars(Tool(path, version, sha256, environment))
            except ProbeStopped:
                raise
            except KilnError as problem:
                problems.append(str(problem))
        raise NoClang(f"no working clang: {'; '.join(problems)}", "Install clang, or run `pip install ziglang`.")

    return Tool(**session.remember(f"clang {candidates} {zig} {ZIG_CLANG} {interpreter.environment['PATH']}", probe))


def _try_clang(clang: str, environment: dict[str, str]) -> str:
    if not (version := re.search(r"clang version (\S+)", output_of([clang, "--version"], environment))):
        raise KilnError(f"{clang} is not clang")
    target = f"--target={platform.machine()}-none-unknown-elf"
    output_of([clang, "-c", "-x", "c", "-ffreestanding", target, "-", "-o", "-"], environment, _CLANG_TRIAL)
    return version[1]


def _behaviour(clang: str, environment: dict[str, str]) -> str:
    """The macros and the code that a wrapper gives. They show the flags that it adds, wherever it finds them."""
    command = [clang, "-x", "c", "-ffreestanding", "-", "-o", "-"]
    return "".join(output_of([*command, *flags], environment, _CLANG_TRIAL) for flags in (["-E", "-dM"], ["-S", "-g0"]))


def require_arm_cpu(name: str, clang: Tool, interpreter: Interpreter, session: Session) -> None:
    """Refuse an Arm CPU that clang does not know. LLVM would only warn."""

    def compiles_for(cpu: str) -> bool:
        flags = ["-c", "-x", "c", "-ffreestanding", "--target=arm64-none-unknown-elf", f"-mcpu={cpu}", "-", "-o", "-"]
        try:
            output_of([clang.environment["CC"], *flags], {**interpreter.environment, **clang.environment}, _CLANG_TRIAL)
        except ProbeStopped:
            raise
        except KilnError:
            return False
        return True

    def probe(watch: Watch) -> bool:
        if compiles_for(name):
            return True
        if compiles_for("generic"):
            raise unknown_cpu(name)
        raise KilnError(f"{clang.path} cannot compile for Arm", "Name another clang with MODELKILN_CC.")

    session.remember(f"arm cpu {name} {clang.fact}", probe)


def find_llvm(interpreter: Interpreter, session: Session) -> Tool | None:
    """Find libLLVM: the one that MODELKILN_LLVM or LLVM_PATH names, or else the newest that loads."""
    named = session.variables.get("MODELKILN_LLVM") or session.variables.get("LLVM_PATH")
    if named and named.lower() == "off":
        return None
    folders = library_folders(interpreter)

    def probe(watch: Watch) -> Json | None:
        for path in [os.path.abspath(named)] if named else _installed_llvms(folders, watch):
            watch(path)
            try:
                command = [interpreter.executable, "-I", "-S", "-c", _LLVM_VERSION, path]
                version = output_of(command, interpreter.environment).strip()
            except ProbeStopped:
                raise
            except KilnError as error:
                if named:
                    raise KilnError(
                        f"{named} is no libLLVM 16 or later: {error}", "Name one, or set MODELKILN_LLVM=off."
                    ) from None
                continue
            if named or int(version.partition(".")[0]) >= OLDEST_LLVM:
                return vars(Tool(path, version, sha256_file(path), {"LLVM_PATH": path}))
        return None

    found = session.remember(f"llvm {named and os.path.abspath(named)} {folders}", probe)
    return None if found is None else Tool(**found)


def library_folders(interpreter: Interpreter) -> list[str]:
    extra = [folder for folder in interpreter.environment.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
    return [*extra, f"/usr/lib/{platform.machine()}-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib"]


def _installed_llvms(folders: list[str], watch: Watch) -> list[str]:
    """The installed libLLVMs, newest first. ctypes' find_library misses those with a version in the name."""
    watch("/opt/homebrew/opt")
    paths = glob.glob("/opt/homebrew/opt/llvm*/lib/libLLVM.dylib")
    for folder in folders:
        watch(folder)
        paths += sorted(glob.glob(os.path.join(glob.escape(folder), "libLLVM*.so*")))
    versions = {}
    for path in paths:
        number = re.search(r"(?:LLVM(?:-|\.so\.)|llvm@)(\d+)", f"{path} {os.path.realpath(path)}")
        versions[path] = int(number[1]) if number else OLDEST_LLVM
    return sorted((path for path in paths if versions[path] >= OLDEST_LLVM), key=lambda path: -versions[path])
