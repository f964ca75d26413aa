"""Follows the least and the most of whole numbers through a graph, to find the values that those settle.

In a file with a hop, masks that are computed from the position hide what lies before the start. Soon they hide nothing.
"""

import itertools
from collections.abc import Callable, Mapping

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.builder import Builder
from seqx.runtime.programs.graph import Node
from seqx.runtime.programs.lowerings.registry import lower
from seqx.runtime.programs.tensors import Tensor

Bounds = Mapping[str, tuple[int, int]]  # the least and the most of some inputs
Range = tuple[np.ndarray, np.ndarray]

# Each element of the result only rises, or only falls, with each argument. So it has its extremes at theirs.
_MONOTONE = {"Add", "Sub", "Mul", "Neg", "Min", "Max", "Where", "And", "Or", "Not"}
_MONOTONE |= {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_MONOTONE_IN_THE_FIRST = {"Div", "Identity", "Reshape", "Unsqueeze", "Squeeze", "Expand", "Transpose", "Slice"}
_MOST_ARGUMENTS = 3


class Ranges:
    def __init__(self, given: Mapping[str, Range]) -> None:
        self._ranges = dict(given)

    def settled(self, node: Node, fact: Callable[[str], Tensor]) -> np.ndarray | None:
        """The node's result, if it is the same throughout the ranges of its arguments."""
        ranged = [name for name in dict.fromkeys(node.needs) if name in self._ranges]
        constants = {name: fact(name) for name in node.needs if name not in ranged} if ranged else {}
        if not ranged or not node.is_standard or not all(x.is_constant for x in constants.values()):
            return None
        if node.op_type == "Equal":
            (low, high), (other_low, other_high) = (
                self._ranges.get(name) or (t.known(constants[name]),) * 2 for name in node.inputs
            )
            may_meet = (low <= other_high) & (other_low <= high)
            return self._keep(node, np.zeros_like(may_meet), may_meet)
        in_first = node.op_type in _MONOTONE_IN_THE_FIRST and ranged == node.inputs[:1]
        is_once = len(set(node.inputs)) == len(node.inputs) <= _MOST_ARGUMENTS  # x * x is not monotone
        if not (in_first and node.inputs.count(ranged[0]) == 1) and not (node.op_type in _MONOTONE and is_once):
            return None
        results = []
        for corner in itertools.product(*(self._ranges[name] for name in ranged)):
            values = constants | {name: t.constant(end) for name, end in zip(ranged, corner, strict=True)}
            (result,) = lower(Builder(), node, values.__getitem__)
            results.append(t.known(result))
        return self._keep(node, np.min(results, 0), np.max(results, 0)) if results[0].dtype.kind in "bi" else None

    def _keep(self, node: Node, low: np.ndarray, high: np.ndarray) -> np.ndarray | None:
        if np.array_equal(low, high):
            return np.asarray(low)
        self._ranges[node.outputs[0]] = low, high
        return None
