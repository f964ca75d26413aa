"""`x / sqrt(mean(x * x) + epsilon)` over the last axis, and a weight after it, become `RMSNorm`. So does a sum."""

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, axes_with, is_static
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph
from seqx.ops.signatures import RMS_NORM

_LEAST_NORMAL = torch.finfo(torch.float32).tiny  # a kernel takes less for zero


def fuse_norm(graph: Graph) -> Graph:
    return graph.rewrite(_fuse)


def _norm(root: Node, x: Node) -> Node | None:
    """x / root. A sum of squares is their mean times their count, which moves into the epsilon and the weight."""
    terms = list(root.args[0].args) if root.is_(ops.Sqrt) and root.args[0].is_(ops.Add) else []
    for kind, count in ((ops.Mean, 1), (ops.Sum, x.shape[-1])) if terms else ():
        squares = kind.over(ops.Mul.of(x, x), [x.rank - 1])
        epsilon = build.fill_value(terms[1 - terms.index(squares)]) if squares in terms else None
        if epsilon is not None and (count == 1 or epsilon >= count * _LEAST_NORMAL):
            weight = build.full(count**-0.5, x.shape[-1:], x.dtype)
            return ops.Fused.of(RMS_NORM, x=x, weight=weight, epsilon=epsilon / count)
    return None


def _fuse(node: Node) -> Node | None:
    if not node.is_(ops.Mul, ops.Div) or node.dtype is not torch.float32 or not axes_with(node.shape, BATCH):
        return None
    for x, other in (node.args, node.args[::-1]) if node.is_(ops.Mul) else (node.args,):
        if x.shape != node.shape or not is_static(x.shape[-1]):
            continue
        root = other if node.is_(ops.Div) else other.args[0] if other.is_(ops.Reciprocal) else None
        if root and (fused := _norm(root, x)):
            return fused
        is_weight = node.is_(ops.Mul) and other.is_constant and set(other.shape[:-1]) <= {1}
        if is_weight and (norm := x.as_(ops.Fused)) and norm.signature is RMS_NORM:
            given = norm.named(x.args)
            given["weight"] = ops.Mul.of(given["weight"], build.view(other, [other.rank - 1]))
            return norm.of(RMS_NORM, **given)
    return None
