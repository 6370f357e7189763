"""The order in which the passes run."""

from collections.abc import Callable
from dataclasses import replace

from modelkiln.compiler.ir import Graph
from modelkiln.compiler.passes.assign_layouts import assign_layouts
from modelkiln.compiler.passes.build_kernels import build_kernels
from modelkiln.compiler.passes.choose_elementwise_kernels import (
    choose_dequantizers,
    choose_quantizers,
    fuse_picture_quantizers,
)
from modelkiln.compiler.passes.choose_image_kernels import choose_image_kernels
from modelkiln.compiler.passes.choose_integer_kernels import choose_integer_kernels
from modelkiln.compiler.passes.choose_low_bit_kernels import choose_low_bit_kernels
from modelkiln.compiler.passes.choose_plain_kernels import choose_plain_kernels
from modelkiln.compiler.passes.choose_product_kernels import choose_product_kernels
from modelkiln.compiler.passes.choose_row_kernels import choose_row_kernels
from modelkiln.compiler.passes.expand_products import expand_products
from modelkiln.compiler.passes.expand_quantized_operators import expand_quantized_operators
from modelkiln.compiler.passes.fold_batch_norms import fold_batch_norms
from modelkiln.compiler.passes.fold_pads import fold_pads
from modelkiln.compiler.passes.fuse_attention import fuse_attention
from modelkiln.compiler.passes.fuse_epilogues import fuse_epilogues
from modelkiln.compiler.passes.halve_products import halve_products
from modelkiln.compiler.passes.hoist_quantizers import hoist_quantizers
from modelkiln.compiler.passes.insert_stores import insert_stores
from modelkiln.compiler.passes.merge_projections import merge_projections
from modelkiln.compiler.passes.move_scales import move_scales
from modelkiln.compiler.passes.pack_weights import pack_weights
from modelkiln.compiler.passes.recognize_group_norms import recognize_group_norms
from modelkiln.compiler.passes.recognize_layer_norms import recognize_layer_norms
from modelkiln.compiler.passes.split_quantized_lstms import split_quantized_lstms
from modelkiln.compiler.passes.split_transposed_convolutions import split_transposed_convolutions
from modelkiln.compiler.passes.tabulate_activations import tabulate_activations
from modelkiln.compiler.passes.transpose_outputs import transpose_outputs
from modelkiln.kernels.machine import Machine

Pass = Callable[[Graph, Machine], Graph]

PASSES: list[Pass] = [
    # Put the graph into the forms that our kernels take.
    expand_quantized_operators,
    expand_products,
    split_quantized_lstms,
    hoist_quantizers,
    recognize_layer_norms,
    recognize_group_norms,
    fold_pads,
    split_transposed_convolutions,
    # Choose the kernels. Products decide the layouts, and the layouts decide which image kernels pay.
    choose_integer_kernels,
    choose_low_bit_kernels,
    choose_product_kernels,
    choose_row_kernels,
    assign_layouts,
    choose_image_kernels,
    choose_dequantizers,
    # Let those kernels absorb their neighbours.
    move_scales,
    fuse_epilogues,
    choose_quantizers,
    fuse_picture_quantizers,
    tabulate_activations,
    fuse_attention,
    merge_projections,
    # Improve the nodes that are left.
    choose_plain_kernels,
    fold_batch_norms,
    halve_products,
    insert_stores,
    # Write the kernels.
    pack_weights,
    build_kernels,
    transpose_outputs,
]


def run_passes(graph: Graph, machine: Machine, show: Callable[[str, Graph], None] | None = None) -> Graph:
    """Run every pass. `show` is called with the recorded graph, and then with each pass's name and result."""
    if show:
        show("record", graph)
    for each in PASSES:
        graph = _with_bodies(each, graph, machine)
        if show:
            show(each.__name__, graph)
    return graph


def _with_bodies(one_pass: Pass, graph: Graph, machine: Machine) -> Graph:
    for node in graph.nodes:
        if body := node.body:
            body = replace(graph, inputs=body.inputs, nodes=body.nodes, outputs=body.outputs)
            node.body = _with_bodies(one_pass, body, machine)
    return one_pass(graph, machine)
