"""A depthwise convolution that sees only the past becomes `CausalConv`. Any other stays a standard Conv."""

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph
from seqx.ops.signatures import CAUSAL_CONV


def fuse_conv(graph: Graph) -> Graph:
    return graph.rewrite(_fuse)


def _fuse(node: Node) -> Node | None:
    if not node.is_(ops.Conv) or node.dtype is not torch.float32:
        return None
    padded, weight, bias = node.args
    channels, width = padded.shape[1], weight.shape[-1]
    if node.op != ops.Conv((1,), ((0, 0),), (1,), channels) or node.shape != (BATCH, channels, TIME) or width == 1:
        return None
    padded = build.transpose(padded)
    if not build.unviewed(padded)[0].is_(ops.Concat):
        return None
    tail, x = build.narrow(padded, 1, 0, width - 1), build.narrow(padded, 1, width - 1, TIME + width - 1)
    if build.unviewed(tail)[0].is_(ops.Narrow):
        return None
    op = ops.Fused.of(CAUSAL_CONV, x=x, weight=build.view(weight, [2, 0]), bias=bias, past=tail, silu=False)
    return build.transpose(build.result(op, 0))
