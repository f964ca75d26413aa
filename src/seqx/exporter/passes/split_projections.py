"""A wide projection that is only ever sliced becomes one product for each slice, which saves copying its output."""

from collections import defaultdict

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import is_static
from seqx.exporter.ir.node import coming_from, count_uses
from seqx.exporter.ir.rewrite import Graph

_WIDE = 128  # below this many columns, one more product costs more than the copy


def split_projections(graph: Graph) -> Graph:
    uses, slices = count_uses(graph.roots), defaultdict(list)
    for node in graph.nodes():
        if node.op == "narrow" and node.attrs[0] == node.rank - 1 and is_static(*node.attrs) and not node.is_constant:
            slices[node.args[0]].append(node)
    found = {}
    for whole, parts in slices.items():
        product, bias = whole.args if whole.op == "add" else (whole, build.full(0, whole.shape[-1:], whole.dtype))
        fixed = product.op == "matmul" and product.args[1].is_constant and bias.is_constant
        widths = [part.shape[-1] for part in parts]
        alone = uses[whole] == len(parts) and (product is whole or uses[product] == 1)
        if fixed and alone and max(widths) >= _WIDE and sum(widths) <= product.shape[-1] == bias.shape[-1]:
            for part in parts:
                weight, shift = (build.narrow(x, x.rank - 1, *part.attrs[1:]) for x in (product.args[1], bias))
                with coming_from(product.origin):
                    found[part] = build.apply("add", build.matmul(product.args[0], weight), shift)
    return graph.replacing(found.get)
