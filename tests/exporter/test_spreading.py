"""A NaN or an infinity goes through recurrent layers and fused ops as it does in PyTorch, and no further."""

import math

import numpy as np
import pytest
import torch
from exporting import Lambda, in_chunks, noise, op_types
from torch import nn

import seqx
from seqx import models


def network(layer):
    return Lambda(lambda m, x: m.layer(x)[0], layer=layer)


def decaying(m, x):
    h, outputs = torch.zeros_like(x[:, 0]), []
    for step in x.unbind(1):
        h = 1e-12 * h + step
        outputs.append(h)
    return torch.stack(outputs, 1)


def attention(order, causal):
    def attend(m, x):
        heads = x.unflatten(2, (2, 4))
        q, v = heads.nan_to_num(0, 0, 0).flip(-1), heads.nan_to_num(0, 0, 0)
        return models.geometric_attention(q, heads.clamp(-9, 9), v, order=order, causal=causal)

    return lambda: Lambda(attend)


# Each with an op that its file must hold.
MODELS = {
    "small LSTM": ("FusedLSTM", lambda: network(nn.LSTM(8, 5, batch_first=True))),
    "small GRU": ("FusedGRU", lambda: network(nn.GRU(8, 5, 2, batch_first=True, bidirectional=True))),
    "large LSTM": ("FusedLSTM", lambda: network(nn.LSTM(8, 280, batch_first=True))),
    "large GRU": ("FusedGRU", lambda: network(nn.GRU(8, 320, batch_first=True))),
    "tanh RNN": ("RNN", lambda: network(nn.RNN(8, 5, batch_first=True))),
    "ReLU RNN": ("RNN", lambda: network(nn.RNN(8, 5, nonlinearity="relu", batch_first=True))),
    "Mamba": ("SelectiveScan", lambda: models.Mamba(8)),
    "Mamba-2": ("MultiHeadScan", lambda: models.Mamba2(8, headdim=4, d_state=4)),
    "norm": ("RMSNorm", lambda: nn.RMSNorm(8)),
    "recurrence": ("LinearRecurrence", lambda: Lambda(decaying)),
    "causal keys": ("GeometricAttention", attention("outward", True)),
    "all keys": ("GeometricAttention", attention("nearest", False)),
}


def spoilt():
    """The last row is clean."""
    x = noise(6, 40, 8)
    x[0, 20, 3], x[1, 20, 3], x[2, 20, 3], x[3, 20], x[4, -1] = math.nan, math.inf, -math.inf, -math.inf, math.nan
    return x


def assert_same(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want[np.isfinite(want)]).max())


@pytest.mark.parametrize("name", MODELS)
def test_onnx_with_and_without_kernels(name, tmp_path):
    torch.manual_seed(0)
    (op, make), x, path = MODELS[name], spoilt(), tmp_path / "m.onnx"
    model = make().eval().requires_grad_(False)
    streams, want = seqx.export(model, (x[-1:, :9],), path).manifest.streamable, model(x).numpy()
    assert op in op_types(path) and np.isfinite(want[-1]).all() and np.isnan(want[0]).any()
    for kernels in (True, False):
        session = seqx.Session(path, kernels=kernels)
        assert_same(session.run(x.numpy()), want)
        if streams:
            assert_same(in_chunks(session, x, [20, 1, 1]), want)


@pytest.mark.parametrize("name", ["small LSTM", "small GRU", "ReLU RNN", "recurrence", "causal keys"])
def test_torchscript(name, tmp_path):
    torch.manual_seed(0)
    model, x = MODELS[name][1]().eval().requires_grad_(False), spoilt()
    seqx.export(model, (x[-1:, :9],), tmp_path / "m.pt", format="torchscript", stateless=True)
    assert_same(torch.jit.load(tmp_path / "m.pt")(x).numpy(), model(x).numpy())
