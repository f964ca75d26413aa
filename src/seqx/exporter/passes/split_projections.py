"""A wide projection that is only ever sliced becomes one product for each slice, which saves copying its output.

The slices may be of each head, as where a query and its gate come from one projection.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from math import prod

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Shape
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
    joined = {part for node in graph.nodes() if node.is_(ops.Concat) for part in node.args}
    found = {}
    for sliced, parts in slices.items():
        whole = sliced.args[0] if sliced.is_(ops.Reshape) else sliced
        product, bias = whole.args if whole.is_(ops.Add) else (whole, build.full(0, whole.shape[-1:], whole.dtype))
        fixed = product.is_(ops.Matmul) and product.args[1].is_constant and bias.is_constant
        alone = uses[sliced] == len(parts) and all(node is sliced or uses[node] == 1 for node in (whole, product))
        by_columns = sliced.rank >= whole.rank and sliced.shape[: whole.rank - 1] == whole.shape[:-1]
        rejoined = sliced is not whole and not joined.isdisjoint(parts)  # as where only a part of a head is rotated
        if not (fixed and alone and by_columns and product.shape[-1] == bias.shape[-1]) or rejoined:
            continue
        heads, widths = sliced.shape[whole.rank - 1 : -1], [part.shape[-1] for part in parts]
        if max(widths) * prod(heads) >= _WIDE and sum(widths) <= sliced.shape[-1]:
            for part, cut in parts.items():
                with coming_from(product.origin):
                    weight, shift = (_columns(x, (*heads, sliced.shape[-1]), cut) for x in (product.args[1], bias))
                    found[part] = build.reshape(ops.Add.of(build.matmul(product.args[0], weight), shift), part.shape)
    return graph.replacing(found.get)


def _columns(x: Node, layout: Shape, cut: ops.Narrow) -> Node:
    """Those that the cut takes from each head."""
    heads = build.reshape(x, (*x.shape[:-1], *layout))
    kept = replace(cut, axis=heads.rank - 1)(heads)
    return build.reshape(kept, (*x.shape[:-1], prod(kept.shape[x.rank - 1 :])))
