"""The dozen nodes in which an ELU is captured become `Elu`."""

import torch

from seqx.exporter.emit.magnified import cancelled
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph, transform
from seqx.ops.signatures import ELU

_ROUNDS_TO_MINUS_ONE = -16  # below it, exp(x) - 1 is within two units of the last place of -1


def fuse_elu(graph: Graph) -> Graph:
    """Not in `elu(x) + 1`, which lays bare how PyTorch rounds."""
    bare = cancelled(graph.nodes())
    return graph.mapped(transform(graph.roots, {}, lambda old, node: None if old in bare else _fuse(node)))


def _fuse(node: Node) -> Node | None:
    if not node.is_(ops.Where) or node.dtype is not torch.float32 or node.is_constant:
        return None
    (is_above, x, below), alpha = node.args, 1
    if below.is_(ops.Mul):
        below, factor = sorted(below.args, key=lambda arg: arg.is_constant)
        alpha = build.fill_value(factor)
    if alpha is None or not node.rank or x.shape != node.shape or is_above is not ops.Lt.of(0, x):
        return None
    return ops.Fused.of(ELU, x=x, alpha=alpha) if _is_expm1(below, x) else None


def _is_expm1(node: Node, x: Node) -> bool:
    if not node.is_(ops.Where) or not node.args[1].is_(ops.Where) or not node.args[1].args[0].is_(ops.Lt):
        return False
    end, power = build.fill_value(node.args[1].args[0].args[1]), ops.Exp.of(x)
    if end is None or end > _ROUNDS_TO_MINUS_ONE:
        return False
    far = ops.Where.of(ops.Lt.of(x, end), -1, ops.Sub.of(power, 1))
    return node is ops.Where.of(
        ops.Lt.of(x, -0.5), far, ops.Mul.of(ops.Tanh.of(ops.Div.of(x, 2)), ops.Add.of(power, 1))
    )
