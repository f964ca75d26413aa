"""An export leaves its model as it found it, whether it succeeds or not."""

import contextlib
import copy
import types

import numpy as np
import pytest
import torch
from exporting import Lambda, assert_close, noise
from torch import nn

import seqx


def updates_statistics(m, x):
    return nn.functional.batch_norm(x.mT, m.norm.running_mean, m.norm.running_var, training=True).mT


def renormalises(m, x):
    return m.table(x.abs().argmax(-1))


def shrinks_a_weight(m, x):
    m.mix.weight.data.mul_(0.5)
    return m.mix(x)


def replaces_a_weight(m, x):
    m.mix.weight.data = m.mix.weight.data * 0.5
    return m.mix(x)


def rescales_once(m, x):
    if not m.settings.rescaled:
        m.mix.weight.div_(2)
        m.settings.rescaled = True
    return m.mix(x)


def keeps_notes(m, x):
    m.calls += 1
    m.notes["seen"].append(x)
    m.counts[0] += 1
    m.latest = x.exp()
    return m.latest


def fails(m, x):
    m.norm.running_mean.add_(1)
    m.calls += 1
    raise ValueError


def build(forward):
    torch.manual_seed(0)
    parts = {"mix": nn.Linear(5, 5), "norm": nn.BatchNorm1d(5), "table": nn.Embedding(5, 4, max_norm=0.5)}
    settings = types.SimpleNamespace(rescaled=False)
    return Lambda(forward, **parts, calls=0, notes={"seen": []}, counts=np.zeros(1), settings=settings)


@pytest.mark.parametrize(
    "forward",
    [updates_statistics, renormalises, shrinks_a_weight, replaces_a_weight, rescales_once, keeps_notes, fails],
)
def test_the_model_is_as_it_was(forward, tmp_path):
    model = build(forward)
    before, names, place = copy.deepcopy(model.state_dict()), set(vars(model)), model.mix.weight.data_ptr()
    with contextlib.suppress(seqx.SeqxError):
        seqx.export(model, (noise(2, 9, 5),), tmp_path / "m.onnx")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (set(vars(model)), model.mix.weight.data_ptr(), model.training) == (names, place, True)
    assert (model.calls, model.notes, model.counts[0], model.settings.rescaled) == (0, {"seen": []}, 0, False)


@pytest.mark.parametrize("model", [build(rescales_once), nn.LazyLinear(3)], ids=["rescaled", "lazy"])
def test_set_up_at_the_first_call_is_in_the_file(model, tmp_path):
    x = noise(2, 9, 5)
    seqx.export(model, (x,), tmp_path / "m.onnx")
    with torch.no_grad():
        assert_close(seqx.Session(tmp_path / "m.onnx").run(x), model(x))
