"""Models that almost fit a fusion or a rewrite. Each is exported from a mild example and run where the two part."""

import math

import numpy as np
import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, in_chunks, noise
from torch import nn
from torch.nn import functional as F

import seqx
from seqx.models import geometric_weights


def exported(function, path, example=None, **parts):
    model = Lambda(function, **parts).eval()
    return model, seqx.export(model, (noise(2, 9, 4) if example is None else example,), path).manifest


def assert_same(path, x, want, tolerance=1e-4):
    """With and without kernels, in one pass and in chunks, with each NaN and infinity in its place."""
    want = want.detach().numpy()
    for kernels in (True, False):
        session = seqx.Session(path, kernels=kernels)
        for got in [session.run(x.numpy()), *([in_chunks(session, x, [1, 2])] if session.streamable else [])]:
            np.testing.assert_array_equal(*(np.where(np.isfinite(y), 0, y) for y in (got, want)))
            assert_close(*(np.where(np.isfinite(y), y, 0) for y in (got, want)), tolerance)


def masked(hide):
    def forward(m, x):
        q, k, v = x[:, None, :, :1].expand(-1, -1, -1, 2), x[:, None, :, 1:3], x[:, None, :, 2:]
        i = torch.arange(x.shape[1])[:, None]
        start = (x[:, :1, 3:, None] > 0).long() * 3
        logits = (q @ k.mT).masked_fill(hide(i, i.T, start), -math.inf)
        return (geometric_weights(logits, order="prefix", normalize=False) @ v)[:, 0]

    return forward


def ones(i):
    return torch.ones(len(i), len(i))


EQUAL_MASKS = {
    "a where": lambda i, j, s: torch.where(j < i, i - j, 0) < 1,
    "a product of triangles": lambda i, j, s: ones(i).tril() * (1 - torch.eye(len(i))) == 0,
    "an additive mask": lambda i, j, s: torch.full_like(ones(i), -math.inf).triu() < 0,
    "positions as floats": lambda i, j, s: j.float() - i.float() > -0.5,
    "doubled": lambda i, j, s: 2 * j > 2 * i - 1,
    "a window as long as the sequence": lambda i, j, s: (j >= i) | (i - j > len(i)),
    "a start": lambda i, j, s: ~((s <= j) & (j < i)),
}
OTHER_MASKS = {
    "a window in a where": lambda i, j, s: torch.where(j < i, i - j, 1000) > 300,
    "a window in a sum": lambda i, j, s: (j >= i).long() * 1000 + i - j > 300,
    "a late exception": lambda i, j, s: torch.where(i < 300, j, j + 1) + 0 * (j > i).long() >= i,
    "positions that wrap": lambda i, j, s: j.to(torch.uint8) >= i.to(torch.uint8),
    "a start that is capped": lambda i, j, s: (j >= i) | (torch.where(i < 300, j, 300) < s),
}


@pytest.mark.parametrize("name", [*EQUAL_MASKS, *OTHER_MASKS])
def test_attention_is_fused_whole_only_under_an_equal_mask(name, tmp_path):
    model, manifest = exported(masked((EQUAL_MASKS | OTHER_MASKS)[name]), tmp_path / "m.onnx")
    x = noise(2, 400, 4).abs() / 4 + torch.tensor([2.0, -2, -2, 0])  # every key takes little, so all of them matter
    assert_same(tmp_path / "m.onnx", x, model(x))
    assert manifest.fused == (f"model: Geometric{'Attention' if name in EQUAL_MASKS else 'Weights'}",)


def test_one_query_that_the_mask_repeats(tmp_path):
    def forward(m, x):
        i, x = torch.arange(x.shape[1])[:, None], x[:, None]
        logits = torch.where(i <= i.T, -math.inf, x[:, :, :1] @ x.mT)
        return (geometric_weights(logits) @ x)[:, 0]

    manifest = export_and_compare(Lambda(forward), noise(2, 30, 4), tmp_path / "m.onnx")
    assert manifest.fused == ("model: GeometricWeights",)


def looping(step):
    def forward(m, x):
        h, ys = torch.zeros_like(x[:, 0]), []
        for now in x.unbind(1):
            h = step(h, now, now[:, 3:] > 50)
            ys.append(h)
        return torch.stack(ys, 1)

    return forward


STEPS = {
    "reset before": (lambda h, x, flag: torch.where(flag, 0.0, 0.9 * h) + x, False),
    "reset to the input": (lambda h, x, flag: torch.where(~flag, 0.9 * h + x, x), False),
    "masked_fill": (lambda h, x, flag: 0.9 * h.masked_fill(flag, 1) + x, False),
    "reset by a product": (lambda h, x, flag: 0.9 * h * ~flag + x, True),
    "held": (lambda h, x, flag: torch.where(flag, h, 0.9 * h + x), True),
    "moved towards the input": (lambda h, x, flag: h + 0.1 * (x - h), True),
    "mixed by a mask": (lambda h, x, flag: flag * h + ~flag * (0.9 * h + x), True),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_keeps_or_clears_what_is_not_finite(name, tmp_path):
    step, fuses = STEPS[name]
    model, manifest = exported(looping(step), tmp_path / "m.onnx")
    x = noise(2, 12, 4)
    x[:, 2, :3], x[0, 6, 3] = torch.tensor([math.nan, math.inf, -math.inf]), 60
    assert_same(tmp_path / "m.onnx", x, model(x))
    assert manifest.fused == ("model: LinearRecurrence",) * fuses


@pytest.mark.parametrize(("rate", "fuses"), [(1e-3, True), (2**-14, True), (4.998e-5, False)])
def test_a_slow_average_does_not_drift(rate, fuses, tmp_path):
    model, manifest = exported(looping(lambda h, x, flag: h + rate * (x - h)), tmp_path / "m.onnx")
    x = noise(1, 20000, 4) + 1
    assert_same(tmp_path / "m.onnx", x, model(x.double()), 4e-5)
    assert bool(manifest.fused) == fuses


def in_log_space(decay, value):
    def forward(m, x):
        total = decay(x[..., :2]).cumsum(1)
        return (total + (value(x[..., 2:]) - total).logcumsumexp(1)).exp()

    return forward


LOG_SCANS = {  # the decay, the value, some steps of the input, and whether it is fused
    "a value that overflows": (F.logsigmoid, lambda x: x, [[0, 0, 95, 0], [-90, 0, 0, 0]], False),
    "growth after underflow": (lambda x: x / 16, F.logsigmoid, [[-2e3, 0, -120, 0], [1920, 0, -120, 0]], False),
    "the logarithm of a negative value": (F.logsigmoid, lambda x: (x + 500).log(), [[0, 0, -600, 0]], True),
    "the logarithm of no decay": (lambda x: ((x > -500) * 0.5).log(), F.logsigmoid, [[-600, 0, 0, 0]], True),
    "a gate shut for good": (F.logsigmoid, F.logsigmoid, [[-math.inf, 0, 0, 0]], True),
}


@pytest.mark.parametrize("name", LOG_SCANS)
def test_log_space_keeps_its_range(name, tmp_path):
    decay, value, steps, fuses = LOG_SCANS[name]
    model, manifest = exported(in_log_space(decay, value), tmp_path / "m.onnx")
    x = noise(1, 10, 4)
    x[0, 3 : 3 + len(steps)] = torch.tensor(steps)
    assert_same(tmp_path / "m.onnx", x, model(x))
    assert bool(manifest.fused) == fuses


def test_log_space_that_is_not_fused_keeps_its_accuracy(tmp_path):
    model, _ = exported(in_log_space(F.logsigmoid, lambda x: x), tmp_path / "m.onnx")
    x = noise(1, 20000, 4)
    assert_same(tmp_path / "m.onnx", x, model(x.double()), 1e-5)


def repeated_readout(m, x):
    h, ys = torch.zeros(len(x), 4, 3), []
    for now in x.unbind(1):
        dt = F.softplus(now)[..., None]
        h = torch.exp(-dt * m.w[:, :3].abs()) * h + dt * now[..., None] * now[:, None, :3]
        ys.append((h * now[:, None, 1:])[:, None].expand(-1, 2, -1, -1).sum(-1))
    return torch.stack(ys, 1).sum(2)


def whole_numbers(x):
    return (x.abs() * 3).long() + 1


def after_a_zero(steps):
    return F.pad(steps.float(), (0, 0, 1, 0))


REWRITES = {  # the model, and whether it streams
    "a readout that is repeated": (repeated_readout, True),
    "more padding than the filter needs": (lambda m, x: m.conv(x.mT)[..., : x.shape[1]].mT, True),
    "a quotient of neighbours": (lambda m, x: after_a_zero(whole_numbers(x)[:, 1:] % whole_numbers(x)[:, :-1]), True),
    "an index from earlier steps": (
        lambda m, x: after_a_zero(m.w[whole_numbers(x[..., 0]).clamp(max=3).add(9)[:, :-1] - 9]),
        True,
    ),
    "a table's entry for the length": (lambda m, x: x * m.late[x.shape[1] : x.shape[1] + 1], False),
    "picks from a longer table": (
        lambda m, x: m.late[None, :, None].expand(len(x), -1, 4).gather(2, (x > 0).long()),
        False,
    ),
}


@pytest.mark.parametrize("name", REWRITES)
def test_rewrite_keeps_the_meaning(name, tmp_path):
    function, streams = REWRITES[name]
    torch.manual_seed(0)
    parts = {"w": noise(4, 4), "conv": nn.Conv1d(4, 4, 2, padding=4), "late": 1.0 + (torch.arange(9000.0) > 8000)}
    model, manifest = exported(function, tmp_path / "m.onnx", **parts)
    assert manifest.streamable == streams
    seqx.export(model, (noise(2, 9, 4),), tmp_path / "whole.onnx", stateless=True)
    for path, length in (("m.onnx", 30), ("whole.onnx", 30), ("whole.onnx", manifest.min_length)):
        x = noise(2, length, 4)
        assert_same(tmp_path / path, x, model(x))


def test_a_projection_that_is_cut_by_the_length(tmp_path):
    def forward(m, x):
        return m.wide(x.mean(1))[:, : x.shape[1]]

    export_and_compare(Lambda(forward, wide=nn.Linear(4, 200)), noise(2, 30, 4), tmp_path / "m.onnx", streams=False)


def test_a_vector_that_meets_a_matrix(tmp_path):
    def forward(m, x):
        return x + x[:, :2, :2].mean(0).flatten()[None] @ m.w

    model, _ = exported(forward, tmp_path / "m.onnx", w=noise(4, 4))
    assert_same(tmp_path / "m.onnx", noise(3, 7, 4), model(noise(3, 7, 4)))


def test_a_scan_with_no_skip_keeps_an_infinity(tmp_path):
    def forward(m, x):
        h, ys = torch.zeros(len(x), 4, 3), []
        for now in x.unbind(1):
            h = torch.exp(-m.w.abs()) * h + now[..., None]
            ys.append(h.sum(-1))
        return torch.stack(ys, 1)

    model, manifest = exported(forward, tmp_path / "m.onnx", w=noise(4, 3))
    x = noise(2, 6, 4)
    x[0, 2, 1] = math.inf
    assert_same(tmp_path / "m.onnx", x, model(x))
    assert manifest.fused == ("model: SelectiveScan",)
