"""A depthwise convolution that sees only the past becomes `CausalConv`. Any other stays a standard Conv."""

from collections import defaultdict
from itertools import pairwise

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, Shape
from seqx.exporter.ir.node import Node, coming_from
from seqx.exporter.ir.rewrite import Graph
from seqx.ops.signatures import CAUSAL_CONV, SPLIT_CONV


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


def split_convs(graph: Graph) -> Graph:
    """A convolution that is only ever cut in three writes each part where it is wanted, in the shape of its heads."""
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes():
        for arg in node.args:
            users[arg].append(node)
    found = {}
    for y, parts in users.items():
        conv = build.producer(y, 0)
        if not conv or not (op := conv.as_(ops.Fused)) or op.signature is not CAUSAL_CONV or y in graph.roots:
            continue
        cuts = {(cut.start, cut.stop): part for part in parts if (cut := part.as_(ops.Narrow)) and cut.axis == 2}
        edges = sorted({0, y.shape[2], *(start for start, _ in cuts)}) if all(map(_is_plain_cut, parts)) else []
        if not len(parts) == len(edges) - 1 == 3 or cuts.keys() != set(pairwise(edges)):
            continue
        parts, given = [cuts[span] for span in pairwise(edges)], op.named(conv.args)
        for number, part in enumerate(parts, 1):
            given[f"heads{number}"], given[f"width{number}"] = _heads(part, users.get(part, []))
        with coming_from(conv.origin):
            *outputs, found[build.result(conv, 1)] = build.results(ops.Fused.of(SPLIT_CONV, **given))
            found |= {part: build.reshape(output, part.shape) for part, output in zip(parts, outputs, strict=True)}
    return graph.replacing(found.get)


def _is_plain_cut(node: Node) -> bool:
    cut = node.as_(ops.Narrow)
    return cut is not None and cut.is_fixed and cut.step == 1


def _heads(part: Node, users: list[Node]) -> Shape:
    shapes = (user.shape for user in users if user.is_(ops.Reshape) and user.rank == 4)
    return next((shape[2:] for shape in shapes if shape[:2] == part.shape[:2]), (1, part.shape[2]))
