"""Stretches of element-wise nodes over tensors of any one shape, as programs that take them a piece at a time.

ONNX Runtime makes a pass over memory for each node, and an activation can be a dozen nodes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.assemble import Program, assemble
from seqx.runtime.programs.builder import Builder
from seqx.runtime.programs.graph import Node
from seqx.runtime.programs.instructions import MOST_RANK, RUN
from seqx.runtime.programs.lowerings import elementwise
from seqx.runtime.programs.lowerings.registry import LOWERINGS, UNKNOWN, lower
from seqx.runtime.programs.tensors import BOOL, FLOAT, Free, Shape, Tensor, Unsupported

Other = TypeVar("Other")
Facts = Callable[[str], Tensor]

_PIECE, _LONGEST_PERIOD = 1024, 1024  # floats
_FEWEST_NODES = 3  # ONNX Runtime joins fewer to their neighbours well enough
_SLOW_ALONE = {"Where", "Sin", "Cos", "Atan"}


class _Stretch:
    def __init__(self, shape: Shape, nodes: list[Node]) -> None:
        self.shape, self.nodes = shape, nodes


def grouped(
    parts: Sequence[Node | Other], needs: Callable[[Node | Other], Sequence[str]], fact: Facts
) -> Iterator[Node | Other | list[Node]]:
    """The parts, still in a valid order, with each stretch as a list. One grows until something else reads it."""
    growing: dict[str, _Stretch] = {}

    def closed(stretches: Sequence[_Stretch]) -> Iterator[Node | list[Node]]:
        for stretch in stretches:
            for node in stretch.nodes:
                del growing[node.outputs[0]]
            pays = len(stretch.nodes) >= _FEWEST_NODES or any(node.op_type in _SLOW_ALONE for node in stretch.nodes)
            yield from [stretch.nodes] if pays else stretch.nodes

    for part in parts:
        read = list(dict.fromkeys(growing[name] for name in needs(part) if name in growing))
        if isinstance(part, Node) and (shape := _shape(part, growing, fact)) is not None:
            joined = _Stretch(shape, [*(node for stretch in read for node in stretch.nodes), part])
            growing |= dict.fromkeys((node.outputs[0] for node in joined.nodes), joined)
        else:
            yield from closed(read)
            yield part
    yield from closed(list(dict.fromkeys(growing.values())))


def is_elementwise(node: Node) -> bool:
    lowering = LOWERINGS.get(node.op_type)
    return node.is_standard and lowering is not None and lowering.function.__module__ == elementwise.__name__


def suits_a_map(nodes: Sequence[Node], fact: Facts) -> bool:
    """Whether the nodes would be one stretch. Its pieces are longer than rows, so it is the quicker form."""
    shapes = {_shape(node, {}, fact) for node in nodes}
    return len(shapes) == 1 and None not in shapes


def _shape(node: Node, growing: dict[str, _Stretch], fact: Facts) -> Shape | None:
    """That of its result, if it is element-wise and broadcasts only constants."""
    if not is_elementwise(node):
        return None
    given = [fact(name) for name in node.needs if name not in growing]
    if any(x is UNKNOWN or (x.dtype not in (FLOAT, BOOL) and not x.is_constant) for x in given):
        return None
    shapes = {growing[name].shape for name in node.needs if name in growing}
    shapes |= {x.shape for x in given if not x.is_constant}
    if len(shapes) != 1 or len(node.outputs) != 1:
        return None
    (shape,) = shapes
    return shape if len(shape) <= MOST_RANK and all(_period(x, shape) for x in given if x.is_constant) else None


def _period(x: Tensor, shape: Shape) -> int | None:
    """After how many elements a constant repeats, when it is broadcast to the shape. None if that is not soon."""
    first = next((axis for axis, size in enumerate(x.shape) if size != 1), x.rank)
    own, trailing = x.shape[first:], shape[len(shape) - x.rank + first :]
    if x.rank > len(shape) or t.symbols(trailing) or any(a not in (1, b) for a, b in zip(own, trailing, strict=True)):
        return None
    return period if 0 < (period := math.prod(trailing)) <= _LONGEST_PERIOD else None


def compile_map(nodes: Sequence[Node], outputs: Sequence[str], fact: Facts) -> Program:
    b, made = Builder(), {node.outputs[0] for node in nodes}
    given = {name: fact(name) for node in nodes for name in node.needs if name not in made}
    shape = next(x.shape for x in given.values() if not x.is_constant)
    periods = {name: _period(x, shape) or 1 for name, x in given.items() if x.is_constant}
    unit = math.lcm(RUN, *periods.values())
    piece = unit * max(_PIECE // unit, 1)

    def value(name: str, x: Tensor) -> Tensor:
        if not x.is_constant:
            return b.load(name, (Free("pieces"), piece), x.dtype)
        if periods[name] == 1:
            return b.reshape(x, ())
        first = next(axis for axis, size in enumerate(x.shape) if size != 1)
        whole = np.broadcast_to(t.known(x).reshape(x.shape[first:]), shape[first - x.rank :])
        return t.constant(np.resize(whole, piece))

    values = {name: value(name, x) for name, x in given.items()}
    for node in nodes:
        (values[node.outputs[0]],) = lower(b, node, values.__getitem__)
    for name in outputs:
        b.store(name, values[name])
    program = assemble(b.steps, piece=piece)
    if sum(port.dtype != FLOAT for port in program.inputs + program.outputs) * 2 >= len(nodes):
        raise Unsupported("the casts around it would cost more than it saves")
    return program
