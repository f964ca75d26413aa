"""A depthwise convolution that sees only the past becomes `CausalConv`. Any other stays a standard Conv."""

import torch

from seqx.exporter.ir import build, recurrent
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph


def fuse_conv(graph: Graph) -> Graph:
    return graph.rewrite(_fuse)


def _fuse(node: Node) -> Node | None:
    if node.op != "conv" or node.dtype is not torch.float32:
        return None
    padded, weight, bias = node.args
    channels, width = padded.shape[1], weight.shape[-1]
    if node.attrs != ((1,), ((0, 0),), (1,), channels) or node.shape != (BATCH, channels, TIME) or width == 1:
        return None
    padded = build.transpose(padded)
    if build.unviewed(padded)[0].op != "concat":
        return None
    tail, x = build.narrow(padded, 1, 0, width - 1), build.narrow(padded, 1, width - 1, TIME + width - 1)
    if build.unviewed(tail)[0].op == "narrow":
        return None
    op = recurrent.fused([x, build.view(weight, [2, 0]), bias, tail], "CausalConv", {"silu": 0})
    return build.transpose(recurrent.result(op, 0))
