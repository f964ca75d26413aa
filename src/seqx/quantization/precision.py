"""Chooses each layer's bits: at first by rule, and then by how much of the error it causes."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from seqx.quantization.layers import Layer
from seqx.quantization.modes import Mode

Plan = dict[str, int]  # bits, by the layer's name

LADDER = (4, 6, 8, 16, 32)
MOST_GROWTH = 1.5  # of the weights' bytes; beyond it, a file no longer deserves its mode's name

_SMALL_SHARE = 0.06
_LAST_SHARE = 1 / 6  # of the spare bits
_MEAN_BITS = 5.05  # of int4: a little under what llama.cpp's Q4_0 takes


def first_plan(layers: Sequence[Layer], mode: Mode, heads: set[str]) -> Plan:
    """In int4, embeddings, heads and the smallest layers get 6 bits, and what room is left goes to the two ends.

    The first layers' errors pass through all the others, and are added to a residual stream that is still small.
    The last layers' errors reach the output directly.
    """
    sizes = Counter(layer.size for layer in layers)
    total = sum(layer.size for layer in layers)
    small = {s for s in sizes if sum(other * n for other, n in sizes.items() if other <= s) <= _SMALL_SHARE * total}

    def least(layer: Layer) -> int:
        return 6 if layer.size in small or layer.lookups or layer.name in heads else 4

    plan = {layer.name: _allowed(layer, max(mode.bits, least(layer))) for layer in layers}
    for order, share in ((layers[::-1], _LAST_SHARE), (layers, 1)):
        room = share * (_MEAN_BITS * total - stored_bits(layers, plan))
        for layer in order:
            if plan[layer.name] == 4 and (room := room - 2 * layer.size) >= 0:
                plan[layer.name] = 6
    return plan


def stored_bits(layers: Sequence[Layer], plan: Plan) -> int:
    return sum(layer.size * plan[layer.name] for layer in layers)


def promoted(layers: Sequence[Layer], first: Plan, plan: Plan, harm: Mapping[str, float], share: float) -> Plan:
    """A plan that is expected to leave `share` of the present one's error, or as near to that as the size allows.

    `harm` is each layer's own error under the first plan. A further bit halves the noise, and so quarters the error.
    """
    plan = dict(plan)
    sizes = {layer.name: layer.size for layer in layers}
    room = MOST_GROWTH * stored_bits(layers, first) - stored_bits(layers, plan)

    def error(name: str, bits: int) -> float:
        return 0.0 if bits == LADDER[-1] else harm[name] / 4.0 ** (bits - first[name])

    def gain_per_bit(step: tuple[str, int]) -> float:
        name, bits = step
        return (error(name, plan[name]) - error(name, bits)) / (sizes[name] * (bits - plan[name]))

    goal = share * sum(error(*item) for item in plan.items())
    while sum(error(*item) for item in plan.items()) > goal:
        steps = [
            (layer.name, _allowed(layer, plan[layer.name] + 1)) for layer in layers if plan[layer.name] < LADDER[-1]
        ]
        steps = [(name, bits) for name, bits in steps if sizes[name] * (bits - plan[name]) <= room]
        if not steps:
            break
        name, bits = max(steps, key=gain_per_bit)
        room -= sizes[name] * (bits - plan[name])
        plan[name] = bits
    return plan


def _allowed(layer: Layer, wanted: int) -> int:
    """The fewest bits, from those wanted up, that can hold the layer."""
    least = LADDER[0] if layer.packable else 8 if layer.plain else 16
    bits = next(bits for bits in LADDER if bits >= max(wanted, least))
    overflows = bits == 16 and any(np.abs(array).max() > np.finfo(np.float16).max for array in layer.arrays)
    return 32 if overflows else bits
