"""`x / sqrt(mean(x * x) + epsilon)` over the last axis, and a weight after it, become `RMSNorm`."""

import torch

from seqx.exporter.ir import build, recurrent
from seqx.exporter.ir.dims import BATCH, axes_with, is_static
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph


def fuse_norm(graph: Graph) -> Graph:
    return graph.rewrite(_fuse)


def _epsilon(root: Node, x: Node) -> float | None:
    if root.op != "sqrt" or root.args[0].op != "add":
        return None
    terms = list(root.args[0].args)
    mean = build.reduce("mean", build.apply("mul", x, x), [x.rank - 1])
    return build.fill_value(terms[1 - terms.index(mean)]) if mean in terms else None


def _fuse(node: Node) -> Node | None:
    if node.op not in ("mul", "div") or node.dtype is not torch.float32 or not axes_with(node.shape, BATCH):
        return None
    for x, other in (node.args, node.args[::-1]) if node.op == "mul" else (node.args,):
        if x.shape != node.shape or not is_static(x.shape[-1]):
            continue
        root = other if node.op == "div" else other.args[0] if other.op == "reciprocal" else None
        if root and (epsilon := _epsilon(root, x)) is not None:
            return recurrent.fused([x, build.full(1, x.shape[-1:], x.dtype)], "RMSNorm", {"epsilon": epsilon})
        is_weight = node.op == "mul" and other.is_constant and set(other.shape[:-1]) <= {1}
        if is_weight and recurrent.is_fused(x, "RMSNorm"):
            weight = build.apply("mul", x.args[1], build.view(other, [other.rank - 1]))
            return recurrent.fused([x.args[0], weight], *x.attrs)
    return None
