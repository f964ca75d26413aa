"""A value, with the axes on which it varies by query and by key."""

from typing import NamedTuple

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, axes_with, is_static
from seqx.exporter.ir.node import Node
from seqx.ops.signatures import GEOMETRIC_WEIGHTS


class Pairs(NamedTuple):
    node: Node
    query: int | None
    key: int | None

    @classmethod
    def keyed_on(cls, node: Node, key: int) -> "Pairs":
        """Its other time axis is the query's."""
        return cls(node, next((axis for axis in axes_with(node.shape, TIME) if axis != key), None), key)

    def parts(self) -> list["Pairs"] | None:
        """The node's arguments, if it computes each pair from that pair alone."""
        node, nowhere = self.node, [None] * len(self.node.args)
        if not node.args:
            return None
        queries, keys = (nowhere if axis is None else node.op.source_axes(node, axis) for axis in self[1:])
        return None if queries is None or keys is None else list(map(Pairs, node.args, queries, keys))

    def arranged(self) -> Node:
        """With the query's axis and the key's as its last two."""
        others = [axis for axis in range(self.node.rank) if axis not in self[1:]]
        return build.view(self.node, [*others, self.query, self.key])


def has_two_times(node: Node) -> bool:
    return len(axes_with(node.shape, TIME)) > 1


def weighting_of(node: Node) -> ops.GeometricWeights | None:
    """Its geometric weighting, whether or not that has been fused."""
    fused = node.as_(ops.Fused)
    if fused and fused.signature is GEOMETRIC_WEIGHTS:
        return ops.GeometricWeights(**dict(fused.attributes))
    return node.as_(ops.GeometricWeights)


def mixed_axis(node: Node) -> int | None:
    """The time axis along which an op combines the entries of an operand that has two."""
    if node.is_(ops.Matmul):
        summed = node.args[0].rank - 1
        return summed if any(map(has_two_times, node.args)) and summed in axes_with(node.args[0].shape, TIME) else None
    if weighting_of(node):
        return node.rank - 1 if node.shape[-2:] == (TIME, TIME) else None
    reduction, along = node.as_(ops.Reduction), node.as_(ops.AlongAxis) or node.as_(ops.SumOfLater)
    if not (reduction or along) or not has_two_times(node.args[0]):
        return None
    axes = reduction.axes if reduction else (along.axis,) if along else ()
    mixed = [axis for axis in axes if axis in axes_with(node.args[0].shape, TIME)]
    return mixed[0] if len(mixed) == 1 else None


def corner_of_table(pairs: Pairs) -> tuple[Node, int, int] | None:
    """The table and its first row and column, if this is `table[:time, :time]` or the like."""
    node, starts = pairs.node, {}
    while (cut := node.as_(ops.Narrow)) and cut.axis in pairs[1:] and cut.axis not in starts:
        if cut.step != 1 or not is_static(cut.start):
            return None
        node, starts[cut.axis] = node.args[0], cut.start
    if pairs.query is None or pairs.key is None or len(starts) < 2 or axes_with(node.shape, TIME):
        return None
    return node, starts[pairs.query], starts[pairs.key]


def summed_from_the_end(pairs: Pairs) -> Pairs | None:
    """What is summed, if this is `x.flip(keys).cumsum(keys).flip(keys)`."""
    node = pairs.node
    for op in (ops.Flip, ops.Cumsum, ops.Flip):
        if pairs.key is None or node.op != op(pairs.key):
            return None
        node = node.args[0]
    return pairs._replace(node=node)
