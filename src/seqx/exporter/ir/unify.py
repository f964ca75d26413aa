"""Matches one subgraph against another."""

from collections.abc import Callable

from seqx.exporter.ir import ops
from seqx.exporter.ir.node import Node


class Unifier:
    """Finds values for the free nodes of patterns that turn the patterns into their targets.

    Shapes are not compared, so a free node may take a value that broadcasts to it.
    """

    def __init__(self, is_free: Callable[[Node], bool], accepts: Callable[[Node, Node], bool]) -> None:
        self._is_free, self._accepts = is_free, accepts
        self.matched: dict[Node, Node] = {}

    def match(self, pattern: Node, target: Node) -> bool:
        pending = [(pattern, target)]
        while pending:
            pattern, target = pending.pop()
            if pattern in self.matched:
                if self.matched[pattern] is not target:
                    return False
                continue
            self.matched[pattern] = target
            if self._is_free(pattern):
                if not self._accepts(pattern, target):
                    return False
            elif not pattern.args or pattern.is_(ops.Captured):
                if pattern is not target:
                    return False
            elif _signature(pattern) != _signature(target):
                return False
            else:
                # `h * a` is traced as `a * h` while h is still a plain number.
                swapped = pattern.is_(ops.Commutative) and _swapped(pattern, target, self._is_free)
                pending.extend(zip(pattern.args, target.args[::-1] if swapped else target.args, strict=True))
        return True


def _signature(node: Node) -> tuple[object, ...]:
    return node.op, len(node.args), node.dtype


def _swapped(pattern: Node, target: Node, is_free: Callable[[Node], bool]) -> bool:
    return any(not is_free(p) and type(p.op) is not type(t.op) for p, t in zip(pattern.args, target.args, strict=True))
