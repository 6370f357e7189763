"""The messages for nodes that cannot be compiled. Each gives the cause and a fix."""

from collections.abc import Collection

from modelkiln.onnx.graph import Node
from modelkiln.onnx.operators import RANDOM, properties_of
from modelkiln.onnx.shapes import quoted

ONLY_CPUS_LOOP = "loops stay loops only where modelkiln links a CPU's kernels"
UNROLLING_FIX = (
    "Build it for the cpu target, give it fewer steps, or export one step as a model with state= "
    "and call that in a loop"
)


def frozen_message(node: Node, sources: Collection[str]) -> str:
    names = sorted(sources)
    subject = f"input {quoted(names)}" if len(names) == 1 else f"inputs {quoted(names)}"
    example = ", ".join(f'"{name}": ...' for name in names)
    return (
        f"{node.label} takes a shape or a setting from the values of {subject}, and shapes must be static. "
        f"Freeze what never changes, with constants={{{example}}} or --constant {names[0]}=VALUE, "
        "or cut the model in two at this node (onnx.utils.extract_model)"
    )


def predicted_message(node: Node, sources: Collection[str]) -> str:
    """For a size that the model computes from all its inputs, where freezing an input would not help."""
    return (
        f"{node.label} takes a size that the model predicts from {quoted(sorted(sources))}, as a speech model does "
        "its length, and shapes must be static. Export it with a fixed length, or compile the parts before and after "
        "this step as two models (onnx.utils.extract_model) and pad to one length in the caller"
    )


def padded_message(node: Node, sources: Collection[str]) -> str:
    return (
        f"{node.label} reads a value whose size depends on the values of {quoted(sorted(sources))}, which this "
        "operator cannot. Leave out the outputs that need it with outputs= (--output-name), or pad the value to a "
        "fixed size before this node"
    )


def refusal(node: Node, sources: Collection[str]) -> str:
    if properties_of(node.kind).has_unbounded_size:
        return (
            f"{node.label} has an output whose shape depends on the values of {quoted(sorted(sources))}, "
            "and shapes must be static. Export the model without this step and do it in the caller"
        )
    return unsupported_message([node])


def is_for_one_processor(node: Node) -> bool:
    """Whether onnxruntime wrote the node for the layouts or the devices of the machine that optimized the model."""
    is_in_layout = node.domain in ("com.microsoft.nchwc", "com.ms.internal.nhwc") or node.op.startswith("Nhwc")
    return is_in_layout or node.kind in (
        "MemcpyFromHost",
        "MemcpyToHost",
        "com.microsoft.EPContext",
        "com.microsoft.QLinearConv",
    )


def one_processor_message(node: Node) -> str:
    return (
        f"onnxruntime has optimized it for one processor, as {node.kind} shows. Give the original model, or save it "
        "again on the CPU with graph_optimization_level = ORT_ENABLE_BASIC in place of ORT_ENABLE_ALL"
    )


def unsupported_message(nodes: Collection[Node], unaffected: Collection[str] = ()) -> str:
    """`unaffected` are the outputs that need none of the nodes."""
    kinds: dict[str, list[Node]] = {}
    for node in nodes:
        kinds.setdefault(node.kind, []).append(node)
    listed = ", ".join(
        f"{kind} ({len(found)} nodes)" if found[1:] else f"{kind} ({found[0].label.rpartition(' (')[0]})"
        for kind, found in sorted(kinds.items())
    )
    fixes = []
    if unaffected:
        flags = " ".join(f"--output-name {name}" for name in unaffected)
        fixes.append(f"keep only what does not need them, with outputs=[{quoted(unaffected)}] ({flags})")
    if kinds.keys() & RANDOM:
        fixes.append("make the main graph's random numbers inputs, with random_inputs=True (--random-inputs)")
    fix = ", or ".join([*fixes, "export the model without them"])
    return f"unsupported operators: {listed}. {fix[0].upper()}{fix[1:]}"
