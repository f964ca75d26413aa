"""Windows, pooling, padding and recurrent cells."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seqx.exporter.capture.decompositions.registry import decomposes


@decomposes("unfold")
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    starts = x.shape[dim] - size + 1
    return torch.stack([torch.ops.aten.slice(x, dim, shift, shift + starts, step) for shift in range(size)], -1)


@decomposes("avg_pool1d")
def _avg_pool(
    x: Tensor, size: Any, stride: Any = (), padding: Any = (0,), ceil: bool = False, pads_count: bool = True
) -> Any:
    if ceil or (padding[0] and not pads_count):
        return NotImplemented
    return F.pad(x, padding * 2).unfold(-1, size[0], (stride or size)[0]).mean(-1)


@decomposes("max_pool1d")
def _max_pool(
    x: Tensor, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil: bool = False
) -> Any:
    if ceil or dilation[0] != 1:
        return NotImplemented
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    return torch.constant_pad_nd(x, padding * 2, lowest).unfold(-1, size[0], (stride or size)[0]).amax(-1)


@decomposes("conv_transpose1d")
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = (1,),
    padding: Any = (0,),
    extra: Any = (0,),
    groups: int = 1,
    dilation: Any = (1,),
) -> Tensor:
    """A plain convolution, by the mirrored weights, of the input with zeros put between its steps."""
    edge = dilation[0] * (weight.shape[-1] - 1) - padding[0]
    spaced = F.pad(F.pad(x[..., None], (0, stride[0] - 1)).flatten(-2), (edge, edge + extra[0] - stride[0] + 1))
    mirrored = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(-1)
    return F.conv1d(spaced, mirrored, bias, dilation=dilation, groups=groups)


decomposes("adaptive_avg_pool1d")(lambda x, size: x.mean(-1, keepdim=True) if size[0] == 1 else NotImplemented)


@decomposes("pad")
def _pad(x: Tensor, pads: list[Any], mode: str = "constant", value: Any = None) -> Any:
    if mode == "constant":
        return torch.constant_pad_nd(x, pads, 0 if value is None else value)
    if mode not in ("replicate", "reflect") or len(pads) != 2:
        return NotImplemented
    before, after = (side if side > 0 else 0 for side in pads)
    if mode == "reflect":
        sides = x[..., 1 : before + 1].flip(-1), x[..., -after - 1 : -1].flip(-1)
    else:
        sides = x[..., :1].expand(*x.shape[:-1], before), x[..., -1:].expand(*x.shape[:-1], after)
    return torch.constant_pad_nd(torch.cat([sides[0], x, sides[1]], -1), [pads[0] - before, pads[1] - after])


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
