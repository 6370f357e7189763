"""What a class's source says about its pickled form."""

import ast
from functools import cached_property

from modelkiln.pickles.source import Definition, SourceTree, bindings

UNLIMITED = 1 << 30


def _spelling(node: ast.expr) -> str:
    """The last name of `a.b`, `b(...)` or `b[...]`."""
    match node:
        case ast.Call(func=inner) | ast.Subscript(value=inner):
            return _spelling(inner)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
    return ""


def is_decorated(node: ast.AST, name: str) -> bool:
    return name in map(_spelling, getattr(node, "decorator_list", []))


def accepted_arguments(function: ast.FunctionDef, bound: int) -> range:
    """How many positional arguments a caller may pass, when `bound` are passed for it."""
    arguments = function.args
    most = len(arguments.posonlyargs) + len(arguments.args) - bound
    return range(max(0, most - len(arguments.defaults)), UNLIMITED if arguments.vararg else most + 1)


class ClassSource:
    def __init__(self, tree: SourceTree, definition: Definition) -> None:
        self.tree, self.definition = tree, definition
        self.lineage = [(module, node) for module, node in tree.lineage(definition) if isinstance(node, ast.ClassDef)]
        self.bases = {_spelling(base) for _, node in self.lineage for base in node.bases}

    def method(self, name: str) -> ast.FunctionDef | None:
        found = self.tree.member(self.definition, name)
        return found.node if found and isinstance(found.node, ast.FunctionDef) else None

    @cached_property
    def fields(self) -> dict[str, ast.AnnAssign] | None:
        """The fields of a dataclass or NamedTuple, in order; None for any other class."""
        records = [node for _, node in self.lineage if is_decorated(node, "dataclass") or "NamedTuple" in self.bases]
        if not records:
            return None
        return {
            node.target.id: node
            for record in reversed(records)
            for node in record.body
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
            if _spelling(node.annotation) not in ("ClassVar", "InitVar", "KW_ONLY")
        }

    @cached_property
    def required_attributes(self) -> set[str]:
        """What every instance made by this source holds."""
        if self.fields is not None:
            return {name for name, node in self.fields.items() if not _is_outside_init(node)}
        initialiser = self.method("__init__")
        assignments = (
            [node for node in initialiser.body if isinstance(node, ast.Assign | ast.AnnAssign)] if initialiser else []
        )
        return {
            part.attr
            for node in assignments
            if node.value
            for part in ast.walk(node)
            if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store) and _spelling(part.value) == "self"
        } - {
            name
            for _, node in self.lineage
            for name, bound in bindings(node.body).items()
            if is_decorated(bound, "setter")
        }

    def may_hold(self, attribute: str) -> bool:
        """Whether an instance made by this source can have `attribute` in its state."""
        if attribute in (self.fields or ()) or attribute.startswith(("_RECURSIVE_PROPERTY_", "__orig_class__")):
            return True
        member = self.tree.member(self.definition, attribute)
        if member and is_decorated(member.node, "cached_property"):
            return True
        if (slots := self._slots()) is not None:
            return attribute in slots
        return any(_sets(part, attribute) for _, node in self.lineage for part in ast.walk(node))

    def _slots(self) -> set[str] | None:
        declared = [bindings(node.body).get("__slots__") for _, node in self.lineage]
        if not declared[0]:
            return None
        parts = [part for node in declared if node for part in ast.walk(node)]
        return {part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)}

    def constructor_arguments(self) -> range:
        for module, node in self.lineage:
            for keyword in node.keywords:
                metaclass = self.tree.named(module, keyword.value) if keyword.arg == "metaclass" else None
                call = metaclass and self.tree.member(metaclass, "__call__")
                if call and isinstance(call.node, ast.FunctionDef) and not call.node.args.vararg:
                    return accepted_arguments(call.node, bound=1)
        if self.fields is not None and "__init__" not in bindings(self.lineage[0][1].body):
            passed = [node for node in self.fields.values() if not _is_outside_init(node)]
            return range(sum(node.value is None for node in passed), len(passed) + 1)
        constructor = self.method("__init__") or self.method("__new__")
        return accepted_arguments(constructor, bound=1) if constructor else range(UNLIMITED)

    def written_arguments(self) -> set[int] | None:
        """How many arguments this source's own `__reduce__` writes; None if that cannot be told."""
        reducer = self.method("__reduce_ex__") or self.method("__reduce__")
        counts: set[int] = set()
        for node in ast.walk(reducer) if reducer else ():
            match node:
                case ast.Return(value=ast.Tuple(elts=[_, arguments, *_])) if reducer:
                    if not (found := self._lengths(arguments, reducer)):
                        return None
                    counts |= found
                case ast.Return():
                    return None
        return counts or None

    def _lengths(self, node: ast.expr, reducer: ast.FunctionDef) -> set[int]:
        match node:
            case ast.Tuple(elts=items) | ast.List(elts=items) if not any(isinstance(i, ast.Starred) for i in items):
                return {len(items)}
            case ast.Call(args=[ast.GeneratorExp(generators=[ast.comprehension(iter=source, ifs=[])])]):
                return {len(self.fields)} if self.fields and _spelling(source) == "fields" else set()
            case ast.Call(func=ast.Name(id="tuple"), args=[ast.Name(id=name)]):
                # A literal list that some cases append to.
                start = bindings(reducer.body).get(name)
                changes = [part for part in ast.walk(reducer) if _changes(part, name)]
                only_appended = all(getattr(change, "attr", "") == "append" for change in changes)
                if isinstance(start, ast.Assign) and isinstance(start.value, ast.List) and only_appended:
                    return {n + more for n in self._lengths(start.value, reducer) for more in range(len(changes) + 1)}
        return set()

    def enum_members(self) -> dict[str, int] | None:
        """The values of an enum whose members are all `auto()`; None for any other class."""
        if not self.bases & {"Enum", "IntEnum"}:
            return None
        members = {
            name: node for name, node in bindings(self.lineage[0][1].body).items() if isinstance(node, ast.Assign)
        }
        if not all(_spelling(node.value) == "auto" for node in members.values()):
            return None
        return {name: number for number, name in enumerate(members, 1)}


def _changes(node: ast.AST, name: str) -> bool:
    match node:
        case ast.Attribute(value=ast.Name(id=found)) | ast.AugAssign(target=ast.Name(id=found)):
            return found == name
    return False


def _is_outside_init(node: ast.AnnAssign) -> bool:
    keywords = node.value.keywords if isinstance(node.value, ast.Call) and _spelling(node.value) == "field" else []
    return any(keyword.arg == "init" and ast.unparse(keyword.value) == "False" for keyword in keywords)


def _sets(node: ast.AST, attribute: str) -> bool:
    match node:
        case ast.Attribute(attr=name, ctx=ast.Store()):
            return name == attribute
        case ast.Call(func=setter, args=[_, ast.Constant(value=name), _]):
            return name == attribute and _spelling(setter) in ("setattr", "__setattr__")
    return False
