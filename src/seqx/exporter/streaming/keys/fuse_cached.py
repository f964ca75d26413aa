"""Causal softmax attention becomes `SoftmaxAttention` with caches. What this leaves goes to the general rule.

The op has its own mask. Whatever else the model adds to the scores is computed by that rule, for the caches' slots.
"""

import math
from contextlib import suppress

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, axes_with, capacity_for, is_static, mentions, quotient
from seqx.exporter.ir.flow import NotStreamable
from seqx.exporter.ir.node import Node, count_uses, walk
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.masking import Masking
from seqx.exporter.passes.pairs import has_two_times, mixed_axis
from seqx.exporter.passes.softmax.matching import Attention, read_attention
from seqx.exporter.passes.softmax.operands import ABSORBING, bias_of, operands_of, pairs_of, result_of, terms_within
from seqx.exporter.streaming.follow_rows import follow_rows
from seqx.exporter.streaming.keys.read_keys import KeyReduction, finite_mask, too_large_for, widest_window
from seqx.exporter.streaming.keys.spellings import respelled


def fuse_cached(graph: Graph, max_length: int | None) -> Graph:
    if not any(map(has_two_times, graph.nodes())):
        return graph
    masking = Masking()
    graph = graph.rewrite(lambda node: respelled(node, masking) if node.is_(ops.Softmax) else None)
    uses, row_spans = count_uses(graph.roots), follow_rows(graph.roots)
    has_batch = any(axes_with(node.shape, BATCH) for node in graph.inputs)

    def keeps_rows_apart(attention: Attention) -> bool:
        """A cache has the batch first, so where that was merged with the heads it must come before them."""
        if attention.rows != BATCH:
            return not has_batch and is_static(attention.rows)
        first = attention.softmax.shape[0]
        return first == BATCH or row_spans[first] == {quotient(first, BATCH)}

    def rule(node: Node) -> Node | None:
        attention = read_attention(node, uses)
        if attention and attention.softmax.shape[-2:] == (TIME, TIME) and keeps_rows_apart(attention):
            with suppress(NotStreamable):  # the general rule says why
                return _fused(attention, node, masking, max_length)
        return None

    return graph.replacing(rule)


def _fused(attention: Attention, node: Node, masking: Masking, max_length: int | None) -> Node | None:
    softmax, rows = attention.softmax, attention.rows
    reduction = KeyReduction(softmax, softmax.rank - 1, masking)
    window = reduction.window(widest_window(max_length))
    mask = finite_mask(softmax, pairs_of(softmax.args[0]), window, masking)

    def on_slots(bias: Node) -> Node:
        bias = reduction.part_on_caches(pairs_of(bias), window)
        return build.expand(bias, (rows, *bias.shape[1:3], capacity_for(window)))

    terms = terms_within(attention, (0, (window or max_length or math.inf) - 1), masking)
    if any(_mixes_keys(term.node) for term in terms):
        return None
    if not (bias := bias_of(attention, terms, on_slots)) or not (given := operands_of(attention, node)):
        return None
    given |= {"positions": build.broadcast(build.iota(TIME), (rows, TIME)), "cached": True, "causal": True}
    check = (mask, too_large_for(mask, softmax)) if mask and (terms or mask > ABSORBING) else None
    return result_of(ops.AttendToCaches.of(check, **given, **bias, window=window or 0), attention, node)


def _mixes_keys(term: Node) -> bool:
    """Such a term needs the rewriting that comes first in the general rule."""
    nodes = walk([term], stop=lambda node: not has_two_times(node))
    pairs = [node for node in nodes if any(map(has_two_times, (node, *node.args)))]
    is_square = all(size == TIME for node in pairs for size in node.shape if mentions(size, TIME))
    return not is_square or any(mixed_axis(node) is not None for node in pairs)
