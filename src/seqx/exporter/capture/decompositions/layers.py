"""Padding and recurrent cells."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seqx.exporter.capture.decompositions.registry import decomposes


@decomposes("pad")
def _pad(x: Tensor, pads: list[Any], mode: str = "constant", value: Any = None) -> Tensor:
    if mode == "constant":
        return torch.constant_pad_nd(x, pads, 0 if value is None else value)
    for place in range(len(pads) // 2):
        x = _extended(x, -1 - place, pads[2 * place : 2 * place + 2], mode)
    return x


def _extended(x: Tensor, axis: int, sides: list[Any], mode: str) -> Tensor:
    """A negative side crops: before a circular padding wraps around, and after the others have read their ends."""
    if mode != "circular" and any(isinstance(side, torch.SymInt) and not side.node.expr.is_number for side in sides):
        # A piece of its own would have 0 or 1 steps at some lengths, which torch would make a condition of.
        places, last = torch.arange(x.shape[axis] + sum(sides)) - sides[0], x.shape[axis] - 1
        return x.index_select(axis, last - (last - places.abs()).abs() if mode == "reflect" else places.clamp(0, last))
    before, after = (side if side > 0 else 0 for side in sides)
    crops = [0, 0] * (-1 - axis) + [sides[0] - before, sides[1] - after]

    def part(start: Any, stop: Any) -> Tensor:
        return torch.ops.aten.slice(x, axis, start, stop)

    def repeated(end: Tensor, count: Any) -> Tensor:
        return end.expand(*x.shape[:axis], count, *x.shape[axis:][1:])

    if mode == "circular":
        x = torch.constant_pad_nd(x, crops)
        return torch.cat([part(-before, None if before else 0), x, part(0, after)], axis)
    if mode == "reflect":
        head, tail = part(1, before + 1).flip(axis), part(-after - 1, -1).flip(axis)
    else:
        head, tail = repeated(part(0, 1), before), repeated(part(-1, None), after)
    return torch.constant_pad_nd(torch.cat([head, x, tail], axis), crops)


decomposes("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda x, pads: _pad(x, pads, "reflect"))
decomposes("replication_pad1d replication_pad2d replication_pad3d")(lambda x, pads: _pad(x, pads, "replicate"))


@decomposes("pad_sequence")
def _pad_sequence(rows: list[Tensor], batch_first: bool = False, value: float = 0, side: str = "right") -> Tensor:
    longest = max(row.shape[0] for row in rows)
    sides = [(longest - row.shape[0], 0)[:: 1 if side == "left" else -1] for row in rows]
    padded = [F.pad(row, (0, 0) * (row.dim() - 1) + pads, value=value) for row, pads in zip(rows, sides, strict=True)]
    return torch.stack(padded, 0 if batch_first else 1)


@decomposes("gru_cell")
def _gru_cell(x: Tensor, h: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Tensor:
    from_x, from_h = F.linear(x, w_x, b_x).chunk(3, -1), F.linear(h, w_h, b_h).chunk(3, -1)
    reset, keep = torch.sigmoid(from_x[0] + from_h[0]), torch.sigmoid(from_x[1] + from_h[1])
    candidate = torch.tanh(from_x[2] + reset * from_h[2])
    return candidate + keep * (h - candidate)


@decomposes("lstm_cell")
def _lstm_cell(x: Tensor, state: list[Tensor], w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Any:
    write, keep, candidate, show = (F.linear(x, w_x, b_x) + F.linear(state[0], w_h, b_h)).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return show.sigmoid() * memory.tanh(), memory


for _name, _activation in {"rnn_tanh_cell": torch.tanh, "rnn_relu_cell": torch.relu}.items():
    decomposes(_name)(
        lambda x, h, w_x, w_h, b_x=None, b_h=None, activate=_activation: activate(
            F.linear(x, w_x, b_x) + F.linear(h, w_h, b_h)
        )
    )
