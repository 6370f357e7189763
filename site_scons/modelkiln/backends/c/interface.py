"""What a library shows to a C program: its name, its ports and its errors."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from modelkiln.base.errors import KilnError

# The order of `run`'s parameters. State is no parameter.
Role = Literal["input", "output", "count", "state"]
LONGEST_NAME = 64
NULL_POINTER, NO_VARIANT = -1, -2

# The keywords of C and C++, and macros in lower case that compilers and the standard headers define.
_RESERVED = re.compile(
    "alignas|alignof|and|and_eq|asm|assert|auto|bitand|bitor|bool|break|case|catch|char|class|co_await|co_return|"
    "co_yield|compl|complex|concept|const|const_cast|consteval|constexpr|constinit|continue|decltype|default|delete|"
    "do|double|dynamic_cast|else|enum|errno|explicit|export|extern|false|float|for|friend|goto|if|imaginary|inline|"
    "int|linux|long|mutable|namespace|new|noexcept|noreturn|not|not_eq|nullptr|operator|or|or_eq|private|protected|"
    "public|register|reinterpret_cast|requires|restrict|return|short|signed|sizeof|static|static_assert|static_cast|"
    "stderr|stdin|stdout|struct|switch|template|this|thread_local|throw|true|try|typedef|typeid|typename|typeof|"
    r"union|unix|unsigned|using|virtual|void|volatile|while|xor|xor_eq|(u?int\d+|char\d+|wchar)_t"
)
# With -I or -L for its folder, a library of such a name would hide a header or a part of libc.
_SYSTEM_FILES = re.compile(
    "alloca|c|ctype|dl|endian|fcntl|features|fenv|gcc|inttypes|limits|locale|m|malloc|math|memory|pthread|rt|sched|"
    "semaphore|stdarg|stdbool|stddef|stdint|stdio|stdlib|string|strings|threads|unistd|wchar"
)
_FUNCTIONS = ("create", "run", "error", "reset", "destroy")


@dataclass(frozen=True)
class Port:
    # As in the ONNX file, and as in C.
    name: str
    identifier: str
    role: Role
    shape: Sequence[int]
    dtype: str
    # In bytes.
    size: int
    # For state, the ONNX output that holds its next value. For a count, the padded output and its axis.
    output: str = ""
    axis: int = 0


@dataclass(frozen=True)
class Interface:
    name: str
    ports: Sequence[Port]
    # Why a call may be refused. `run` returns the reason's number, from 1.
    refusals: Sequence[str]
    # In a library with variants: this one's name and number, and how many of the refusals come before its own.
    variant: str = ""
    number: int = 0
    earlier_refusals: int = 0

    def having(self, *roles: Role) -> list[Port]:
        return [port for role in roles for port in self.ports if port.role == role]

    @property
    def parameters(self) -> list[Port]:
        return self.having(*get_args(Role)[:-1])

    @property
    def errors(self) -> dict[int, str]:
        """The text for each status of `run` other than 0."""
        unknown = {NO_VARIANT: "there is no such variant"} if self.variant else {}
        return {**unknown, NULL_POINTER: "a pointer is NULL", **dict(enumerate(self.refusals, 1))}

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Interface":
        return cls(**{**data, "ports": [Port(**port) for port in data["ports"]]})


def library_name(stem: str) -> str:
    """The C name for a library's file name, such as `yolo_v8` for "yolo-v8"."""
    name = re.sub(r"[-. ]", "_", stem)
    if not re.fullmatch(rf"[A-Za-z]\w{{0,{LONGEST_NAME - 1}}}", name, re.ASCII):
        cause = f'"{stem:.80}" cannot name its C functions'
        raise KilnError(cause, f"Use up to {LONGEST_NAME} ASCII letters, digits and _, with a letter first.")
    if _RESERVED.fullmatch(name) or _SYSTEM_FILES.fullmatch(name) or name in ("main", "std"):
        raise _taken(name, name)
    return name


def require_free_in_libc(name: str) -> None:
    """Refuse a name such as "sem". A program would link with no warning, and its own `sem_destroy` would be ours."""
    import ctypes

    for symbol in (name, *(f"{name}_{function}" for function in _FUNCTIONS)):
        # A lookup in libm goes on into libc. musl answers to this name too.
        if hasattr(ctypes.CDLL("libm.so.6"), symbol):
            raise _taken(name, symbol)


def _taken(name: str, symbol: str) -> KilnError:
    return KilnError(f'"{symbol}" already has a meaning in C or C++', f"Choose another name, such as {name}_net.")


def identifiers(ports: Iterable[tuple[str, Role]], library: str) -> list[str]:
    """A distinct C name in lower case for each port's ONNX name."""
    found: list[str] = []
    for name, role in ports:
        stem = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:LONGEST_NAME]
        is_usable = stem[:1].isalpha() and not _RESERVED.fullmatch(stem) and stem not in (library, "instance")
        identifier = stem = stem if is_usable else f"{role}_{stem}".rstrip("_")
        number = 1
        while identifier in found:
            identifier = f"{stem}_{(number := number + 1)}"
        found.append(identifier)
    return found
