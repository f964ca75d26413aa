"""Recurrent cells for which seqx has no kernel, as researchers write them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Unrolled(nn.Module):
    """Runs `step(x, *states)`, which gives the next states, the first of which is also the output."""

    states = 1

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def step(self, x: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        states, outputs = [x.new_zeros(x.shape[0], self.width) for _ in range(self.states)], []
        for t in range(x.shape[1]):
            states = self.step(x[:, t], *states)
            outputs.append(states[0])
        return torch.stack(outputs, 1)


class SLSTM(Unrolled):
    states = 4

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.input, self.hidden = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width, bias=False)

    def step(self, x: Tensor, h: Tensor, c: Tensor, n: Tensor, m: Tensor) -> tuple[Tensor, ...]:
        i, f, z, o = (self.input(x) + self.hidden(h)).chunk(4, -1)
        kept = F.logsigmoid(f) + m
        m = torch.maximum(kept, i)
        i, f = torch.exp(i - m), torch.exp(kept - m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        return torch.sigmoid(o) * c / n, c, n, m


class NormedGRU(Unrolled):
    """As in Dreamer's world model."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.both, self.norm = nn.Linear(2 * width, 3 * width, bias=False), nn.LayerNorm(3 * width)

    def step(self, x: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        reset, candidate, update = self.norm(self.both(torch.cat([x, h], -1))).chunk(3, -1)
        update = torch.sigmoid(update - 1)
        return (update * torch.tanh(torch.sigmoid(reset) * candidate) + (1 - update) * h,)


class Spiking(Unrolled):
    """Recurrent leaky integrate-and-fire neurons, with a threshold that adapts."""

    states = 3

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.input, self.hidden = nn.Linear(width, width), nn.Linear(width, width, bias=False)

    def step(self, x: Tensor, spikes: Tensor, voltage: Tensor, fatigue: Tensor) -> tuple[Tensor, ...]:
        voltage = 0.9 * voltage * (1 - spikes) + self.input(x) + self.hidden(spikes)
        fatigue = 0.95 * fatigue + 0.1 * spikes
        return torch.sigmoid(4 * (voltage - 1 - fatigue)), voltage, fatigue


class TestTimeTraining(nn.Module):
    """Each head's state is the weights of a small network, which every step trains on its key and value."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.input = heads, nn.Linear(width, 3 * width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.input(x).unflatten(-1, (3, self.heads, 1, -1)).unbind(2)
        weights, outputs = x.new_zeros(x.shape[0], self.heads, q.shape[-1], q.shape[-1]), []
        for t in range(x.shape[1]):
            guess = torch.tanh(k[:, t] @ weights)
            weights = weights - 0.05 * k[:, t].mT * ((guess - v[:, t]) * (1 - guess * guess))
            outputs.append(torch.tanh(q[:, t] @ weights).flatten(1))
        return torch.stack(outputs, 1)


class First(nn.Module):
    """A recurrent layer without its last state."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[0]
