"""Loops with a fixed count. Each function takes a module, and x of [batch, time, 12, 5]."""

import math

import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, noise, op_types
from torch import nn

import seqx
from seqx.exporter.capture.recorder import Recorder
from seqx.models.scans import multi_head_scan, selective_scan


def model_of(function):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(12))
    return Lambda(function, mix=nn.Linear(5, 5), layers=layers, rates=-noise(5, 3).exp())


def gated(x):
    h, ys = 0, []
    for t in range(x.shape[1]):
        h = x[:, t].sigmoid() * h + x[:, t]
        ys.append(h)
    return ys


def mamba(m, x):
    return selective_scan(x, m.mix(x).sigmoid(), m.rates, x[..., :3], x[..., 2:])[0]


def mamba2(m, x):
    heads = torch.stack([x, -x], -1)
    return multi_head_scan(heads, m.mix(x).sigmoid(), m.rates[:, 0], x[..., None, :3], x[..., None, 2:])[0]


def backward_with_a_last_step(m, x):
    h, y = x.new_zeros(len(x), 5), torch.zeros_like(x)
    for t in reversed(range(x.shape[1])):
        h = torch.tanh(m.mix(h) + x[:, t]) if t > 0 else -h
        y[:, t] = h
    return y


def zipped(m, x):
    h, ys = 0, []
    for a, b in zip(x.sigmoid().unbind(1), x.unbind(1), strict=True):
        h = a * h + b
        ys.append(h)
    return sum(ys)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (mamba, "SelectiveScan"),
        (mamba2, "MultiHeadScan"),
        (zipped, "LinearRecurrence"),
        (backward_with_a_last_step, "Scan"),
    ],
)
def test_a_scan_over_patches_is_lifted(function, op, tmp_path):
    model, x, path = model_of(function), noise(3, 100, 5), tmp_path / "m.onnx"
    assert seqx.export(model, (x[:2],), path, time_axis=None).manifest.max_batch is None
    assert op in op_types(path) and len(op_types(path)) < 40
    assert_close(seqx.Session(path).run(x), model(x))


def cell_across(m, x):
    h, ys = x.new_zeros(*x.shape[:2], 5), []
    for band in x.unbind(2):
        h = torch.tanh(m.mix(h) + band)
        ys.append(h)
    return torch.stack(ys, 2)


ACROSS_FREQUENCY = {
    "SelectiveScan": lambda m, x: mamba(m, x.flatten(0, 1)).view(x.shape),
    "LinearRecurrence": lambda m, x: torch.stack(gated(x.cumsum(1).transpose(1, 2)), 2),
    "Scan": cell_across,
}


@pytest.mark.parametrize("op", ACROSS_FREQUENCY)
def test_a_scan_across_frequency_is_lifted_and_streams(op, tmp_path):
    export_and_compare(model_of(ACROSS_FREQUENCY[op]), noise(3, 30, 12, 5), tmp_path / "m.onnx")
    assert op in op_types(tmp_path / "m.onnx")


@pytest.mark.parametrize("options", [{"step": True, "batch": 3}, {"format": "torchscript"}])
def test_a_scan_across_frequency_in_the_other_forms(options, tmp_path):
    model, x = model_of(lambda m, x: sum(f(m, x) for f in ACROSS_FREQUENCY.values())), noise(3, 9, 12, 5)
    assert seqx.export(model, (x,), tmp_path / "m", **options).report.passed


def layer_by_layer(m, x):
    for layer in range(12):
        x = m.layers[layer](x).tanh()
    return x


def with_a_reset(m, x):
    h, seen = 0, 0
    for band in x.unbind(2):
        seen += 1  # noqa: SIM113
        h = (0 if seen == 11 else 0.5) * h + band
    return h


def with_a_running_sum_in_each_band(m, x):
    h = 0
    for band in range(12):
        h = (0.5 * h + x[:, :, band]).cumsum(1)
    return h


def around_a_loop_over_time(m, x):
    return torch.stack([torch.stack(gated(x[:, :, band]), 1) for band in range(12)], 2)


def sorted_steps(m, x):
    order = list(range(12))
    order.sort(key=lambda band: band % 3)
    return x[:, :, order]


UNROLLED = {
    "layers": layer_by_layer,
    "a counter": with_a_reset,
    "a state in time": with_a_running_sum_in_each_band,
    "around time": around_a_loop_over_time,
    "inside time": lambda m, x: torch.stack([gated(x_t)[-1] for x_t in x.unbind(1)], 1),
    "math": lambda m, x: sum(x[:, :, band] * math.cos(band) for band in range(12)),
    "a power": lambda m, x: sum(x[:, :, band] * 2**-band for band in range(12)),
    "a name": lambda m, x: sum(x[:, :, band] * {"9": 2}.get(f"{band}"[:], 1) for band in range(12)),
    "a middle step": lambda m, x: gated(x.transpose(1, 2))[7],
    "a list of numbers": sorted_steps,
    "a comparison": lambda m, x: x if list(range(12)) == sorted(range(12)) else -x,
    "a type": lambda m, x: x if isinstance(x.unbind(2), tuple) else -x,
}


@pytest.mark.parametrize("name", UNROLLED)
def test_what_cannot_be_lifted_is_unrolled(name, tmp_path):
    manifest = export_and_compare(model_of(UNROLLED[name]), noise(3, 30, 12, 5), tmp_path / "m.onnx")
    assert manifest.max_length is manifest.max_batch is None


def test_one_unrolled_loop_leaves_the_others_lifted(tmp_path):
    model = model_of(lambda m, x: layer_by_layer(m, mamba(m, layer_by_layer(m, x))))
    manifest = seqx.export(model, (noise(2, 12, 5),), tmp_path / "m.onnx", time_axis=None).manifest
    assert manifest.fused == ("model: SelectiveScan",)


def test_a_loop_over_layers_is_traced_once(tmp_path, monkeypatch):
    traces, record = [], Recorder._record
    monkeypatch.setattr(Recorder, "_record", lambda *args: traces.append(args) or record(*args))
    seqx.export(model_of(layer_by_layer), (noise(2, 9, 5),), tmp_path / "m.onnx")
    assert len(traces) == 1
