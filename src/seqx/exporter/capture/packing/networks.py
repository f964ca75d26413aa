"""nn.LSTM, nn.GRU and nn.RNN over padded rows [time, batch, features], with the results of each row alone.

Padding comes after a row's own steps, so a plain layer is right up to there. For the backward direction, each row is
reversed within its length.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqx.exporter.capture.packing.parts import Lengths


def run_padded(network: nn.RNNBase, x: Tensor, rows: Lengths, initial: Any) -> tuple[Tensor, Any]:
    network._update_flat_weights()
    is_lstm, directions = network.mode == "LSTM", 1 + network.bidirectional
    count = network.num_layers * directions
    if initial is None:
        widths = [network.proj_size or network.hidden_size, network.hidden_size][: 1 + is_lstm]
        states = [x.new_zeros(count, x.shape[1], width) for width in widths]
    else:
        states = list(initial) if is_lstm else [initial]
    mirror = torch.where(rows.is_kept, rows.lengths - 1 - rows.steps, rows.steps)
    outputs, finals, each = [], [], len(network._flat_weights) // count
    for place in range(count):
        is_backward = place % directions == 1
        weights: Any = network._flat_weights[place * each : (place + 1) * each]
        start, source = [state[place : place + 1] for state in states], _at(x, mirror) if is_backward else x
        options = weights, network.bias, 1, 0.0, False, False, False
        y = getattr(torch, network.mode.lower())(source, start if is_lstm else start[0], *options)[0]
        memory = [_last_memory(source, y, start, weights, network.bias, rows)] if is_lstm else []
        finals.append([_at(y, rows.lengths[None] - 1), *memory])
        outputs.append(_at(y, mirror) if is_backward else y)
        if len(outputs) == directions:
            x, outputs = torch.cat(outputs, 2), []
    last = tuple(map(torch.cat, zip(*finals, strict=True)))
    return x, last if is_lstm else last[0]


def _at(x: Tensor, steps: Tensor) -> Tensor:
    return x.gather(0, steps.unsqueeze(2).expand(-1, -1, x.shape[2]))


def _last_memory(x: Tensor, y: Tensor, start: list[Tensor], weights: Any, has_bias: bool, rows: Lengths) -> Tensor:
    """An LSTM gives its cell only after the padding. But its outputs give every step's gates, all at once."""
    biases = weights[2:4] if has_bias else (None, None)
    earlier = torch.cat([start[0], y]).index_select(0, rows.steps.squeeze(1))
    gates = F.linear(x, weights[0], biases[0]) + F.linear(earlier, weights[1], biases[1])
    write, keep, candidate, _ = gates.chunk(4, 2)
    added = torch.cat([start[1], rows.masked(write.sigmoid() * candidate.tanh())])
    survives = rows.masked(keep.sigmoid(), 1).flip(0).cumprod(0).flip(0)
    return (added * torch.cat([survives, torch.ones_like(start[1])])).sum(0, keepdim=True)
