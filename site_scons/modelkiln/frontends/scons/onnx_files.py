"""`env.OnnxFiles`."""

from typing import Any

_ANY_CASE = "*.[oO][nN][nN][xX]"


def onnx_files(env: Any, folder: Any = ".") -> list[Any]:
    """The models in a folder, by name. Unlike `Glob`, this finds those that exist only as chunks."""
    directory = env.Dir(folder)
    found = [*directory.glob(_ANY_CASE), *directory.glob(f"{_ANY_CASE}.chunkmanifest")]
    names = {node.name.removesuffix(".chunkmanifest") for node in found if not node.srcnode().isdir()}
    # Without "./", SCons would take a leading "#" for the top of the project.
    return [directory.File(f"./{name}") for name in sorted(names)]
