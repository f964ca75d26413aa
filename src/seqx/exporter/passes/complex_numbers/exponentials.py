"""Reads a table over time as a sum of exponentials, from the ops that compute it. The weights give the numbers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from seqx.exporter.ir import ops
from seqx.exporter.ir.dims import Dim, is_static, product
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, walk

_EXACT_CASTS = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_MOST_ELEMENTS = 2**24


class Line(NamedTuple):
    """`slope * t + offset` at step t. Like those below, its tensors are complex128, with size 1 in place of time."""

    slope: Tensor
    offset: Tensor


class Modes(NamedTuple):
    """The sum over axis 0 of `weights * poles ** t`."""

    weights: Tensor
    poles: Tensor


Form = Tensor | Line | Modes  # a tensor is the same at every step


class _Unknown(Exception):
    pass


def real_modes(table: Node, length: Dim) -> Modes | None:
    """Modes whose real part is the table, if it is made so. Its one axis that varies has this length."""
    forms: dict[Node, Form] = {}
    try:
        for node in walk([table], stop=lambda node: node.is_constant):
            if [size for size in node.shape if not is_static(size)] not in ([], [length]):
                return None
            forms[node] = _form(node, [forms[arg] for arg in node.args] if not node.is_constant else [])
        modes = _merged(_modes(forms[table]))
    except _Unknown:
        return None
    return modes if all(part.isfinite().all() for part in modes) else None


def _form(node: Node, args: list[Form]) -> Form:
    if node.is_constant:
        return evaluate(node).to(torch.complex128)
    sizes = [size if is_static(size) else 1 for size in node.shape]
    time = next((axis for axis, size in enumerate(node.shape) if not is_static(size)), None)
    if node.is_(ops.Iota):
        return Line(*torch.tensor([[1], [0]], dtype=torch.complex128))
    if time is None or not args or not node.op.source_axes(node, time):
        raise _Unknown
    x, y = args[0], args[-1]
    match node.op:
        case ops.Cast(dtype) if dtype in _EXACT_CASTS:
            return x
        case ops.View(axes):
            kept = [axis for axis in axes if axis is not None]
            order = kept + [axis for axis in range(node.args[0].rank) if axis not in kept]
            return _moved(x, lambda values: values.permute(order).reshape(sizes))
        case ops.Reshape():
            return _moved(x, lambda values: values.reshape(sizes))
        case ops.Expand():
            return _moved(x, lambda values: values.expand(sizes))
        case ops.Narrow(axis, start, stop, step):
            return _moved(x, lambda values: values[(*[slice(None)] * axis, slice(start, stop, step))])
        case ops.Neg():
            return _scaled(x, -1)
        case ops.Add():
            return _plus(x, y)
        case ops.Sub():
            return _plus(x, _scaled(y, -1))
        case ops.Complex():
            return _plus(x, _scaled(y, 1j))
        case ops.Conj():
            return _conjugate(x)
        case ops.Real():
            return _scaled(_plus(x, _conjugate(x)), 0.5)
        case ops.Imag():
            return _scaled(_plus(x, _scaled(_conjugate(x), -1)), -0.5j)
        case ops.Mul():
            return _times(x, y)
        case ops.Div() if isinstance(y, Tensor):
            return _scaled(x, 1 / y)
        case ops.Exp():
            return _exp(x)
        case ops.Cos():
            return _scaled(_plus(_exp(_scaled(x, 1j)), _exp(_scaled(x, -1j))), 0.5)
        case ops.Sin():
            return _plus(_scaled(_exp(_scaled(x, 1j)), -0.5j), _scaled(_exp(_scaled(x, -1j)), 0.5j))
        case ops.Pow() if node.dtype.is_floating_point and isinstance(x, Tensor) and bool((x.real > 0).all()):
            return _exp(_scaled(y, x.log()))
        case ops.Sum(axes):
            return _summed(_modes(x), axes)
        case ops.Mean(axes):
            return _scaled(_summed(_modes(x), axes), 1 / product(node.args[0].shape[axis] for axis in axes))
        case ops.Matmul():
            rank = node.rank
            rows = _moved(x, lambda values: values.unsqueeze(-1))
            columns = _moved(y, lambda values: values[(None,) * (rank - values.dim())].unsqueeze(-3))
            return _moved(_summed(_modes(_times(rows, columns)), (rank - 1,)), lambda values: values.squeeze(-2))
    raise _Unknown


def _modes(x: Form) -> Modes:
    if isinstance(x, Line):
        raise _Unknown
    return x if isinstance(x, Modes) else Modes(x[None], torch.ones_like(x)[None])


def _filled(weights: Tensor, poles: Tensor) -> Modes:
    if torch.broadcast_shapes(weights.shape, poles.shape).numel() > _MOST_ELEMENTS:
        raise _Unknown
    return Modes(*torch.broadcast_tensors(weights, poles))


def _moved(x: Form, move: Callable[[Tensor], Tensor]) -> Form:
    if isinstance(x, Modes):
        return Modes(*(torch.stack(list(map(move, part))) for part in x))
    return Line(*map(move, x)) if isinstance(x, Line) else move(x)


def _scaled(x: Form, factor: Tensor | complex) -> Form:
    if isinstance(x, Modes):
        _filled(x.weights, torch.as_tensor(factor))
        return _filled(x.weights * factor, x.poles)
    return _moved(x, lambda values: values * factor)


def _conjugate(x: Form) -> Form:
    return _moved(x, torch.conj_physical)


def _plus(x: Form, y: Form) -> Form:
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        return x + y
    if isinstance(x, Modes) or isinstance(y, Modes):
        sides = _modes(x), _modes(y)
        shape = torch.broadcast_shapes(*(side.poles.shape[1:] for side in sides))
        return _filled(*(torch.cat([part.expand(-1, *shape) for part in parts]) for parts in zip(*sides, strict=True)))
    first, second = (side if isinstance(side, Line) else Line(torch.zeros_like(side), side) for side in (x, y))
    return Line(first.slope + second.slope, first.offset + second.offset)


def _times(x: Form, y: Form) -> Form:
    if isinstance(y, Tensor):
        return _scaled(x, y)
    if isinstance(x, Tensor):
        return _scaled(y, x)
    first, second = _modes(x), _modes(y)
    _filled(first.poles[:, None], second.poles)
    return Modes(*((a[:, None] * b).flatten(0, 1) for a, b in zip(first, second, strict=True)))


def _exp(x: Form) -> Form:
    if isinstance(x, Modes):
        raise _Unknown
    return Modes(x.offset.exp()[None], x.slope.exp()[None]) if isinstance(x, Line) else x.exp()


def _summed(x: Modes, axes: tuple[int, ...]) -> Modes:
    """What was summed over becomes more modes."""
    inner, front = [axis + 1 for axis in axes], list(range(1, len(axes) + 1))
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.poles.shape[1:])]
    return Modes(*(part.movedim(inner, front).reshape(-1, *sizes) for part in x))


def _merged(x: Modes) -> Modes:
    """A mode has the same real part as its conjugate, so the two need one state."""
    weights, poles = (torch.where(x.poles.imag < 0, part.conj_physical(), part) for part in x)
    distinct, places = torch.view_as_real(poles.contiguous()).unique(dim=0, return_inverse=True)
    poles = torch.complex(*distinct.unbind(-1))
    return Modes(torch.zeros_like(poles).index_add(0, places, weights), poles)
