"""Finds classes and functions in a compiler tree by parsing its source. Nothing is imported."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from modelkiln.base.errors import KilnError

LONGEST_ALIAS_CHAIN = 16


class Definition(NamedTuple):
    module: str
    node: ast.AST  # A class, a function, or something that only running the code could explain.


def statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of one scope, those in its if, try and with blocks included."""
    for node in body:
        yield node
        if isinstance(node, ast.If | ast.Try | ast.With):
            for block in ("body", "orelse", "finalbody"):
                yield from statements(getattr(node, block, []))


def bindings(body: list[ast.stmt]) -> dict[str, ast.stmt]:
    """The last statement to bind each name of a scope."""
    names: dict[str, ast.stmt] = {}
    for node in statements(body):
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                names[name] = node
            case ast.Assign(targets=targets):
                names |= {part.id: node for target in targets for part in _stored_names(target)}
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                names |= {alias.asname or alias.name: node for alias in aliases}
    return names


def _stored_names(target: ast.expr) -> list[ast.Name]:
    return [part for part in ast.walk(target) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]


class SourceTree:
    """A folder that holds `tinygrad/`. Each module is parsed once, when first asked for."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._modules: dict[str, dict[str, ast.stmt]] = {}

    def file(self, module: str) -> Path | None:
        parts = module.split(".")
        if len(module) > 200 or not all(part.isidentifier() and part.isascii() for part in parts):
            return None
        stem = self.root.joinpath(*parts)
        return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)

    def find(self, module: str, name: str, depth: int = 0) -> Definition | None:
        """Follows re-exports and aliases. `name` may be dotted."""
        first, *members = name.split(".")
        found = self._top_level(module, first, depth)
        for member in members:
            if found is None or not isinstance(found.node, ast.ClassDef):
                break
            found = self.member(found, member)
        return found

    def lineage(self, definition: Definition) -> list[Definition]:
        """A class, then those of its ancestors that the tree defines."""
        found = [definition]
        for module, node in found:
            for base in getattr(node, "bases", []):
                parent = self.named(module, base.value if isinstance(base, ast.Subscript) else base)
                if parent and isinstance(parent.node, ast.ClassDef) and parent not in found:
                    found.append(parent)
        return found

    def member(self, definition: Definition, name: str) -> Definition | None:
        for module, node in self.lineage(definition):
            if member := bindings(getattr(node, "body", [])).get(name):
                return Definition(module, member)
        return None

    def named(self, module: str, expression: ast.expr) -> Definition | None:
        return self.find(module, expression.id) if isinstance(expression, ast.Name) else None

    def _top_level(self, module: str, name: str, depth: int) -> Definition | None:
        names = self._parse(module)
        node = names.get(name) or names.get("*") or names.get("__getattr__")
        if node is None or depth > LONGEST_ALIAS_CHAIN:
            return None
        match node:
            case ast.ImportFrom(names=aliases):
                origin = self._absolute(module, node)
                original = next((alias.name for alias in aliases if (alias.asname or alias.name) == name), name)
                if self.file(origin):
                    return self.find(origin, original, depth + 1)
            case ast.Assign(targets=[ast.Name()], value=ast.Name(id=original)):
                return self.find(module, original, depth + 1) or Definition(module, node)
            case ast.FunctionDef(name="__getattr__"):
                return Definition(module, ast.Pass())
        return Definition(module, node)

    def _absolute(self, module: str, node: ast.ImportFrom) -> str:
        if not node.level:
            return node.module or ""
        file = self.file(module)
        parts = [*module.split("."), "__init__"] if file and file.name == "__init__.py" else module.split(".")
        return ".".join(filter(None, [*parts[: -node.level], node.module]))

    def _parse(self, module: str) -> dict[str, ast.stmt]:
        if module not in self._modules:
            file = self.file(module)
            try:
                self._modules[module] = bindings(ast.parse(file.read_bytes()).body) if file else {}
            except (OSError, SyntaxError, ValueError, RecursionError) as error:
                raise KilnError(
                    f"cannot be read as Python ({error})", "Restore it, or use the Python it was written for.", file
                ) from None
        return self._modules[module]
