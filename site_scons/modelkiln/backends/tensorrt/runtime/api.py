"""The TensorRT package in use, with its log kept so that a failure can say why."""

import importlib
import importlib.util
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, TextIO, TypeVar

from modelkiln.backends.tensorrt.runtime.packages import FULL, LEAN, PACKAGES, RTX, not_installed
from modelkiln.base.errors import KilnError

T = TypeVar("T")

_SUPPORTED_MAJORS = ("10", "11")
_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}
_SOURCE_LOCATION = re.compile(
    r"\s*In [\w()]+ at /\S+:\d+( Instruction: .*)?|\[[\w.]+:\d+: \w+\] |^\S+: Error Code \d+: "
)
# Said of every int64 input and every shape input, and of no use to the reader.
_ROUTINE = ("has Int64 binding", "used only at compile-time")


def dtype_name(dtype: Any) -> str:
    return _DTYPES.get(dtype.name, str(dtype.name).lower())


def tidy(message: str) -> str:
    """A TensorRT message on one line, without the places in NVIDIA's source."""
    return " ".join(_SOURCE_LOCATION.sub("", message).split()).rstrip(".")


def installed_package(wanted: str | None, loads_only: bool) -> str:
    for package in [wanted, *[LEAN] * (loads_only and wanted == FULL)] if wanted else PACKAGES:
        if importlib.util.find_spec(package.replace("-", "_")):
            return package
    raise not_installed(wanted)


class Api:
    """With `loads_only`, tensorrt-lean stands in for a tensorrt that is not installed."""

    def __init__(self, package: str | None, loads_only: bool = False) -> None:
        self.package = installed_package(package, loads_only)
        try:
            self.trt = trt = importlib.import_module(self.package.replace("-", "_"))
        except (ImportError, OSError) as error:
            raise KilnError(
                f"{self.package} does not load: {error}", "Install its libraries, or name their folders in the overlay"
            ) from None
        self.version: str = trt.__version__
        self.is_rtx = self.package == RTX
        if not self.is_rtx and self.version.partition(".")[0] not in _SUPPORTED_MAJORS:
            raise KilnError(f"{self} is not supported", f"Install version {' or '.join(_SUPPORTED_MAJORS)}")
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self._log: tuple[TextIO, int] | None = None
        api, errors, warnings, levels = self, self.errors, self.warnings, trt.ILogger.Severity

        class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
            def log(self, severity: Any, msg: str) -> None:
                if api._log and int(severity) <= api._log[1]:
                    print(f"[{severity.name}] {msg}", file=api._log[0], flush=True)
                if severity in (levels.INTERNAL_ERROR, levels.ERROR):
                    errors.append(tidy(msg))
                elif severity == levels.WARNING and not any(routine in msg for routine in _ROUTINE):
                    warnings.append(tidy(msg))

        self.logger = Logger()

    def __str__(self) -> str:
        return f"{self.package} {self.version}"

    def keep_log(self, file: TextIO, level: str) -> None:
        """Write TensorRT's own messages, down to this severity, as they come."""
        self._log = file, int(getattr(self.trt.ILogger.Severity, level.upper()))

    def mask(self, enum: str, names: Collection[str]) -> int:
        """The bits of some members of one of TensorRT's enums."""
        members = getattr(self.trt, enum).__members__
        if unknown := set(names) - members.keys():
            raise KilnError(f"{self} has no {enum} {min(unknown)}", f"Choose from: {', '.join(members)}")
        return sum({1 << int(members[name]) for name in names})

    def libraries(self) -> list[Path]:
        """TensorRT's core library as the loader found it, which need not be the one beside the bindings."""
        maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
        mapped = re.findall(r" (/.*/lib(?:nvinfer|nvinfer_lean|tensorrt_rtx)\.so[.\d]*)$", maps, re.MULTILINE)
        return [Path(path) for path in sorted(set(mapped))]

    def link_plain_names(self, folder: Path) -> None:
        """Add links with unversioned names. tensorrt-rtx's parser opens libtensorrt_rtx.so for any plugin.

        `folder` is on LD_LIBRARY_PATH.
        """
        for library in self.libraries():
            if not os.path.lexists(link := folder / f"{library.name.partition('.')[0]}.so"):
                link.symlink_to(library)

    def require(self, result: T, failure: str) -> T:
        """Return `result`, or raise with the logged cause if TensorRT returned None or False."""
        if result is None or result is False:
            raise KilnError(f"{self} {failure}: {self.cause()}")
        self.errors.clear()
        return result

    def cause(self) -> str:
        first = self.errors[0] if self.errors else "it gives no reason"
        self.errors.clear()
        return first
