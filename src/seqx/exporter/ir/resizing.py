"""Changes the formulas in a whole graph, and tells whether two graphs are then one computation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import sympy
import torch

from seqx.exporter.ir import ops
from seqx.exporter.ir.dims import Dim, tidy
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, coming_from, walk, walk_deep
from seqx.exporter.ir.rewrite import Graph


def formulas_in(graph: Graph) -> set[Dim]:
    return {size for node in walk_deep(graph.roots) for size in formulas_of(node)}


def formulas_of(node: Node) -> Iterator[Dim]:
    def within(value: Any) -> Iterator[Dim]:
        if isinstance(value, sympy.Basic):
            yield value
        elif isinstance(value, tuple):
            for item in value:
                yield from within(item)

    return within((node.shape, *vars(node.op).values()))


def resized(graph: Graph, change: Callable[[Dim], Dim]) -> Graph:
    """Each node is built anew, and so simplified, in the current workspace."""
    done: dict[Node, Node] = {}
    rebuilt = resizer(change, done)
    inputs, _ = rebuilt(graph.inputs), rebuilt(graph.outputs)
    return replace(graph, inputs=inputs).mapped(done)


def resizer(change: Callable[[Dim], Dim], known: dict[Node, Node] | None = None) -> Callable[[Any], Any]:
    """Does that to a node, an op or a shape. It stops at the nodes that are `known`, and adds to them."""
    done = {} if known is None else known

    def rebuilt(value: Any) -> Any:
        if isinstance(value, Node):
            for node in walk([value], stop=done.__contains__):
                if node not in done:
                    with coming_from(node.origin):
                        done[node] = rebuilt(node.op)(*(done[arg] for arg in node.args))
            return done[value]
        if isinstance(value, sympy.Basic):
            return tidy(change(value))
        if type(value) is tuple:
            return tuple(map(rebuilt, value))
        if isinstance(value, ops.Op | ops.Body) and is_dataclass(value) and not isinstance(value, ops.Constant):
            return replace(value, **{part.name: rebuilt(getattr(value, part.name)) for part in fields(value)})
        return value

    return rebuilt


def are_same(first: Sequence[Node], second: Sequence[Node]) -> bool:
    """The same ops on the same arguments, but for the names of loops' variables and how constants were arrived at."""
    pending, seen = list(zip(first, second, strict=False)), set()
    parameters: set[tuple[Node, Node]] = set()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen or pair in parameters:
            continue
        seen.add(pair)
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        if a.is_constant and b.is_constant:
            if not torch.equal(evaluate(a), evaluate(b)):
                return False
            continue
        if (ours := a.as_(ops.Scan)) and (theirs := b.as_(ops.Scan)):
            if _form(ours) != _form(theirs):
                return False
            parameters.update(zip(ours.body.parameters, theirs.body.parameters, strict=True))
            pending += zip(ours.inner, theirs.inner, strict=True)
        elif a.op != b.op or len(a.args) != len(b.args):
            return False
        pending += zip(a.args, b.args, strict=True)
    return len(first) == len(second)


def _form(scan: ops.Scan) -> tuple[Any, ...]:
    body = scan.body
    return scan.count, body.adds_logarithms, *map(len, (body.carries, body.items, body.fixed, body.outputs))
