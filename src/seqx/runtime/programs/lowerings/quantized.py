"""The ops with plainly rounded weights. A program decodes them, so it takes only those too small to gain."""

from collections.abc import Sequence

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.builder import Builder
from seqx.runtime.programs.graph import Node
from seqx.runtime.programs.lowerings.networks import in_panels
from seqx.runtime.programs.lowerings.registry import lowers
from seqx.runtime.programs.lowerings.windows import convolve_steps
from seqx.runtime.programs.tensors import Tensor, Unsupported

_MOST_WEIGHTS = 1 << 14
MOST_WEIGHTS_IN_A_LOOP = 1 << 17  # where one node that is left out would keep the whole loop from being a program


def _levels(node: Node, gain: Tensor, codes: Tensor, axis: int) -> np.ndarray:
    """The codes times the gain. `axis` counts their pairs, and then the depth."""
    if codes.size > (MOST_WEIGHTS_IN_A_LOOP if node.graph.captured else _MOST_WEIGHTS):
        raise Unsupported("its own kernel is faster")
    levels = np.moveaxis(t.known(codes), (axis, -1), (-2, -1))
    return np.moveaxis(levels.reshape(*levels.shape[:-2], -1)[..., : gain.size] * t.known(gain), -1, axis)


@lowers("QuantizedConv", fused=True)
def conv(b: Builder, node: Node, x: Tensor, gain: Tensor, codes: Tensor, scales: Tensor, bias: Tensor) -> Tensor:
    weight = _levels(node, gain, codes, 2) * t.known(scales).reshape(codes.shape[0], 1, 1, -1)
    return convolve_steps(b, node, x, weight, bias)


@lowers("QuantizedLSTM", "QuantizedGRU", fused=True)
def network(b: Builder, node: Node, x: Tensor, *given: Tensor) -> Tensor | Sequence[Tensor]:
    sides, scales, rest = (given[:2], given[2:4]), t.known(given[4]), given[5:]
    weights = [
        t.constant(_levels(node, side[0], side[1], 1) * scales[:, place, None]) for place, side in enumerate(sides)
    ]
    return in_panels(b, node, x, *weights, *rest)
