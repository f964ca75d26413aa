"""A recurrent layer that a loop runs a step at a time becomes one op. Each step function takes x_t and the state."""

import pytest
import torch
from exporting import Lambda, export_and_compare, noise
from torch import nn


def stacked_state(m, x, state):
    state = torch.stack(m.lstm(x.relu(), None if state is None else tuple(state)))
    return state[0] + x, state


def two_layers(m, x, state):
    h = m.gru(x, state and state[0])
    y, layered = m.layer(h[None], state and state[1])
    return y[0] * h, (h, layered)


def reads_the_memory(m, x, state):
    h, c = m.lstm(x, state)
    return c, (h, c)


def feeds_back(m, x, state):
    state = torch.zeros_like(x) if state is None else state
    h = m.gru(x + state, state)
    return h, h


def clamps(m, x, state):
    h = m.gru(x, state)
    return h, h.clamp(max=1e9)


@pytest.mark.parametrize(
    ("step", "fused"),
    [
        (stacked_state, ["FusedLSTM"]),
        (two_layers, ["FusedGRU", "FusedLSTM", "FusedLSTM"]),
        (reads_the_memory, []),
        (feeds_back, []),
        (clamps, []),
    ],
)
def test_only_a_layer_that_nothing_reaches_into_is_lifted(step, fused, tmp_path):
    def loop(m, x):
        state, outputs = None, []
        for x_t in x.unbind(1):
            y, state = step(m, x_t, state)
            outputs.append(y)
        return torch.stack(outputs, 1)

    model = Lambda(loop, lstm=nn.LSTMCell(4, 4), gru=nn.GRUCell(4, 4, bias=False), layer=nn.LSTM(4, 4, 2))
    manifest = export_and_compare(model, noise(2, 30, 4), tmp_path / "m.onnx")
    assert [name for line in manifest.fused if "Fused" in (name := line.split()[-1])] == fused
