"""Immutable nodes. Equal computations are one object, so `is` compares whole subgraphs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from seqx.exporter.ir.dims import Shape

if TYPE_CHECKING:
    from seqx.exporter.ir.ops.base import Op

_Kind = TypeVar("_Kind", bound="Op")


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
    op: "Op"
    args: tuple["Node", ...]
    shape: Shape
    dtype: torch.dtype
    origin: Origin
    is_constant: bool  # the same for every input, batch and length

    @property
    def rank(self) -> int:
        return len(self.shape)

    def is_(self, *kinds: type["Op"]) -> bool:
        return isinstance(self.op, kinds)

    def as_(self, kind: type[_Kind]) -> _Kind | None:
        """Its op, if that is of this kind."""
        return self.op if isinstance(self.op, kind) else None

    def __repr__(self) -> str:
        return f"<{self.op.name} {list(self.shape)}>"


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


def make(op: "Op", args: tuple[Node, ...]) -> Node:
    """The node as it is. Call the op instead, which simplifies."""
    nodes, key = _nodes.get(), (op, args)
    if (node := nodes.get(key)) is None:
        shape, dtype = op.result(*args)
        node = nodes[key] = Node(op, args, shape, dtype, _origin.get(), op.is_constant(shape, args))
    return node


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


def walk_deep(roots: Iterable[Node]) -> Iterator[Node]:
    """The same, with the nodes inside each loop just before that loop."""
    for node in walk(roots):
        yield from walk_deep(node.op.inner)
        yield node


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
