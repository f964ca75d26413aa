"""Models of signals: recurrences, convolutions and filterbanks at 8 bits, judged on spectra unlike the data's."""

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import seqx
from seqx.quantization import signals
from seqx.quantization.plain import Axes, round_plainly


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def eager(model, x):
    with torch.no_grad():
        return model(x).numpy()


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(shape=st.tuples(*[st.integers(1, 9)] * 3), seed=st.integers(0, 99))
def test_plain_rounding_keeps_zeros_and_is_within_half_a_level(shape, seed):
    rng = np.random.default_rng(seed)
    sizes = 10 ** rng.uniform(-6, 6, (shape[0], 1, 1)) * 10 ** rng.uniform(-6, 6, (shape[1], 1))
    weight = (rng.standard_normal(shape) * sizes * (rng.random(shape) < 0.7)).astype(np.float32)
    plain = round_plainly(weight, Axes(1, (0,)))
    assert not plain.decoded()[weight == 0].any()
    assert (np.abs(plain.decoded() - weight) <= 0.501 * plain.gain * plain.scales).all()


class Enhancer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.lstm = nn.Conv1d(65, 96, 3, dilation=2), nn.LSTM(96, 96, batch_first=True)
        self.gru, self.mask = nn.GRU(96, 96, batch_first=True), nn.Linear(96, 65)

    def forward(self, x):
        h = self.conv(nn.functional.pad(x.mT, (4, 0))).mT
        return self.mask(self.gru(self.lstm(h)[0])[0])


@pytest.mark.parametrize("inline", [False, True])
def test_recurrent_and_convolution_weights_take_8_bits(inline, exported, tmp_path):
    model, x = Enhancer().eval(), torch.randn(3, 50, 65)
    report = seqx.quantize(exported(model, x, inline=inline, max_length=64), tmp_path / "q.onnx", threads=1)
    assert set(report.bits.values()) == {8} and len(report.bits) == 6
    stored = onnx.load(report.path).graph.initializer
    assert sum(len(tensor.raw_data) for tensor in stored) < 0.3 * 4 * sum(p.numel() for p in model.parameters())
    quantized = [op for op in op_types(report.path) if op.startswith("Quantized")]
    assert quantized == ([] if inline else ["QuantizedConv", "QuantizedLSTM", "QuantizedGRU", "QuantizedConv"])
    for kernels in (True, False):
        stream = seqx.Session(report.path, kernels=kernels, threads=1).stream(batch=3)
        got = np.concatenate([stream.feed(part) for part in np.split(x.numpy(), [1, 2, 20], 1)], 1)
        assert error(got, eager(model, x)) < 0.01


class LogBands(nn.Module):
    def __init__(self):
        super().__init__()
        self.bands = nn.Linear(128, 32, bias=False)
        self.bands.weight.data = (1 - (torch.arange(128) - 4 * torch.arange(32)[:, None]).abs() / 4.5).clamp(min=0)

    def forward(self, x):
        return (self.bands(x.abs()).abs() + 1e-6).log()


def test_a_filterbank_holds_where_one_band_is_far_quieter(exported, tmp_path, monkeypatch):
    torch.manual_seed(0)
    model, x = LogBands(), torch.randn(3, 60, 128)
    other, path = x * torch.logspace(1, -2, 128), exported(model, x, max_length=64)
    report = seqx.quantize(path, tmp_path / "q.onnx", threads=1)
    assert report.bits == {"bands.weight": 8} and "Other spectra" in report.summary()
    assert error(seqx.Session(report.path).run(other.numpy()), eager(model, other)) < 0.02
    # Rotated, it is as good on the held-out data. Only the other spectra show the harm.
    monkeypatch.setattr(signals, "_with_form", lambda layer, *_: layer)
    accuracy = seqx.quantize(path, tmp_path / "q.onnx", budget=5, threads=1).accuracy
    assert accuracy.other_spectra.relative > 3 * accuracy.held_out.relative
