"""`x / sqrt(mean(x * x) + epsilon)` over the last axis, and a weight after it, become `RMSNorm`."""

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, axes_with, is_static
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph
from seqx.ops.signatures import RMS_NORM


def fuse_norm(graph: Graph) -> Graph:
    return graph.rewrite(_fuse)


def _epsilon(root: Node, x: Node) -> float | None:
    if not root.is_(ops.Sqrt) or not root.args[0].is_(ops.Add):
        return None
    terms = list(root.args[0].args)
    mean = ops.Mean.over(ops.Mul.of(x, x), [x.rank - 1])
    return build.fill_value(terms[1 - terms.index(mean)]) if mean in terms else None


def _fuse(node: Node) -> Node | None:
    if not node.is_(ops.Mul, ops.Div) or node.dtype is not torch.float32 or not axes_with(node.shape, BATCH):
        return None
    for x, other in (node.args, node.args[::-1]) if node.is_(ops.Mul) else (node.args,):
        if x.shape != node.shape or not is_static(x.shape[-1]):
            continue
        root = other if node.is_(ops.Div) else other.args[0] if other.is_(ops.Reciprocal) else None
        if root and (epsilon := _epsilon(root, x)) is not None:
            return ops.Fused.of(RMS_NORM, x=x, weight=build.full(1, x.shape[-1:], x.dtype), epsilon=epsilon)
        is_weight = node.is_(ops.Mul) and other.is_constant and set(other.shape[:-1]) <= {1}
        if is_weight and (norm := x.as_(ops.Fused)) and norm.signature is RMS_NORM:
            given = norm.named(x.args)
            given["weight"] = ops.Mul.of(given["weight"], build.view(other, [other.rank - 1]))
            return norm.of(RMS_NORM, **given)
    return None
