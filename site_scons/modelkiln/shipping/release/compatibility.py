"""Whether a pickle is compatible with the device, the loader and the tinygrad that it ships with."""

from collections.abc import Iterator
from pathlib import Path

from modelkiln.backends.tinygrad.constants import HOST_DEVICES
from modelkiln.base import chunks
from modelkiln.core.receipt import Receipt
from modelkiln.pickles.built_by import changes_in_tree
from modelkiln.pickles.diagnose import explain_mismatch, first_few
from modelkiln.pickles.scan import Scan
from modelkiln.pickles.source import SourceTree
from modelkiln.shipping.packages.opaque import is_opaque

WARP_KEYS = ("metadata", "run", "input_specs")
MODEL_KEYS = (*WARP_KEYS, "output_specs")
WARP_INPUTS = {"input_frame", "M_inv"}
# The name of Mesa's renderer, as a pickle stores and memoizes a short string.
_MESA_RENDERER = b"\x8c\x03IR3\x94"
_BLOCK_BYTES = 1 << 20


def is_capture(scan: Scan) -> bool:
    return any(known.module.startswith("tinygrad.") for known in scan.globals)


def accelerators(scan: Scan) -> frozenset[str]:
    """The devices that an artifact needs. Any artifact may also use the host."""
    return scan.devices - HOST_DEVICES or frozenset({"CPU"})


def names_mesa(path: Path, scan: Scan) -> bool:
    """Whether a QCOM pickle's kernels come from Mesa's compiler. For one that has no receipt to say so."""
    with chunks.open_joined(path) as stream:
        for start in range(scan.layout.opcodes_start, scan.layout.opcodes_end, _BLOCK_BYTES):
            stream.seek(start)
            if _MESA_RENDERER in stream.read(_BLOCK_BYTES + len(_MESA_RENDERER)):
                return True
    return False


def kind_of(scan: Scan, receipt: Receipt | None) -> str:
    """Which loader the pickle is meant for."""
    keys = set(scan.keys or ())
    if receipt and (is_opaque(receipt) or receipt.details.get("abi") == "jit"):
        return "capture"  # it has no keys that we could ask for
    if receipt and receipt.kind in ("model", "warp"):
        return receipt.kind
    if "run_policy" in keys or any(isinstance(key, tuple) and len(key) == 2 for key in keys if not receipt):
        return "fused" if is_capture(scan) else "capture"
    if receipt and receipt.kind == "capture":
        return "capture"  # its keys are its author's choice
    if scan.inputs == WARP_INPUTS and keys and "output_specs" not in keys:
        return "warp"
    return "model" if keys & {"run", "input_specs", "output_specs"} else "capture"


def key_faults(name: str, scan: Scan, kind: str) -> Iterator[str]:
    keys = scan.keys or ()
    needed = {"model": MODEL_KEYS, "warp": WARP_KEYS, "fused": ("run_policy", "metadata")}.get(kind, ())
    causes = [f'lacks the key "{key}"' for key in needed if key not in keys]
    if kind == "warp":
        causes += [f'has the extra key "{key}"' for key in keys if key not in WARP_KEYS]
        if scan.layout.container != "plain":
            causes.append(f"is in the {scan.layout.container} container, not a plain pickle")
    if kind == "fused" and not any(isinstance(key, tuple) and len(key) == 2 for key in keys):
        causes.append("has no (width, height) key")
    if kind in ("model", "warp", "fused") and not any(known.name.endswith("TinyJit") for known in scan.globals):
        causes.append("holds no TinyJit")
    if causes:
        yield f"{name}: the loader of a {kind} refuses it: it {first_few(causes)}. Build it again."


def tree_faults(name: str, scan: Scan, receipt: Receipt | None, tree: SourceTree) -> Iterator[str]:
    """How a tinygrad tree is incompatible. If the receipt's files all match, the classes are not compared."""
    changed = changes_in_tree(receipt, tree.root)
    if changed == []:
        return
    if error := explain_mismatch(name, scan, tree):
        yield str(error)
    elif changed:
        yield (
            f"{name}: built by another tinygrad than the one in {tree.root}: {first_few(changed)}. "
            "Rebuild it with this tree, or use the tree that built it."
        )
