"""The contract with tinygrad's internals. After a bump, run it with the new tree first on PYTHONPATH."""

import ast
import pkgutil

from modelkiln.backends.tinygrad.internals.patches import PATCHES
from tests.support import SITE_SCONS

BACKEND = SITE_SCONS / "modelkiln" / "backends" / "tinygrad"
_FOLDERS = ("internals", "worker/adreno", "worker/bounded_wait")
SEAM = [BACKEND / "loader.py", *(path for folder in _FOLDERS for path in (BACKEND / folder).glob("*.py"))]
# Bound only when HCQ2=1, which is why they are patched.
CONDITIONAL = {f"tinygrad.engine.realize.{name}" for name in ("HCQ_RUNTIME_DEV", "hcq_compile", "hcq_link")}
# Only trees of 2026 before 0.14 have these. `test_pinned_trees.py` uses them.
EARLIER = {
    "tinygrad.engine.realize.CompiledRunner",
    "tinygrad.uop.ops.CustomKernel.__repr__",
    "tinygrad.uop.ops.Ops.DEVICE",
    "tinygrad.uop.ops.UOp.is_contiguous",
}


def names_used(path):
    """Each name that a file imports from tinygrad, and each attribute that it takes of one."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "tinygrad"]
    imported = {alias.asname or alias.name: f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    yield from imported.values()
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported:
            yield f"{imported[node.value.id]}.{node.attr}"


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_tinygrad_has_every_internal_name_that_we_use():
    users = {name: path.name for path in SEAM for name in names_used(path)}
    users |= {target.replace(":", "."): f"the patch to {reason}" for target, reason in PATCHES.items()}
    assert len(users) > 60
    assert not [
        f"{name}, used by {user}"
        for name, user in users.items()
        if name not in CONDITIONAL | EARLIER and not exists(name)
    ]


def test_no_other_file_reaches_inside_a_tensor():
    """The linter sees imports, and not attributes."""
    insides = {"uop", "_buf", "_linear", "_pool", "_opened_devices", "allocator", "renderer", "custom_kernel"}
    files = set(SITE_SCONS.rglob("*.py")) - set(SEAM)
    nodes = [(path, node) for path in files for node in ast.walk(ast.parse(path.read_text()))]
    assert not [f"{path.name}: .{node.attr}" for path, node in nodes if getattr(node, "attr", None) in insides]
