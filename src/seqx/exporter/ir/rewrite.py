"""The whole graph, and the one way in which passes change it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from seqx.exporter.ir import build, recurrent
from seqx.exporter.ir.node import Node, coming_from, make, walk

Rule = Callable[[Node], Node | None]


@dataclass(frozen=True)
class StateSlot:
    name: str
    past: Node
    present: Node
    initial: float | tuple[float, ...] = 0
    is_cache: bool = False


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    states: tuple[StateSlot, ...] = ()
    taps: dict[tuple[str, int], Node] = field(default_factory=dict)  # by module and call; they keep nothing alive

    @property
    def roots(self) -> list[Node]:
        return [*self.outputs, *(state.present for state in self.states)]

    def nodes(self) -> list[Node]:
        return walk(self.roots)

    def mapped(self, new: dict[Node, Node]) -> "Graph":
        return replace(
            self,
            outputs=tuple(new[output] for output in self.outputs),
            states=tuple(replace(state, present=new[state.present]) for state in self.states),
            taps={key: new[node] for key, node in self.taps.items() if node in new},
        )

    def rewrite(self, rule: Rule) -> "Graph":
        """Offer each node to the rule, after its arguments."""
        return self.mapped(transform(self.roots, {}, lambda old, new: rule(new)))

    def replacing(self, rule: Rule) -> "Graph":
        """Like `rewrite`, for rules that count uses: they see the untouched graph, and build from its nodes."""
        done: dict[Node, Node] = {}

        def swap(old: Node, _: Node) -> Node | None:
            new = rule(old)
            return None if new is None or new is old else substitute([new], done)[0]

        return self.mapped(transform(self.roots, done, swap))


_LISTS = {"concat": build.concat, "group": recurrent.group, "scan": recurrent.scan}
_LISTS |= {"rnn": recurrent.rnn, "fused": recurrent.fused}
_SPREAD: dict[str, Callable[..., Node]] = {
    "weights": recurrent.geometric_weights,
    **{op: getattr(recurrent, op) for op in ("recurrence", "result", "take", "put", "cache_write")},
    **{op: getattr(build, op) for op in ("cast", "view", "reshape", "expand", "narrow", "matmul", "gather")},
    **{op: getattr(build, op) for op in ("gather_elements", "layer_norm", "conv")},
}


def rebuild(node: Node, args: Sequence[Node], *attrs: Any) -> Node:
    """The same operation on other arguments. `attrs` replace its leading attributes."""
    if not attrs and all(new is old for new, old in zip(args, node.args, strict=True)):
        return node
    op, values = node.op, (*attrs, *node.attrs[len(attrs) :])
    with coming_from(node.origin):
        if op in _SPREAD:
            return _SPREAD[op](*args, *values)
        if op in _LISTS:
            return _LISTS[op](args, *values)  # type: ignore[operator]
        if op in build.ELEMENTWISE:
            return build.apply(op, *args)
        if op in build.REDUCTIONS:
            return build.reduce(op, args[0], *values)
        if op in build.ALONG_AXIS:
            return build.along(op, args[0], *values)
        return make(op, tuple(args), values, node.shape, node.dtype)


def transform(
    roots: Iterable[Node], done: dict[Node, Node], rule: Callable[[Node, Node], Node | None]
) -> dict[Node, Node]:
    """Fill `done` with each node's replacement. The rule sees a node, and that node on its replaced arguments."""
    for node in walk(roots, stop=done.__contains__):
        if node not in done:
            with coming_from(node.origin):
                new = rebuild(node, [done[arg] for arg in node.args])
                done[node] = rule(node, new) or new
    return done


def substitute(roots: Sequence[Node], done: dict[Node, Node]) -> list[Node]:
    """The roots with some nodes replaced. `done` grows, so that later calls share the work."""
    transform(roots, done, lambda old, new: None)
    return [done[root] for root in roots]
