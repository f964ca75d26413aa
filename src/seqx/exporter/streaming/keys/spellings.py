"""Writes some ops on two time axes as the reductions over keys that a stream can compute."""

import math

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, is_static
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node
from seqx.exporter.passes.masking import LATER, SAME, Masking
from seqx.exporter.passes.pairs import Pairs, has_two_times, mixed_axis, summed_from_the_end

_EARLIER = (1, math.inf)
_LARGEST_BIAS, _OUTWEIGHS_ANY_BIAS = 1e9, -1e30


def respelled(node: Node, masking: Masking) -> Node | None:
    if (
        (flip := node.as_(ops.Flip))
        and has_two_times(node)
        and (summed := summed_from_the_end(Pairs(node, None, flip.axis)))
    ):
        return ops.SumOfLater(flip.axis, True)(summed.node) if node.shape[flip.axis] == TIME else None
    if (axis := mixed_axis(node)) is None:
        return None
    if node.is_(ops.Softmax) and (scores := _biased_by_distance(Pairs.keyed_on(node.args[0], axis))):
        return node.op(scores)
    if node.is_(ops.LogSoftmax):
        shifted = ops.Sub.of(node.args[0], ops.Amax.over(node.args[0], [axis]))
        return ops.Sub.of(shifted, ops.Log.of(ops.Sum.over(ops.Exp.of(shifted), [axis])))
    if node.is_(ops.Matmul) and node.args[1].shape == (TIME, TIME) and has_two_times(node.args[0]):
        triangle = Pairs(node.args[1], 0, 1)
        below, diagonal, above = (masking.span(triangle, apart).number for apart in (_EARLIER, SAME, LATER))
        is_sum = (below, above) == (1, 0) and diagonal in (0, 1)
        return ops.SumOfLater(axis, bool(diagonal))(node.args[0]) if is_sum else None
    return _segment_sums(node.args[0], axis, masking) if node.is_(ops.Cumsum) else None


def _biased_by_distance(scores: Pairs) -> Node | None:
    """An ALiBi bias that counts from the sequence's end. A softmax gives the same if it counts from the query."""
    node, query, key = scores
    if query is None or key is None:
        return None
    if node.is_(ops.Where):
        for side in (1, 2):
            is_mask = (build.fill_value(node.args[3 - side]) or 0) < _OUTWEIGHS_ANY_BIAS
            if is_mask and (changed := _biased_by_distance(scores._replace(node=node.args[side]))):
                return node.op(*(changed if place == side else arg for place, arg in enumerate(node.args)))
    for other, added in (node.args, node.args[::-1]) if node.is_(ops.Add) else ():
        bias, axes = build.unviewed(added)
        cut = bias.as_(ops.Narrow)
        if cut and (cut.axis, cut.step) == (axes[key], 1) and not is_static(cut.start) and bias.args[0].is_constant:
            table = evaluate(build.view(bias.args[0], axes)).movedim(key, -1)
            slopes = table[..., -1:] - table[..., -2:-1]
            if torch.equal(table, slopes * torch.arange(1 - table.shape[-1], 1)) and table.abs().max() < _LARGEST_BIAS:
                keys, queries = (build.undo_view(build.iota(TIME), (axis,), node.rank) for axis in (key, query))
                distance = build.cast(ops.Sub.of(keys, queries), node.dtype)
                return ops.Add.of(other, ops.Mul.of(build.constant(slopes.movedim(-1, key)), distance))
    return None


def _segment_sums(terms: Node, query: int, masking: Masking) -> Node | None:
    """Down the queries, from each key on, as in Mamba-2's `segsum`. Along the keys, up to the query, is the same."""
    key = Pairs.keyed_on(terms, query).query
    if key is None or not terms.is_(ops.Where) or {terms.shape[query], terms.shape[key]} != {TIME}:
        return None
    condition = Pairs(terms.args[0], query, key)
    if {condition.node.shape[query], condition.node.shape[key]} != {TIME}:
        return None
    earlier, same, later = (masking.span(condition, apart).number for apart in (_EARLIER, SAME, LATER))
    if {earlier, later} != {0, 1} or same is None:
        return None
    steps, rest = terms.args[1:] if earlier else terms.args[:0:-1]
    if build.fill_value(rest) != 0 or steps.shape[key] != 1:
        return None
    by_key = build.view(steps, [{query: key, key: query}.get(axis, axis) for axis in range(steps.rank)])
    keys, queries = (build.undo_view(build.iota(TIME), (axis,), terms.rank) for axis in (key, query))
    return ops.SumOfLater(key, same == earlier)(ops.Where.of(ops.Le.of(keys, queries), by_key, 0))
