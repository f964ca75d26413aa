"""A function that capture could replace, and edited copies of it that must not be."""

import functools
import math
import types

import pytest
import torch
from mambapy.pscan import pscan
from torch.nn import functional as F

import seqx
from seqx.exporter.capture.equivalence import proof_for
from seqx.idioms import replacements
from seqx.idioms.replacements import geometric
from seqx.idioms.replacements.entry import Replacement
from seqx.idioms.replacements.linear_scan import LINEAR_SCAN, linear_scan

CONFIG = types.SimpleNamespace(window=100_000, limit=torch.tensor(3000))


def doubling(a, b, each_level=lambda b: b, levels=math.inf, reach=math.inf):
    stride = 1
    while stride < min(b.shape[1], reach) and math.log2(stride) < levels:
        b = each_level(torch.cat([b[:, :stride], b[:, stride:] + a[:, stride:] * b[:, :-stride]], 1))
        a = torch.cat([a[:, :stride], a[:, stride:] * a[:, :-stride]], 1)
        stride *= 2
    return b


def positions(a):
    return torch.arange(a.shape[1], device=a.device)[:, None, None]


def is_a_scan(function):
    return proof_for(LINEAR_SCAN, function, [globals()])


@pytest.mark.parametrize("function", [doubling, pscan, lambda a, b: doubling(a.abs() * a.sign(), b)])
def test_a_scan_is_known_by_what_it_does(function):
    assert is_a_scan(function)


EDITED_SCANS = {
    "a clamp": functools.partial(doubling, each_level=lambda b: b.clamp(-1e30, 1e30)),
    "a soft cap": lambda a, b: 1e12 * torch.tanh(doubling(a, b) / 1e12),
    "a cap on the decay": lambda a, b: doubling(a.clamp(max=0.99999), b),
    "a floor under the decay": lambda a, b: doubling(torch.where(a.abs() < 1e-38, 0.5, a), b),
    "a cap on the reach": functools.partial(doubling, reach=2**25),
    "a cap on the levels": functools.partial(doubling, levels=24),
    "a periodic reset": lambda a, b: doubling(a * (positions(a) % 2**22 != 0), b),
    "a reset at a sentinel": lambda a, b: doubling(a * (b != -999), b),
    "cleared NaNs": lambda a, b: doubling(a, b).nan_to_num(),
    "a test of values": lambda a, b: doubling(a, b) if b.abs().max() < 1e30 else b,
    "another way for wide inputs": lambda a, b: doubling(a, b) if b.shape[2] < 10**7 else b,
}


@pytest.mark.parametrize("name", EDITED_SCANS)
def test_an_edited_scan_is_not(name):
    assert not is_a_scan(EDITED_SCANS[name])


def test_a_scan_that_goes_another_way_at_the_models_width_is_not_replaced():
    def scan(a, b):
        return doubling(a, b) if b.shape[2] < 64 else doubling(a, b).clamp(-1e30, 1e30)

    proof = proof_for(LINEAR_SCAN, scan, [globals()])
    assert [proof.covers((torch.rand(2, 20, width, 4),) * 2, {}) for width in (32, 64)] == [True, False]


class Doubles(torch.nn.Module):
    def forward(self, x):
        return doubling(x.sigmoid(), x)


def test_a_new_replacement_is_one_entry(tmp_path, monkeypatch):
    def for_doubling(candidate):
        if candidate.name == "doubling":
            yield Replacement(linear_scan, LINEAR_SCAN, note="`{name}` is a plain loop.")

    monkeypatch.setattr(replacements, "ENTRIES", (for_doubling,))
    x = torch.randn(2, 37, 3, 4)
    seqx.export(Doubles(), (x[:, :8],), tmp_path / "m.onnx")
    session = seqx.Session(tmp_path / "m.onnx")
    assert session.streamable and "`doubling` is a plain loop." in session.manifest.notes
    torch.testing.assert_close(torch.from_numpy(session.run(x.numpy())), Doubles()(x))


def weighting(logits, normalize=True, before=lambda logits: logits, after=lambda weights: weights, guard=1e-10):
    p = before(logits).sigmoid()
    weights = after((p + guard) * F.pad(torch.log(1 - p + guard).cumsum(-1), (1, -1)).exp())
    return F.normalize(weights, p=1, dim=-1) if normalize else weights


def key_by_key(logits, normalize=True, window=math.inf):
    p, weights = logits.sigmoid(), torch.zeros_like(logits)
    for j in range(logits.shape[-1]):
        weights[..., j] = p[..., j] * (1 - p[..., max(0, j - window) : j]).prod(-1)
    return F.normalize(weights, p=1, dim=-1) if normalize else weights


def is_a_weighting(function):
    return proof_for(geometric.weighting(0, True), function, [globals()])


def keys(x):
    return torch.arange(x.shape[-1])


@pytest.mark.parametrize("function", [weighting, key_by_key, functools.partial(weighting, before=lambda x: x * 8 / 8)])
def test_a_weighting_is_known_by_what_it_does(function):
    assert is_a_weighting(function)


EDITED_WEIGHTINGS = {
    "a window in a config": {"before": lambda x: x.masked_fill(keys(x) >= CONFIG.window * 10, -math.inf)},
    "a window in a tensor": {"after": lambda w: w * (keys(w) / 1000 < CONFIG.limit)},
    "a band": {"after": lambda w: w.triu(-CONFIG.window)},
    "a slice": {"after": lambda w: F.pad(w[..., : 10**6], (0, w.shape[-1] - w[..., : 10**6].shape[-1]))},
    "a cap": {"before": lambda x: x.clamp(-18, 18)},
    "a floor": {"after": lambda w: w * (w > 1e-7)},
    "a larger guard": {"guard": 1e-7},
}


@pytest.mark.parametrize("name", EDITED_WEIGHTINGS)
def test_an_edited_weighting_is_not(name):
    assert not is_a_weighting(functools.partial(weighting, **EDITED_WEIGHTINGS[name]))


def test_a_window_in_pythons_own_arithmetic_is_seen():
    assert not is_a_weighting(functools.partial(key_by_key, window=CONFIG.window))
