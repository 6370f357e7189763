"""What must hold before a plan is built: hashes of files, the TensorRT version and the GPU's memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.backends.tensorrt.recipes.export_manifest import stated_hashes
from modelkiln.backends.tensorrt.recipes.settings import byte_count
from modelkiln.base.errors import KilnError
from modelkiln.base.files import SHA256
from modelkiln.base.paths import display_path
from modelkiln.base.quantities import format_size
from modelkiln.core.job import Json
from modelkiln.core.session import Session


@dataclass(frozen=True, kw_only=True)
class Pins:
    """The hashes and versions that a build must match. A file with no hash still goes in the key."""

    onnx_sha256: str | None = None
    checkpoint: Path | None = None
    checkpoint_sha256: str | None = None
    export_manifest: Path | None = None
    export_manifest_sha256: str | None = None
    files: Mapping[Path, str] = field(default_factory=dict)
    tensorrt_version: str | None = None
    min_gpu_memory: int | None = None

    def __post_init__(self) -> None:
        for name in ("onnx", "checkpoint", "export_manifest"):
            if (digest := getattr(self, f"{name}_sha256")) is not None:
                object.__setattr__(self, f"{name}_sha256", _digest(f"{name}_sha256", digest))
                if name != "onnx" and getattr(self, name) is None:
                    raise KilnError(f"{name}_sha256 is given without {name}", "Name the file too")
        files = {path: _digest(f"the pin for {display_path(path)}", digest) for path, digest in self.files.items()}
        object.__setattr__(self, "files", files)
        object.__setattr__(self, "min_gpu_memory", byte_count("min_gpu_memory", self.min_gpu_memory))

    def pinned_files(self, onnx: Path) -> dict[str, tuple[Path, str | None]]:
        """The files and their expected hashes, by their role in the key."""
        named = {
            "onnx": (onnx, self.onnx_sha256),
            "checkpoint": (self.checkpoint, self.checkpoint_sha256),
            "export manifest": (self.export_manifest, self.export_manifest_sha256),
            **{f"pin {number}": pin for number, pin in enumerate(self.files.items())},
        }
        return {role: (path, digest) for role, (path, digest) in named.items() if path is not None}

    def check_files(self, onnx: Path, session: Session) -> None:
        wrong = [
            f"{display_path(path)}: its SHA-256 is {session.sha256(path)}, but it is pinned to {digest}. "
            "Restore the file, or update the pin."
            for path, digest in self.pinned_files(onnx).values()
            if digest not in (None, session.sha256(path))
        ]
        files = self.pinned_files(onnx)
        wrong += [
            f"{display_path(files[role][0])}: its SHA-256 is {session.sha256(files[role][0])}, but "
            f"{display_path(files['export manifest'][0])} gives {digest:.64} as {role}_sha256. "
            "Use the files of one export."
            for role, digest in self._stated()
            if role in files and digest != session.sha256(files[role][0])
        ]
        if wrong:
            raise KilnError("\n".join(wrong))

    def compared_with_manifest(self, onnx: Path) -> list[str]:
        """The roles of the files whose hashes the export manifest vouches for."""
        return sorted({role for role, _ in self._stated()} & self.pinned_files(onnx).keys())

    def _stated(self) -> list[tuple[str, str]]:
        return stated_hashes(self.export_manifest) if self.export_manifest else []

    def check_version(self, package: str, version: str) -> None:
        if self.tensorrt_version is not None and str(self.tensorrt_version).strip() != version:
            raise KilnError(
                f"the version is pinned to {self.tensorrt_version}, but {package} is {version}",
                "Install that version, or update the pin",
            )

    def check_gpu(self, gpu: Json | None) -> None:
        if self.min_gpu_memory is not None and (gpu is None or gpu["memory"] < self.min_gpu_memory):
            has = f"{gpu['name']} has {format_size(gpu['memory'])}" if gpu else "this machine has no GPU"
            raise KilnError(
                f"it needs a GPU with {format_size(self.min_gpu_memory)}, but {has}",
                "Use a larger GPU, or lower min_gpu_memory",
            )


def _digest(what: str, given: object) -> str:
    digest = str(given).strip().lower().removeprefix("sha256:")
    if not SHA256.fullmatch(digest):
        raise KilnError(f'{what} is "{given}"', "Give the 64 hex digits of a SHA-256")
    return digest
