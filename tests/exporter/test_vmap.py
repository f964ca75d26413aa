"""`torch.vmap`, over any axis. x is [batch, time, 6]."""

import pytest
import torch
from exporting import Lambda, export_and_compare, noise

import seqx


def nested(m, x):
    def step(u, scales):
        return {"y": (m.weight @ u).tanh() * scales, "scales": scales}

    def row(steps):
        found = torch.func.vmap(step, in_dims=(1, None), out_dims=({"y": 1, "scales": None}))(steps.T, m.weight[0])
        return found["y"].cumsum(1) + found["scales"][:, None]

    return torch.vmap(row)(x).mT


def in_a_loop(m, x):
    h, states = torch.zeros_like(x[:, 0]), []
    for step in x.unbind(1):
        h = torch.vmap(lambda state, u: (m.weight @ state).tanh() + u)(h, step)
        states.append(h)
    return torch.stack(states, 1)


@pytest.mark.parametrize("function", [nested, in_a_loop])
def test_it_streams_as_if_written_for_a_batch(function, tmp_path):
    export_and_compare(Lambda(function, weight=noise(6, 6) / 3), noise(3, 30, 6), tmp_path / "m.onnx")


def test_a_write_into_an_argument_is_refused(tmp_path):
    model = Lambda(lambda m, x: torch.vmap(torch.Tensor.relu_)(y := x * 2) + y)
    with pytest.raises(seqx.ExportError, match="writes into an argument of a function under vmap"):
        seqx.export(model, (noise(2, 9, 6),), tmp_path / "m.onnx")
