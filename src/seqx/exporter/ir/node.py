"""Immutable nodes. Equal computations are one object, so `is` compares whole subgraphs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from seqx.exporter.ir.dims import Shape, is_static


@dataclass(frozen=True)
class Origin:
    """Where in the user's model a node comes from."""

    module: str = ""
    line: str = ""  # "file.py:12"
    call: str = ""  # the PyTorch operation
    within: str = ""  # the one that the model itself called, of which `call` may be a part

    def __str__(self) -> str:
        return f"{self.line} (in {self.module})" if self.module else self.line


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    op: str
    args: tuple["Node", ...]
    attrs: tuple[Any, ...]
    shape: Shape
    dtype: torch.dtype
    origin: Origin
    is_constant: bool  # the same for every input, batch and length

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<{self.op} {list(self.shape)}>"


@dataclass(frozen=True, eq=False)
class Body:
    """One step of a scan, whose arguments are the initial carries, the sequences, then the fixed values.

    Its results are the final carries, then the outputs. Sequences and outputs have the steps on axis 0.
    """

    carries: tuple[Node, ...]
    items: tuple[Node, ...]
    fixed: tuple[Node, ...]
    nexts: tuple[Node, ...]
    outputs: tuple[Node, ...]
    why_unfused: str = ""

    @property
    def parameters(self) -> tuple[Node, ...]:
        return self.carries + self.items + self.fixed

    @property
    def results(self) -> tuple[Node, ...]:
        return self.nexts + self.outputs

    def changed(self, parameters: Mapping[Node, Node], results: Sequence[Node]) -> "Body":
        carries, items, fixed = (
            tuple(parameters.get(old, old) for old in part) for part in (self.carries, self.items, self.fixed)
        )
        split = len(carries)
        return Body(carries, items, fixed, tuple(results[:split]), tuple(results[split:]), self.why_unfused)


_VARIABLE_OPS = frozenset({"input", "variable", "size", "scan", "fused", "rnn", "recurrence", "weights"})
_nodes: ContextVar[dict[tuple[Any, ...], Node]] = ContextVar("nodes")
_origin: ContextVar[Origin] = ContextVar("origin")


@contextmanager
def workspace() -> Iterator[None]:
    """The scope within which nodes are built and shared."""
    token = _nodes.set({})
    try:
        with coming_from(Origin()):
            yield
    finally:
        _nodes.reset(token)


@contextmanager
def coming_from(origin: Origin) -> Iterator[None]:
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


def current_origin() -> Origin:
    return _origin.get()


def make(op: str, args: tuple[Node, ...], attrs: tuple[Any, ...], shape: Shape, dtype: torch.dtype) -> Node:
    nodes, key = _nodes.get(), (op, args, attrs, shape, dtype)
    if key not in nodes:
        constant = op not in _VARIABLE_OPS and all(arg.is_constant for arg in args) and is_static(*shape, *attrs)
        nodes[key] = Node(op, args, attrs, shape, dtype, _origin.get(), constant)
    return nodes[key]


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Every node under the roots, arguments first. A node at which `stop` holds is listed, but not entered."""
    order, seen = [], set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not stop(node):
                stack.extend((arg, False) for arg in reversed(node.args))
    return order


def count_uses(roots: Iterable[Node]) -> Counter[Node]:
    """How many nodes read each node. Being a root counts as a use."""
    roots = list(roots)
    return Counter([*roots, *(arg for node in walk(roots) for arg in set(node.args))])


def dependents(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The sources, and those of the ordered nodes that read them, however indirectly."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found
