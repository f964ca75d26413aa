"""The order of the passes between capture and state."""

from seqx.exporter.ir.ops import Body
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.absorb_epilogues import absorb_epilogues
from seqx.exporter.passes.experts.choose_experts import choose_experts
from seqx.exporter.passes.experts.route_products import route_products
from seqx.exporter.passes.experts.undo_selections import undo_selections
from seqx.exporter.passes.fold_positions import fold_positions
from seqx.exporter.passes.fuse_attention import fuse_attention, fuse_weights
from seqx.exporter.passes.fuse_conv import fuse_conv, split_convs
from seqx.exporter.passes.fuse_gates import fuse_gates
from seqx.exporter.passes.fuse_log_scan import fuse_log_scan
from seqx.exporter.passes.fuse_matrix_scan import fuse_matrix_scans
from seqx.exporter.passes.fuse_norm import fuse_norm
from seqx.exporter.passes.fuse_scan import fuse_linear_recurrences, fuse_selective_scans
from seqx.exporter.passes.fuse_stick_breaking import fuse_stick_breaking
from seqx.exporter.passes.hoist import hoist, wide_recurrences
from seqx.exporter.passes.lift_networks import lift_networks
from seqx.exporter.passes.settle_layout import settle_layout
from seqx.exporter.passes.split_joined_inputs import split_joined_inputs
from seqx.exporter.passes.split_projections import split_projections
from seqx.exporter.passes.trim_padding import trim_padding
from seqx.exporter.stages import run, run_all


def optimize(graph: Graph, kernels: bool) -> Graph:
    """Without `kernels`, the only fused ops are those that TorchScript has a version of: attention and recurrences."""
    graph = run_all(graph, undo_selections, route_products, choose_experts)
    graph = run_all(
        graph, fold_positions, trim_padding, fuse_stick_breaking, fuse_attention, fuse_log_scan, lift_networks
    )
    if kernels:
        graph = run_all(graph, fuse_weights, fuse_conv)
    graph = run(split_joined_inputs, graph)

    def open_loops(stay_whole: set[Body]) -> Graph:
        opened = run(settle_layout, run(hoist, graph, stay_whole))
        return run(fuse_selective_scans, opened) if kernels else opened

    opened = open_loops(set())
    if kernels and (matrices := run(fuse_matrix_scans, graph, opened)).roots != graph.roots:
        graph = matrices
        opened = open_loops(set())
    if unfused := wide_recurrences(opened):
        opened = open_loops(unfused)
    graph = run_all(opened, fuse_linear_recurrences, settle_layout)
    return run_all(graph, absorb_epilogues, split_convs, fuse_norm, split_projections, fuse_gates) if kernels else graph
