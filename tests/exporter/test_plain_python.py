"""Everyday Python and PyTorch that needs no branch. Each function takes x of [batch, time, 5]."""

import functools
import gc
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from exporting import Lambda, export_and_compare, noise, op_types
from torch import nn
from torch.nn.utils import parametrizations

import seqx

X = noise(3, 30, 5)


def exported(function, tmp_path, **options):
    return export_and_compare(Lambda(lambda m, x: function(x)), X, tmp_path / "m.onnx", **options)


def reshapes_an_alias(x):
    y = x * 2
    alias = y.detach()
    y.transpose_(1, 2).unsqueeze_(0)
    y[:, :, 0] += 1
    y.squeeze_(0).swapaxes_(1, 2)
    return y + alias


def reshapes_in_a_loop(x):
    h, ys = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        h = (h + x[:, t]).t_().tanh().t_()
        ys.append(h.clone().unsqueeze_(1))
    return torch.cat(ys, 1)


@pytest.mark.parametrize("function", [reshapes_an_alias, reshapes_in_a_loop])
def test_a_shape_changes_in_place(function, tmp_path):
    exported(function, tmp_path)


def test_bfloat16_is_rounded_exactly(tmp_path):
    table = noise(5).bfloat16()

    def function(x):
        y = x.bfloat16()
        y[..., 0] = 0.3
        return torch.cat([(y * table).float(), x * torch.tensor(8**0.5).bfloat16(), (y == 0.3).float()], -1)

    seqx.export(Lambda(lambda m, x: function(x)), (X,), tmp_path / "m.onnx")
    ties = 1 + torch.arange(100).reshape(2, 10, 5) / 256
    for x in (X, ties, X * 1e30):
        np.testing.assert_array_equal(seqx.Session(tmp_path / "m.onnx").run(x), function(x))


@functools.lru_cache
def ramp(length):
    return torch.ones(length, 5).cumsum(0).clamp(max=1e6)


RAMPS = {}


def ramp_from_a_dict(x):
    key = x.shape[1], x.dtype
    if key not in RAMPS:
        RAMPS[key] = ramp.__wrapped__(x.shape[1])
    return x + RAMPS[key]


@pytest.mark.parametrize("function", [lambda x: x + ramp(x.shape[1]) * ramp(x.shape[1]), ramp_from_a_dict])
def test_a_length_is_the_key_of_a_cache(function, tmp_path):
    manifest = exported(function, tmp_path)
    assert (manifest.min_length, manifest.max_length) == (1, None)
    assert all(type(key[0]) is int and type(value) is torch.Tensor for key, value in RAMPS.items())


def test_no_traced_tensor_stays_in_a_cache(tmp_path):
    seen = []

    @functools.cache
    def table(length):
        seen.append(weakref.ref(made := torch.arange(length)[:, None]))
        return made

    exported(lambda x: x + table(x.shape[1]), tmp_path)
    gc.collect()
    assert {type(ref()) for ref in seen} == {torch.Tensor, type(None)}


GAINS = {777: 2}


@pytest.mark.parametrize("function", [lambda x: x * GAINS.get(x.shape[1], 3), lambda x: x * (x.shape[1] in {700, 701})])
def test_a_table_of_lengths_is_not_taken_for_a_cache(function, tmp_path):
    with pytest.raises(seqx.ExportError, match=r"test_plain_python\.py:\d+ looks a size up"):
        exported(function, tmp_path, max_length=1000)


def test_a_cache_that_was_filled_by_hand_is_compared(tmp_path):
    gains = {777: 2}
    with pytest.raises(seqx.ExportError, match=r"test_plain_python\.py:\d+ finds another value"):
        exported(lambda x: x * gains.setdefault(x.shape[1], 3), tmp_path, max_length=1000)


@pytest.mark.parametrize(
    "wrap",
    [parametrizations.spectral_norm, nn.utils.spectral_norm, parametrizations.weight_norm, nn.utils.weight_norm],
    ids=lambda wrap: f"{wrap.__module__}.{wrap.__name__}",
)
def test_a_parametrised_weight_is_stored_as_one(wrap, tmp_path):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model = wrap(nn.Linear(5, 4))
    export_and_compare(model, X, tmp_path / "m.onnx")
    assert set(op_types(tmp_path / "m.onnx")) == {"MatMul", "Add"}


def test_an_einsum_of_three_is_not_planned_for_the_examples_sizes(tmp_path, monkeypatch):
    """With opt_einsum installed, PyTorch hands it the sizes. This planner reads them as that one does."""
    planned = []

    def contract_path(equation, *operands, **options):
        planned.append([int(size) for operand in operands for size in operand.shape])
        return [(0, 1), (0, 1)], None

    planning = torch.backends.opt_einsum.m  # the module behind the one with properties
    monkeypatch.setattr(planning, "get_opt_einsum", lambda: SimpleNamespace(contract_path=contract_path))
    monkeypatch.setattr(planning, "is_available", lambda: True)
    with torch.backends.opt_einsum.flags(enabled=True, strategy="auto"):
        manifest = exported(lambda x: torch.einsum("btd,btn,btd->btn", x, x.sin(), x.cos()), tmp_path)
    assert planned
    assert (manifest.max_length, manifest.max_batch) == (None, None)
