"""Undoes the unrolling of a loop over experts: nodes that differ only in their constants become one, on a new axis."""

from collections.abc import Sequence

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import is_static
from seqx.exporter.ir.node import Node, coming_from

DEEPEST = 64  # nodes from an expert's result to its input


class Rerolling:
    def __init__(self) -> None:
        self._alike: dict[tuple[Node, Node], bool] = {}
        self._stacked: dict[tuple[Node, ...], Node] = {}

    def families(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """The nodes, grouped with those like them. One that repeats another's matrices starts a new group."""
        found: list[list[Node]] = []
        matrices: dict[tuple[Node, Node], set[Node]] = {}

        def own(node: Node, other: Node) -> set[Node]:
            if (node, other) not in matrices:
                differing = [] if node is other or node.is_constant else zip(node.args, other.args, strict=False)
                is_own = node is not other and node.is_(ops.Matmul) and node.args[1].is_constant
                matrices[node, other] = {node.args[1]} if is_own else set()
                matrices[node, other].update(*(own(*pair) for pair in differing))
            return matrices[node, other]

        def joins(node: Node, family: list[Node]) -> bool:
            first = family[0]
            if not self.are_alike(node, first) or not (mine := own(node, first)) or mine == own(first, node):
                return False
            return all(mine != own(other, first) for other in family[1:])

        for node in nodes:
            if family := next((family for family in found if joins(node, family)), None):
                family.append(node)
            else:
                found.append([node])
        return found

    def are_alike(self, a: Node, b: Node, depth: int = DEEPEST) -> bool:
        if a is b or (a.shape, a.dtype) != (b.shape, b.dtype) or not depth:
            return a is b
        if (a.is_constant and b.is_constant) or _slices_of_one([a, b]):
            return True
        if (a, b) not in self._alike:
            same = a.op == b.op and len(a.args) == len(b.args)
            self._alike[a, b] = same and all(map(self.are_alike, a.args, b.args, [depth - 1] * len(a.args)))
        return self._alike[a, b]

    def stacked(self, nodes: Sequence[Node]) -> Node:
        """Nodes that are alike, along a new axis 0."""
        if (key := tuple(nodes)) not in self._stacked:
            with coming_from(nodes[0].origin):
                self._stacked[key] = self._by_rule(nodes) or build.concat([build.unsqueeze(x, 0) for x in nodes], 0)
        return self._stacked[key]

    def _by_rule(self, nodes: Sequence[Node]) -> Node | None:
        first, count = nodes[0], len(nodes)
        if all(node.is_constant for node in nodes):
            return None
        if cuts := _slices_of_one(nodes):
            axis, starts = cuts[0].axis, [cut.start for cut in cuts]
            if first.shape[axis] != 1 or starts != list(range(starts[0], starts[0] + count)):
                return None
            part = build.narrow(first.args[0], axis, starts[0], starts[0] + count)
            return build.view(part, [axis, *(None if other == axis else other for other in range(part.rank))])
        if any(node.op != first.op for node in nodes) or first.is_(ops.Result):
            return None
        columns = list(zip(*(node.args for node in nodes), strict=True))
        differs = [len(set(column)) > 1 for column in columns]
        if layer_norm := first.as_(ops.LayerNorm):  # its weight and bias cannot gain an axis
            x, weight, bias = (self.stacked(column) for column in columns)
            plain = layer_norm(x, *(build.full(value, first.shape[-1:], first.dtype) for value in (1, 0)))
            weight, bias = (build.view(part, [0, *[None] * (first.rank - 1), 1]) for part in (weight, bias))
            return ops.Add.of(ops.Mul.of(plain, weight), bias)
        if not any(differs) or not first.op.can_stack(first, differs):
            return None
        args = [self.stacked(column) if flag else column[0] for column, flag in zip(columns, differs, strict=True)]
        return build.expand(first.op.stack(first, args, differs, count), (count, *first.shape))


def _slices_of_one(nodes: Sequence[Node]) -> list[ops.Narrow]:
    cuts = [cut for node in nodes if (cut := node.as_(ops.Narrow)) and is_static(cut.start)]
    is_one = (
        len(cuts) == len(nodes) and len({(node.args[0], cut.axis) for node, cut in zip(nodes, cuts, strict=True)}) == 1
    )
    return cuts if is_one else []
