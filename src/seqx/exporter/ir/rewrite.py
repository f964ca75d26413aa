"""The whole graph, and the one way in which passes change it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from seqx.exporter.ir.dims import Dim
from seqx.exporter.ir.node import Node, coming_from, walk
from seqx.exporter.ir.ops import Input, Op, Scan

Rule = Callable[[Node], Node | None]


@dataclass(frozen=True)
class StateSlot:
    name: str
    past: Node
    present: Node
    initial: float | tuple[float, ...] = 0
    cache_axis: int | None = None  # for a cache: the axis of its slots
    window: int | None = None  # for a cache that keeps only so many steps

    @property
    def is_cache(self) -> bool:
        return self.cache_axis is not None


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    states: tuple[StateSlot, ...] = ()
    taps: dict[tuple[str, int], Node] = field(default_factory=dict)  # by module and call; they keep nothing alive

    @property
    def roots(self) -> list[Node]:
        return [*self.outputs, *(state.present for state in self.states)]

    @property
    def given(self) -> list[Node]:
        """What a call supplies."""
        return [*self.inputs, *(state.past for state in self.states)]

    @property
    def named_inputs(self) -> dict[str, Node]:
        return {given.label: node for node in self.given if (given := node.as_(Input))}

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

    def rewrite_deep(self, rule: Callable[[Node, Node], Node | None]) -> "Graph":
        """Within loops too. The rule sees a node, and that node on its rewritten arguments."""

        def enter(old: Node, node: Node) -> Node | None:
            if not (scan := node.as_(Scan)):
                return rule(old, node)
            results = Graph((), scan.body.results).rewrite_deep(rule).outputs
            return None if results == scan.inner else replace(scan, body=scan.body.changed({}, results))(*node.args)

        return self.mapped(transform(self.roots, {}, enter))

    def replacing(self, rule: Rule) -> "Graph":
        """Like `rewrite`, for rules that count uses: they see the untouched graph, and build from its nodes."""
        done: dict[Node, Node] = {}

        def swap(old: Node, _: Node) -> Node | None:
            new = rule(old)
            return None if new is None or new is old else substitute([new], done)[0]

        return self.mapped(transform(self.roots, done, swap))


def rebuild(node: Node, args: Sequence[Node], op: Op | None = None) -> Node:
    """The node on other arguments, and with an op that has other attributes."""
    if op is None and all(new is old for new, old in zip(args, node.args, strict=True)):
        return node
    with coming_from(node.origin):
        return (op or node.op)(*args)


def cut_along(node: Node, axis: int, args: Sequence[Node], size: Dim) -> Node:
    """The node on arguments that were cut to `size` along the `source_axes` of this axis."""
    return rebuild(node, args, node.op.resized(axis, size))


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
