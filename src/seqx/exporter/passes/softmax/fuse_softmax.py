"""Softmax attention that reads no cache becomes `SoftmaxAttention`.

This runs after the state is found, so the attention may be along any axis. Whatever its masks do beyond a causal band
becomes a bias.
"""

import math
from bisect import bisect_left

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, is_static, mentions, product
from seqx.exporter.ir.node import Node, count_uses
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.masking import LATER, SAME, Distances, Masking
from seqx.exporter.passes.softmax.matching import Attention, read_attention
from seqx.exporter.passes.softmax.operands import (
    ABSORBING,
    bias_of,
    operands_of,
    pairs_of,
    result_of,
    terms_within,
)
from seqx.ops.signatures import SOFTMAX_ATTENTION

_FEWEST_KEYS = 16  # of a fixed number. For fewer, ONNX Runtime's own products are faster.
_WIDEST_WINDOW = 2**19


def fuse_softmax(graph: Graph) -> Graph:
    uses, masking = count_uses(graph.roots), Masking()

    def rule(node: Node) -> Node | None:
        if not (attention := read_attention(node, uses)) or not _is_worth_fusing(attention):
            return None
        causal, window = _band(attention, masking)
        visible = (0, window - 1 if window else math.inf)
        terms = terms_within(attention, visible, masking) if causal else list(attention.scores.terms)
        keys = attention.softmax.shape[-1]
        bias = bias_of(attention, terms, lambda bias: build.expand(bias, (*bias.shape[:3], keys)))
        if not bias or not (given := operands_of(attention, node)):
            return None
        for name, channels in {"past_keys": "depth", "past_values": "width"}.items():
            given[name] = build.full(0, (1, given["groups"], 1, given[channels]), torch.float32)
        given |= {"positions": build.full(0, (1, 1), torch.int64), "cached": False, "causal": causal, "window": window}
        return result_of(build.result(ops.Fused.of(SOFTMAX_ATTENTION, **given, **bias), 0), attention, node)

    return graph.replacing(rule)


def _is_worth_fusing(attention: Attention) -> bool:
    """A cache of the general rule stays where it is, since the op would copy it."""
    keys, size = attention.softmax.shape[-1], product(attention.softmax.shape)
    if is_static(keys):
        return keys >= _FEWEST_KEYS and (is_static(size) or size.free_symbols <= {BATCH, TIME})
    return mentions(keys, TIME) and size.free_symbols <= {BATCH, TIME}


def _band(attention: Attention, masking: Masking) -> tuple[bool, int]:
    """Whether later keys are hidden, and how many steps a query reads if earlier ones are too."""
    logits = pairs_of(attention.softmax.args[0])
    if logits.node.shape[-2:] != (TIME, TIME):
        return False, 0
    is_known = all(masking.is_positional(term.node) for term in attention.scores.terms)  # data may hold a mask too
    own_key_shows = is_known and masking.span(logits, SAME).low > ABSORBING / 2

    def hides(distances: Distances) -> bool:
        return masking.span(logits, distances).high <= (ABSORBING if own_key_shows else -math.inf)

    if not hides(LATER) or not hides((_WIDEST_WINDOW - 1, math.inf)):
        return hides(LATER), 0
    return True, bisect_left(range(_WIDEST_WINDOW), True, 1, key=lambda window: hides((window, math.inf)))
