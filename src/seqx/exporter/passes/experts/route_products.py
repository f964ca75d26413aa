"""Turns a product with matrices that were looked up for each row into one that reads each chosen matrix once."""

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import common_shape, is_static, with_size
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.places import key_count
from seqx.exporter.ir.rewrite import Graph


def route_products(graph: Graph) -> Graph:
    return graph.rewrite_deep(lambda old, node: _routed(node))


def routed(x: Node, ids: Node, matrices: Node, skips: bool) -> Node:
    """The rows of `x` and the ids broadcast."""
    shape = common_shape(with_size(x.shape, x.rank - 1, 1), ids.shape)
    return ops.Routed(skips)(build.expand(x, (*shape[:-1], x.shape[-1])), build.expand(ids, shape), matrices)


def _routed(node: Node) -> Node | None:
    if not node.is_(ops.Matmul):
        return None
    left, right = node.args
    if result := _with_looked_up(left, right):
        return result
    result = _with_looked_up(build.transpose(build.to_rank(right, node.rank)), build.transpose(left))
    return result and build.transpose(result)


def _with_looked_up(x: Node, matrices: Node) -> Node | None:
    while matrices.is_(ops.Reshape) and matrices.shape[-2:] == matrices.args[0].shape[-2:]:
        lookup, axes = build.unviewed(matrices.args[0])
        if not _is_lookup(lookup) or axes[:-2] != tuple(range(lookup.rank - 2)):
            return None
        flat = build.gather(lookup.args[0], build.reshape(lookup.args[1], matrices.shape[:-2]), 0)
        matrices = flat if axes[-1] == lookup.rank - 1 else build.transpose(flat)
    lookup, axes = build.unviewed(build.unexpanded(matrices))
    if not _is_lookup(lookup) or set(axes[-2:]) != {lookup.rank - 2, lookup.rank - 1}:
        return None
    table, ids = lookup.args[0], build.cast(lookup.args[1], torch.int64)
    if (key_count(ids) or table.shape[0] + 1) > table.shape[0]:  # an id may be negative, or an error
        ids = build.gather(build.iota(table.shape[0]), ids, 0)
    table = table if axes[-1] == lookup.rank - 1 else build.transpose(table)
    x = build.expand(x, (*common_shape(build.to_rank(matrices, x.rank).shape[:-2], x.shape[:-2]), *x.shape[-2:]))
    return routed(x, build.to_rank(build.view(ids, [*axes[:-2], None, None]), x.rank), table, skips=False)


def _is_lookup(node: Node) -> bool:
    if node.op != ops.Gather(0) or node.is_constant:
        return False
    return node.args[0].rank == 3 and node.args[0].is_constant and is_static(*node.args[0].shape)
