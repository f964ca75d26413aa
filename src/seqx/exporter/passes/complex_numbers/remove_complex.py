"""First what is easier to see while complex values are whole, and then their split."""

from seqx.exporter.ir.node import walk_deep
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.complex_numbers.long_convolutions import fuse_long_convolutions
from seqx.exporter.passes.complex_numbers.recurrences import fuse_complex_recurrences
from seqx.exporter.passes.complex_numbers.split import split_complex


def remove_complex(graph: Graph) -> Graph:
    if not any(node.dtype.is_complex for node in walk_deep([*graph.roots, *graph.taps.values()])):
        return graph
    return split_complex(fuse_complex_recurrences(fuse_long_convolutions(graph)))
