"""A wide projection that is only ever sliced becomes one product for each slice, which saves copying its output."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node, coming_from, count_uses
from seqx.exporter.ir.rewrite import Graph

_WIDE = 128  # below this many columns, one more product costs more than the copy


def last_axis_slices(nodes: Iterable[Node]) -> dict[Node, dict[Node, ops.Narrow]]:
    """For each value, the fixed slices of its last axis."""
    slices: dict[Node, dict[Node, ops.Narrow]] = defaultdict(dict)
    for node in nodes:
        if (cut := node.as_(ops.Narrow)) and cut.axis == node.rank - 1 and cut.is_fixed:
            slices[node.args[0]][node] = cut
    return slices


def split_projections(graph: Graph) -> Graph:
    uses, slices = count_uses(graph.roots), last_axis_slices(node for node in graph.nodes() if not node.is_constant)
    found = {}
    for whole, parts in slices.items():
        product, bias = whole.args if whole.is_(ops.Add) else (whole, build.full(0, whole.shape[-1:], whole.dtype))
        fixed = product.is_(ops.Matmul) and product.args[1].is_constant and bias.is_constant
        widths = [part.shape[-1] for part in parts]
        alone = uses[whole] == len(parts) and (product is whole or uses[product] == 1)
        if fixed and alone and max(widths) >= _WIDE and sum(widths) <= product.shape[-1] == bias.shape[-1]:
            for part, cut in parts.items():
                weight, shift = (replace(cut, axis=x.rank - 1)(x) for x in (product.args[1], bias))
                with coming_from(product.origin):
                    found[part] = ops.Add.of(build.matmul(product.args[0], weight), shift)
    return graph.replacing(found.get)
