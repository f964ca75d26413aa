"""Writes some ops on two time axes as the reductions over keys that a stream can compute."""

import math

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME
from seqx.exporter.ir.node import Node
from seqx.exporter.passes.masking import LATER, SAME, Masking
from seqx.exporter.passes.pairs import Pairs, has_two_times, mixed_axis, summed_from_the_end

_EARLIER = (1, math.inf)


def respelled(node: Node, masking: Masking) -> Node | None:
    if (
        (flip := node.as_(ops.Flip))
        and has_two_times(node)
        and (summed := summed_from_the_end(Pairs(node, None, flip.axis)))
    ):
        return ops.SumOfLater(flip.axis, True)(summed.node) if node.shape[flip.axis] == TIME else None
    if (axis := mixed_axis(node)) is None:
        return None
    if node.is_(ops.LogSoftmax):
        shifted = ops.Sub.of(node.args[0], ops.Amax.over(node.args[0], [axis]))
        return ops.Sub.of(shifted, ops.Log.of(ops.Sum.over(ops.Exp.of(shifted), [axis])))
    if node.is_(ops.Matmul) and node.args[1].shape == (TIME, TIME) and has_two_times(node.args[0]):
        triangle = Pairs(node.args[1], 0, 1)
        below, diagonal, above = (masking.span(triangle, apart).number for apart in (_EARLIER, SAME, LATER))
        is_sum = (below, above) == (1, 0) and diagonal in (0, 1)
        return ops.SumOfLater(axis, bool(diagonal))(node.args[0]) if is_sum else None
    return _segment_sums(node.args[0], axis, masking) if node.is_(ops.Cumsum) else None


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
