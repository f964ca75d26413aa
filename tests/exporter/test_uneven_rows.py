"""Loops over the batch in which each row has a length of its own."""

import pytest
import torch
from exporting import assert_close, noise
from torch import nn

import seqx


class WithLengths(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.cell, self.lstm = function, nn.GRUCell(5, 5), nn.LSTM(5, 5)

    def forward(self, x):
        return self.function(self, x, (x[..., 0] > 0).sum(1))


def reversed_within(m, x, lengths):
    y = x.clone()
    for b in range(len(x)):
        length = int(lengths[b])
        y[b, :length] = x[b, :length].flip(0)
        y[b, length:] = 0
    return y


def stepped(m, x, lengths):
    y = torch.zeros_like(x)
    for b in range(len(x)):
        h = torch.ones(5)
        for t in range(lengths[b]):
            y[b, t] = h = m.cell(x[b, t], h)
        y[b] += h
    return y


def through_a_network(m, x, lengths):
    rows = [m.lstm(row[:n])[0] for row, n in zip(x, lengths.clamp(min=1), strict=True)]
    return torch.stack([row.mean(0) for row in rows])


FORMS = {
    "summed": lambda m, x, lengths: torch.stack([row[:n].sum(0) for row, n in zip(x, lengths, strict=True)]),
    "masked": lambda m, x, lengths: torch.stack([row[row[:, 0] > 0].exp().sum(0) for row in x]),
    "reversed within": reversed_within,
    "stepped": stepped,
    "through a network": through_a_network,
}


def with_every_kind_of_row():
    x = noise(5, 20, 5)
    x[0, :, 0], x[1, :, 0], x[2, 1:, 0], x[2, 0, 0] = -1, 1, -1, 1
    return x


@pytest.mark.parametrize("name", FORMS)
def test_any_batch_and_any_lengths(name, tmp_path):
    model, x = WithLengths(FORMS[name]), with_every_kind_of_row()
    seqx.export(model, (noise(2, 9, 5),), tmp_path / "m.onnx")
    assert_close(seqx.Session(tmp_path / "m.onnx").run(x), model(x))


def test_in_torchscript(tmp_path):
    model, x = WithLengths(stepped), with_every_kind_of_row()
    seqx.export(model, (noise(2, 9, 5),), tmp_path / "m.pt", format="torchscript")
    assert_close(torch.jit.load(tmp_path / "m.pt")(x).numpy(), model(x))
