"""Makes two real nodes of each complex one. A part that is known to be zero costs nothing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from seqx.calling.precision import as_pairs
from seqx.errors import ExportError
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, coming_from, walk
from seqx.exporter.ir.rewrite import Graph, rebuild

# Each treats the real parts of its complex arguments and their imaginary parts alike, and apart.
_LINEAR = (ops.Layout, ops.Lookup, ops.Add, ops.Where, ops.Neg, ops.Sum, ops.Mean, ops.Cumsum, ops.AfterCounts)


class Pair(NamedTuple):
    real: Node
    imag: Node


def split_complex(graph: Graph) -> Graph:
    """A complex output gets a last axis for its two parts."""
    done = _split(graph.roots, {})
    joined = {node: _joined(done[node]) for node in graph.roots}
    taps = {key: node for key, node in graph.taps.items() if not node.dtype.is_complex}
    return replace(graph, taps=taps).mapped(done | joined)


def _split(roots: Sequence[Node], done: dict[Node, Any]) -> dict[Node, Any]:
    """Each node's value is a node or a `Pair`. That of a scan is a list of those."""
    for node in walk(roots, stop=build.is_folded):
        if node not in done:
            with coming_from(node.origin):
                done[node] = _stored(node) if build.is_folded(node) else _computed(node, [done[a] for a in node.args])
    return done


def _stored(node: Node) -> Node | Pair:
    if not any(part.dtype.is_complex for part in walk([node])):
        return node

    def holding(values: torch.Tensor) -> Node:
        return build.constant(values.contiguous()) if values.any() else build.full(0, node.shape, values.dtype)

    if (number := build.fill_value(node)) is not None:
        return Pair(*(build.full(part, node.shape, node.dtype.to_real()) for part in (number.real, number.imag)))
    value = evaluate(node).resolve_conj()
    return Pair(holding(value.real), holding(value.imag)) if value.is_complex() else holding(value)


def _computed(node: Node, args: list[Any]) -> Any:
    if scan := node.as_(ops.Scan):
        return _scan(scan, args)
    if (result := node.as_(ops.Result)) and isinstance(args[0], list):
        return args[0][result.index]
    if not node.dtype.is_complex and not any(isinstance(arg, Pair) for arg in args):
        return rebuild(node, args)
    value = _by_its_rule(node, args)
    return Pair(*(build.broadcast(part, node.shape) for part in value)) if isinstance(value, Pair) else value


def _by_its_rule(node: Node, args: list[Any]) -> Node | Pair:
    z = args[0] if args else None
    match node.op:
        case ops.Complex():
            return Pair(*args)
        case ops.Real():
            return args[0].real
        case ops.Imag():
            return args[0].imag
        case ops.Conj():
            return Pair(args[0].real, ops.Neg.of(args[0].imag))
        case ops.AsPairs():
            return _joined(args[0])
        case ops.FromPairs():
            return _parted(args[0])
        case ops.Cast(dtype):
            parts = z if isinstance(z, Pair) else (args[0], build.scalar(0, dtype.to_real()))
            return Pair(*(build.cast(part, dtype.to_real()) for part in parts))
        case ops.Sub():
            return Pair(*map(_minus, *args))
        case ops.Mul() | ops.Matmul():
            return _product(node, node.op, *args)
        case ops.Convolution():
            x, weight, bias = args
            zero = build.full(0, bias.real.shape, bias.real.dtype)
            total = _product(node, lambda a, b: node.op(a, b, zero), x, weight)
            spread = [None, 0, *[None] * (node.rank - 2)]
            return Pair(*(ops.Add.of(part, build.view(add, spread)) for part, add in zip(total, bias, strict=True)))
        case ops.Div():
            return _quotient(node, *args)
        case ops.Reciprocal():
            return _quotient(node, Pair(*(build.scalar(part, node.dtype.to_real()) for part in (1, 0))), *args)
        case ops.Exp():
            turn, power = Pair(ops.Cos.of(args[0].imag), ops.Sin.of(args[0].imag)), args[0].real
            return turn if _is_zero(power) else Pair(*(ops.Mul.of(ops.Exp.of(power), part) for part in turn))
        case ops.Eq():
            return ops.LogicalAnd.of(*map(ops.Eq.of, *args))
        case ops.Opaque() as op:
            return _opaque(op, node, args)
    if node.is_(*_LINEAR) and getattr(node.op, "combine", None) != "mul":
        sides = ([arg[side] if isinstance(arg, Pair) else arg for arg in args] for side in (0, 1))
        return Pair(*(node.op(*side) for side in sides))
    raise ExportError(
        f"{node.origin} computes `{node.origin.within or node.op.name}` on complex numbers, which seqx cannot. "
        "Write it on the real and imaginary parts."
    )


def _joined(z: Node | Pair) -> Node:
    return build.concat([build.unsqueeze(x, x.rank) for x in z], z.real.rank) if isinstance(z, Pair) else z


def _parted(x: Node) -> Pair:
    return Pair(build.select(x, x.rank - 1, 0), build.select(x, x.rank - 1, 1))


def _is_zero(x: Node) -> bool:
    return build.fill_value(x) == 0


def _minus(x: Node, y: Node) -> Node:
    return ops.Neg.of(y) if _is_zero(x) and not _is_zero(y) else ops.Sub.of(x, y)


def _product(node: Node, multiply: Any, a: Pair, b: Pair) -> Pair:
    def term(x: Node, y: Node) -> Node:
        vanishes = any(_is_zero(part) and not all(map(_is_zero, z)) for part, z in ((x, a), (y, b)))
        return build.full(0, node.shape, x.dtype) if vanishes else multiply(x, y)

    return Pair(_minus(*map(term, a, b)), ops.Add.of(*map(term, a, b[::-1])))


def _quotient(node: Node, a: Pair, b: Pair) -> Pair:
    """In units of the divisor's larger part, so that its squares neither overflow nor vanish."""
    if _is_zero(b.imag):
        return Pair(*(ops.Div.of(part, b.real) for part in a))
    unit = ops.Maximum.of(*map(ops.Abs.of, b))
    real, imag = (ops.Div.of(part, unit) for part in b)
    square = ops.Add.of(ops.Mul.of(real, b.real), ops.Mul.of(imag, b.imag))
    return Pair(*(ops.Div.of(part, square) for part in _product(node, ops.Mul.of, a, Pair(real, ops.Neg.of(imag)))))


def _flat(values: Sequence[Any]) -> tuple[Node, ...]:
    return tuple(part for value in values for part in (value if isinstance(value, Pair) else [value]))


def _scan(scan: ops.Scan, args: list[Any]) -> Node | list[Any]:
    """A complex carry, item or output becomes two."""
    body = scan.body
    fresh = {old: partial(build.variable, old.shape, old.dtype.to_real()) for old in body.parameters}
    done = _split(
        body.results, {old: Pair(new(), new()) if old.dtype.is_complex else old for old, new in fresh.items()}
    )
    names = ("carries", "items", "fixed", "nexts", "outputs")
    parts: dict[str, Any] = {name: _flat([done[node] for node in getattr(body, name)]) for name in names}
    node = replace(scan, body=replace(body, **parts))(*_flat(args))
    results = iter(build.results(node))
    return [Pair(next(results), next(results)) if old.dtype.is_complex else next(results) for old in scan.inner]


def _opaque(op: ops.Opaque, node: Node, args: list[Any]) -> Node | Pair:
    """Translations take a complex value as pairs on a last axis."""
    operands = [
        f"torch.view_as_complex({{{at}}}.contiguous())" if x.dtype.is_complex else f"{{{at}}}"
        for at, x in enumerate(node.args)
    ]
    examples = tuple(map(as_pairs, op.examples))
    kept = () if any(x.dtype.is_complex and not x.rank for x in node.args) else op.kept
    op = replace(op, expression=op.expression.format(*operands), examples=examples, kept=kept, shape=node.shape)
    if not node.dtype.is_complex:
        return op(*map(_joined, args))
    expression = f"torch.view_as_real({op.expression}.resolve_conj())"
    return _parted(
        replace(op, expression=expression, shape=(*op.shape, 2), dtype=op.dtype.to_real())(*map(_joined, args))
    )
