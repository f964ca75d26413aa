"""`weights(mask(q @ k^T * scale)) @ v` becomes `GeometricAttention`.

A mask must be proved equal to the op's own: the diagonal, the future, and keys before a start. With any other mask or
bias, the weighting alone is fused, as `GeometricWeights`.
"""

import math
from contextlib import suppress
from functools import reduce

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, Shape, product
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.exact_masks import MaskReader, Undecided
from seqx.exporter.passes.guarded_attention import fuse_guarded
from seqx.ops.signatures import GEOMETRIC_ATTENTION


def fuse_attention(graph: Graph) -> Graph:
    return graph.rewrite(lambda node: _fuse_whole(node) or fuse_guarded(node, _fuse_whole))


def fuse_weights(graph: Graph) -> Graph:
    def rule(_: Node, node: Node) -> Node | None:
        return node.op.exact(node) if node.is_(ops.GeometricWeights) else None

    return graph.rewrite_deep(rule)


def _as_options(masks: list[Node], shape: Shape) -> tuple[dict[str, int], Node] | None:
    """The op's flags and `start` that hide just what the masks do, if there are any."""
    either, reader = ops.LogicalOr.of, MaskReader(shape)
    nothing = build.full(False, (1,) * len(shape), torch.bool)
    query = build.to_rank(build.unsqueeze(build.iota(shape[-2]), 1), len(shape))
    key = build.to_rank(build.iota(shape[-1]), len(shape))
    choices = {(0, 0): nothing, (0, 1): ops.Eq.of(query, key), (1, 1): ops.Le.of(query, key)}
    hidden = reduce(either, masks, nothing)
    with suppress(Undecided):
        reader.cases(hidden)
        start = reader.start or build.full(0, (1,), torch.int64)
        padding = ops.Lt.of(key, start)
        for (causal, mask_self), own in choices.items():
            if reader.are_equal(hidden, either(own, padding)):
                starts = build.expand(build.cast(build.view(start, [0]), torch.int64), (BATCH,))
                return {"causal": causal, "mask_self": mask_self}, starts
    return None


def _fuse_whole(node: Node) -> Node | None:
    if (
        not node.is_(ops.Matmul)
        or not (weighting := node.args[0].as_(ops.GeometricWeights))
        or node.dtype is not torch.float32
    ):
        return None
    weights, v = node.args
    logits, masks, scale = weights.args[0], [], 1.0
    while logits.is_(ops.Where, ops.Mul, ops.Div):
        fills = [build.fill_value(arg) for arg in logits.args]
        if logits.is_(ops.Where):
            if -math.inf not in fills[1:]:
                return None
            masks.append(logits.args[0] if fills[1] == -math.inf else ops.LogicalNot.of(logits.args[0]))
            logits = logits.args[2 if fills[1] == -math.inf else 1]
            continue
        place = 1 if fills[1] is not None or logits.is_(ops.Div) else 0
        if fills[place] is None or not 0 < fills[place] < math.inf:
            return None
        scale *= fills[place] if logits.is_(ops.Mul) else 1 / fills[place]
        logits = logits.args[1 - place]
    lead = node.shape[:-2]
    fits = logits.is_(ops.Matmul) and lead[:1] == (BATCH,) and logits.shape == (*lead, *weights.shape[-2:])
    if not fits or (options := _as_options(masks, logits.shape)) is None:
        return None
    flags, start = options

    def by_head(x: Node) -> Node:
        x = build.move_axis(build.broadcast(x, (*lead, *x.shape[-2:])), len(lead), 1)
        return build.reshape(x, (*x.shape[:2], product(lead[1:]), x.shape[-1]))

    out = ops.Fused.of(
        GEOMETRIC_ATTENTION,
        q=by_head(logits.args[0]),
        k=by_head(build.transpose(logits.args[1])),
        v=by_head(v),
        start=start,
        offset=build.full(0, (BATCH,), torch.int64),
        bias=build.full(0, (1, 1, 1, 2), torch.float32),
        biased=False,
        order=weighting.order,
        normalize=weighting.normalize,
        scale=scale,
        **flags,
    )
    return build.move_axis(build.reshape(out, (*out.shape[:2], *lead[1:], out.shape[3])), 1, len(lead))
