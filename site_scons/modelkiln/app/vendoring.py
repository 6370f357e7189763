"""Join `runtime/standalone.py` and the definitions that it uses into one module with no import of modelkiln."""

import ast
import functools
from collections.abc import Iterator

from modelkiln.base.seal import SEAL
from modelkiln.core.job import OWN_CODE

ENTRY = "modelkiln.backends.tinygrad.runtime.standalone"
HEADER = "# Written by `modelkiln runtime`, format 1. Run that again rather than editing this file."


def runtime_source() -> str:
    imports: set[str] = set()
    definitions: list[str] = []
    homes: dict[str, str] = {}

    def include(module: str, name: str) -> None:
        """Add a name's definition, after those that it uses."""
        lines, bindings = _bindings(module)
        node = bindings[name]
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("modelkiln"):
            include(str(node.module), name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            imports.add(ast.unparse(node))
        elif name in homes:
            assert homes[name] == module, f"{homes[name]} and {module} both define {name}"
        else:
            homes.update(dict.fromkeys(_names_bound(node), module))
            for used in ast.walk(node):
                assert not (isinstance(used, ast.ImportFrom) and (used.module or "").startswith("modelkiln")), name
                if isinstance(used, ast.Name) and used.id in bindings:
                    include(module, used.id)
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            definitions.append("\n".join(lines[first - 1 : node.end_lineno]))

    include(ENTRY, "load")
    docstring = "\n".join(_bindings(ENTRY)[0]).split('"""')[1]
    head = [HEADER, f"# {SEAL}", f'"""{docstring}"""', "", "from __future__ import annotations", ""]
    head += [*sorted(imports, key=lambda line: (line.startswith("from "), line)), "", '__all__ = ["KilnError", "load"]']
    return "\n\n\n".join(["\n".join(head), *definitions]) + "\n"


@functools.cache
def _bindings(module: str) -> tuple[list[str], dict[str, ast.stmt]]:
    """A module's lines, and the statement that binds each of its global names."""
    text = OWN_CODE.joinpath(*module.split(".")[1:]).with_suffix(".py").read_text(encoding="utf-8")
    bindings: dict[str, ast.stmt] = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                alone = ast.Import([alias]) if isinstance(node, ast.Import) else ast.ImportFrom(node.module, [alias], 0)
                bindings[alias.asname or alias.name.partition(".")[0]] = alone
        else:
            bindings |= dict.fromkeys(_names_bound(node), node)
    return text.splitlines(), bindings


def _names_bound(node: ast.stmt) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        yield from (name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name))
