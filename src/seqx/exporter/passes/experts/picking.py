"""Computes a value that has an axis of experts at each token's chosen experts alone."""

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import common_shape, product, with_size
from seqx.exporter.ir.node import Node, coming_from
from seqx.exporter.ir.rewrite import cut_along
from seqx.exporter.passes.experts.gates import regrouped
from seqx.exporter.passes.experts.rerolling import DEEPEST, Rerolling
from seqx.exporter.passes.experts.route_products import routed


class CannotPick(Exception):
    """An expert mixes tokens, or the choice differs between the channels of one."""


class Picking:
    def __init__(self, rerolling: Rerolling) -> None:
        self._rerolling = rerolling
        self._has_experts: dict[tuple[Node, int], bool] = {}
        self._done: dict[tuple[Node, int, Node], Node] = {}
        self.replaced: set[Node] = set()  # the products with every expert

    def opened(self, node: Node, axis: int) -> Node:
        """A stack of the experts' results, as one computation."""
        if node.op != ops.Concat(axis) or node.is_constant or len(node.args) != node.shape[axis]:
            return node
        parts = [build.squeeze(part, axis) for part in node.args]
        if len(self._rerolling.families(parts)) > 1:
            return node
        return build.move_axis(self._rerolling.stacked(parts), 0, axis)

    def has_experts(self, node: Node, axis: int, depth: int = DEEPEST) -> bool:
        """Whether each place on the axis comes from a product with a matrix of its own."""
        if node.shape[axis] == 1 or node.is_constant or not depth:
            return False
        if (node, axis) not in self._has_experts:
            whole = self.opened(node, axis)
            below = zip(whole.args, whole.op.source_axes(whole, axis) or (), strict=False)
            self._has_experts[node, axis] = _multiplies_by_experts(whole, axis) or any(
                at is not None and self.has_experts(arg, at, depth - 1) for arg, at in below
            )
        return self._has_experts[node, axis]

    def picked(self, node: Node, axis: int, ids: Node) -> Node:
        """`ids` has the node's rank, and broadcasts to it off the axis. The id after the last stands for no expert."""
        if (node, axis, ids) not in self._done:
            with coming_from(node.origin):
                is_costly = self.has_experts(node, axis)
                result = self._through(self.opened(node, axis), axis, ids) if is_costly else _looked_up(node, axis, ids)
                self._done[node, axis, ids] = result
        return self._done[node, axis, ids]

    def _as_more_slots(self, node: Node, axis: int, ids: Node, other: int) -> Node:
        """The choice differs along another axis, on which the node does not."""
        if node.shape[other] != 1:
            raise CannotPick
        order = [axis, other, *(rest for rest in range(node.rank) if rest not in (axis, other))]
        apart = build.view(ids, order)
        slots = build.reshape(apart, (product(apart.shape[:2]), 1, *apart.shape[2:]))
        chosen = build.view(self.picked(node, axis, build.undo_view(slots, tuple(order), node.rank)), order)
        return build.undo_view(build.reshape(chosen, (*apart.shape[:2], *chosen.shape[2:])), tuple(order), node.rank)

    def _through(self, node: Node, axis: int, ids: Node) -> Node:
        for other, size in enumerate(ids.shape):
            if other != axis and size not in (1, node.shape[other]):
                return self._as_more_slots(node, axis, ids, other)
        slots, sources = ids.shape[axis], node.op.source_axes(node, axis) or []
        shape = with_size(node.shape, axis, slots)
        if node.is_(ops.Reshape):
            inner = regrouped(ids, shape, with_size(node.args[0].shape, sources[0] or 0, slots))
            return build.reshape(self.picked(node.args[0], sources[0] or 0, inner), shape)
        if node.is_(ops.Elementwise):
            return node.op(*(arg if arg.shape[axis] == 1 else self.picked(arg, axis, ids) for arg in node.args))
        if _multiplies_by_experts(node, axis):
            if ids.shape[-1] != 1:
                raise CannotPick
            self.replaced.add(node)
            x, matrices = node.args
            matrices = build.view(build.unexpanded(matrices), [axis, node.rank - 2, node.rank - 1])
            x = x if x.shape[axis] == 1 else self.picked(x, axis, ids)
            return build.expand(routed(x, ids, matrices, skips=True), shape)
        tokens = {other: node.op.source_axes(node, other) for other, size in enumerate(ids.shape) if size != 1}
        tokens[axis] = sources
        args = list(node.args)
        for place, (arg, at) in enumerate(zip(node.args, sources, strict=True)):
            if at is not None:
                origins = {found[place] if found else None: other for other, found in tokens.items()}
                if None in origins:
                    raise CannotPick
                picked = self.picked(arg, at, build.view(ids, [origins.get(own) for own in range(arg.rank)]))
                args[place] = build.expand(picked, with_size(arg.shape, at, slots))
        return cut_along(node, axis, args, slots)


def _multiplies_by_experts(node: Node, axis: int) -> bool:
    if not node.is_(ops.Matmul) or axis >= node.rank - 2 or not node.dtype.is_floating_point:
        return False
    matrices = build.unexpanded(node.args[1])
    return (
        matrices.is_constant
        and matrices.rank == node.rank
        and product(matrices.shape[:-2]) == matrices.shape[axis] != 1
    )


def _looked_up(node: Node, axis: int, ids: Node) -> Node:
    node, slots = build.unexpanded(node), ids.shape[axis]
    if node.shape[axis] == 1:
        return node
    ids = ops.Minimum.of(ids, node.shape[axis] - 1)
    others = [other for other in range(node.rank) if other != axis and node.shape[other] != 1]
    if all(ids.shape[other] == 1 for other in others):  # as for a bias, which needs no copy for each token and expert
        rows = build.gather(build.view(node, [axis, *others]), ids, 0)
        return build.view(rows, [node.rank + others.index(i) if i in others else i for i in range(node.rank)])
    shape = common_shape(with_size(node.shape, axis, 1), with_size(ids.shape, axis, 1))
    table = build.expand(node, with_size(shape, axis, node.shape[axis]))
    return build.gather_elements(table, build.expand(ids, with_size(shape, axis, slots)), axis)
