"""A factor or an offset for each channel after a convolution, as in a batch norm, goes into its weights."""

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, count_uses
from seqx.exporter.ir.rewrite import Graph, transform


def fold_into_conv(graph: Graph) -> Graph:
    uses = count_uses(graph.roots)

    def fold(old: Node, node: Node) -> Node | None:
        if not node.is_(ops.Add, ops.Mul) or node.dtype is not torch.float32 or len(old.args) != 2:
            return None
        for place in range(2):
            conv, other = node.args[place], node.args[1 - place]
            if conv.is_(ops.Conv, ops.ConvTranspose) and conv.shape == node.shape and uses[old.args[place]] == 1:
                return _folded(conv, other, is_factor=node.is_(ops.Mul))
        return None

    return graph.mapped(transform(graph.roots, {}, fold))


def _folded(conv: Node, other: Node, is_factor: bool) -> Node | None:
    (x, weight, bias), other = conv.args, build.to_rank(other, conv.rank)
    if not all(part.is_constant for part in (weight, bias, other)) or {other.shape[0], *other.shape[2:]} != {1}:
        return None
    values = build.broadcast(build.view(other, [1]), bias.shape)
    if not is_factor:
        return conv.op(x, weight, ops.Add.of(bias, values))
    # A weight's shape, with the outputs of each group together on one axis or two.
    groups = conv.op.groups if isinstance(conv.op, ops.ConvTranspose) else bias.shape[0]
    grouped = build.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    factors = build.reshape(values, (groups, 1, bias.shape[0] // groups, *[1] * (weight.rank - 2)))
    scaled = ops.Mul.of(grouped, factors)
    if not (evaluate(scaled).isfinite().all() and evaluate(values).all()):  # or an infinity would spread otherwise
        return None
    return conv.op(x, build.reshape(scaled, weight.shape), ops.Mul.of(bias, values))
