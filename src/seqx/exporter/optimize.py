"""The order of the passes between capture and state."""

from seqx.exporter.ir.node import Body
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.absorb_epilogues import absorb_epilogues
from seqx.exporter.passes.fuse_attention import fuse_attention, fuse_weights
from seqx.exporter.passes.fuse_conv import fuse_conv
from seqx.exporter.passes.fuse_log_scan import fuse_log_scan
from seqx.exporter.passes.fuse_norm import fuse_norm
from seqx.exporter.passes.fuse_scan import fuse_linear_recurrences, fuse_selective_scans
from seqx.exporter.passes.hoist import hoist, wide_recurrences
from seqx.exporter.passes.settle_layout import settle_layout
from seqx.exporter.passes.split_projections import split_projections
from seqx.exporter.passes.trim_padding import trim_padding


def optimize(graph: Graph, kernels: bool) -> Graph:
    """Without `kernels`, the only fused ops are those that TorchScript has a version of: attention and recurrences."""
    graph = fuse_log_scan(fuse_attention(trim_padding(graph)))
    if kernels:
        graph = fuse_conv(fuse_weights(graph))

    def open_loops(stay_whole: set[Body]) -> Graph:
        opened = settle_layout(hoist(graph, stay_whole))
        return fuse_selective_scans(opened) if kernels else opened

    opened = open_loops(set())
    if unfused := wide_recurrences(opened):
        opened = open_loops(unfused)
    graph = settle_layout(fuse_linear_recurrences(opened))
    return split_projections(fuse_norm(absorb_epilogues(graph))) if kernels else graph
