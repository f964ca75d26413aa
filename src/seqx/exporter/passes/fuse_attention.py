"""`weights(mask(q @ k^T * scale)) @ v` becomes `GeometricAttention`.

A mask must be proved equal to the op's own: the diagonal, the future, and keys before a start. With any other mask or
bias, the weighting alone is fused, as `GeometricWeights`.
"""

import math
from contextlib import suppress
from functools import partial, reduce

import torch

from seqx.exporter.ir import build, recurrent
from seqx.exporter.ir.dims import BATCH, Shape, product
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.exact_masks import MaskReader, Undecided


def fuse_attention(graph: Graph) -> Graph:
    return graph.rewrite(_fuse_whole)


def fuse_weights(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        if node.op != "weights":
            return None
        logits, (order, normalize) = build.cast(node.args[0], torch.float32), node.attrs
        shape = logits.shape if logits.rank == 4 else (product(logits.shape[:-2]), 1, *logits.shape[-2:])
        flags = {"order": order, "normalize": int(normalize)}
        weights = recurrent.fused([build.reshape(logits, shape)], "GeometricWeights", flags)
        return build.cast(build.reshape(weights, node.shape), node.dtype)

    return graph.rewrite(rule)


def _as_options(masks: list[Node], shape: Shape) -> tuple[dict[str, int], Node] | None:
    """The op's flags and `start` that hide just what the masks do, if there are any."""
    either, reader = partial(build.apply, "logical_or"), MaskReader(shape)
    nothing = build.full(False, (1,) * len(shape), torch.bool)
    query = build.to_rank(build.unsqueeze(build.iota(shape[-2]), 1), len(shape))
    key = build.to_rank(build.iota(shape[-1]), len(shape))
    choices = {(0, 0): nothing, (0, 1): build.apply("eq", query, key), (1, 1): build.apply("le", query, key)}
    hidden = reduce(either, masks, nothing)
    with suppress(Undecided):
        reader.cases(hidden)
        start = reader.start or build.full(0, (1,), torch.int64)
        padding = build.apply("lt", key, start)
        for (causal, mask_self), own in choices.items():
            if reader.are_equal(hidden, either(own, padding)):
                starts = build.expand(build.cast(build.view(start, [0]), torch.int64), (BATCH,))
                return {"causal": causal, "mask_self": mask_self}, starts
    return None


def _fuse_whole(node: Node) -> Node | None:
    if node.op != "matmul" or node.args[0].op != "weights" or node.dtype is not torch.float32:
        return None
    weights, v = node.args
    logits, masks, scale = weights.args[0], [], 1.0
    while logits.op in ("where", "mul", "div"):
        fills = [build.fill_value(arg) for arg in logits.args]
        if logits.op == "where":
            if -math.inf not in fills[1:]:
                return None
            masks.append(logits.args[0] if fills[1] == -math.inf else build.apply("logical_not", logits.args[0]))
            logits = logits.args[2 if fills[1] == -math.inf else 1]
            continue
        place = 1 if fills[1] is not None or logits.op == "div" else 0
        if fills[place] is None or not 0 < fills[place] < math.inf:
            return None
        scale *= fills[place] if logits.op == "mul" else 1 / fills[place]
        logits = logits.args[1 - place]
    lead = node.shape[:-2]
    fits = logits.op == "matmul" and lead[:1] == (BATCH,) and logits.shape == (*lead, *weights.shape[-2:])
    if not fits or (options := _as_options(masks, logits.shape)) is None:
        return None
    flags, start = options

    def by_head(x: Node) -> Node:
        x = build.move_axis(build.broadcast(x, (*lead, *x.shape[-2:])), len(lead), 1)
        return build.reshape(x, (*x.shape[:2], product(lead[1:]), x.shape[-1]))

    zeros = build.full(0, (BATCH,), torch.int64)
    args = [by_head(logits.args[0]), by_head(build.transpose(logits.args[1])), by_head(v), start, zeros]
    flags |= {"order": weights.attrs[0], "normalize": int(weights.attrs[1]), "biased": 0}
    no_bias = build.full(0, (1, 1, 1, 2), torch.float32)
    out = recurrent.fused([*args, no_bias], "GeometricAttention", {**flags, "scale": scale})
    return build.move_axis(build.reshape(out, (*out.shape[:2], *lead[1:], out.shape[3])), 1, len(lead))
