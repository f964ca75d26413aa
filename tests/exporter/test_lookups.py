"""Sorting, and reads and writes at computed places. x is [batch, time, 6]."""

import random

import numpy as np
import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, noise, op_types

import seqx
from seqx.exporter.capture.lowerings.indexing import Indexing
from seqx.exporter.capture.sizes import Sizes
from seqx.exporter.ir import build
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import workspace


def routed(m, x):
    rows = x.flatten(0, 1)
    weights, experts = rows.sigmoid().topk(2, sorted=False)
    gates = (rows * 0).scatter(1, experts, weights / weights.sum(-1, keepdim=True))
    return (gates * torch.arange(6.0)).view_as(x)


def by_counters(m, x):
    rows, steps, y = torch.arange(len(x))[:, None], torch.arange(x.shape[1]), x.clone()
    y[rows, steps, x.argmin(-1)] = x[rows, steps, x.argmax(-1)]
    return y.index_add(2, torch.tensor([0, 0]), x[..., 4:]) + x[rows, steps].atan2(x.flip(-1))


def sorted_in_a_loop(m, x):
    h, steps = torch.zeros_like(x[:, 0]), []
    for step in x.unbind(1):
        h = h * 0.5 + step.sort().values.scatter_add(1, step.topk(2).indices, step)
        steps.append(h)
    return torch.stack(steps, 1)


@pytest.mark.parametrize("function", [routed, by_counters])
@pytest.mark.parametrize("step", [False, True])
def test_what_leaves_time_alone_streams(function, step, tmp_path):
    export_and_compare(Lambda(function), noise(1 if step else 3, 30, 6), tmp_path / "m.onnx", step=step)


def test_sorting_along_time_does_not_stream(tmp_path):
    model = Lambda(lambda m, x: x.sort(1).values + x.topk(3, 1).values.sum(1, keepdim=True))
    assert export_and_compare(model, noise(3, 30, 6), tmp_path / "m.onnx", streams=False).min_length == 3


def test_sorting_and_scattering_leave_a_loop(tmp_path):
    export_and_compare(Lambda(sorted_in_a_loop), noise(3, 30, 6), tmp_path / "m.onnx")
    assert "Scan" not in op_types(tmp_path / "m.onnx")


def test_topk_takes_the_first_of_equal_values(tmp_path):
    seqx.export(Lambda(lambda m, x: x.relu().topk(3).indices), (noise(2, 9, 6),), tmp_path / "m.onnx")
    x = np.array([[[0, 0, 0, 0, 0, 0], [0, np.inf, 1, np.nan, 1, 1]]], np.float32)
    assert seqx.Session(tmp_path / "m.onnx").run(x).tolist() == [[[0, 1, 2], [3, 1, 2]]]


def test_the_check_allows_for_the_open_order_of_ties(tmp_path):
    model = Lambda(lambda m, x: x.sign().argsort(1, descending=True))
    assert seqx.export(model, (noise(2, 90, 6),), tmp_path / "m.onnx").report.passed


def test_scatter_rejects_a_negative_index(tmp_path):
    model = Lambda(lambda m, x: x.scatter(2, torch.where(x[..., :1] > 1e9, -1, 0), 7.0))
    seqx.export(model, (x := noise(2, 9, 6),), tmp_path / "m.onnx")
    assert_close(seqx.Session(tmp_path / "m.onnx").run(x), model(x))
    with pytest.raises(seqx.SeqxError, match="out of data bounds"):
        seqx.Session(tmp_path / "m.onnx").run(x + 1e10)


def random_key(dice, size):
    """It broadcasts to [2, 3, 4], and may count through its axis."""
    if dice.random() < 0.4:
        return torch.arange(size).reshape([size] + [1] * (4 - size))
    shape = [dice.choice([1, full]) for full in (2, 3, 4)][dice.randrange(4) :]
    return torch.tensor([dice.randrange(-size, size) for _ in range(int(np.prod(shape)))]).reshape(shape)


def test_any_mix_of_keys_reads_and_writes_as_pytorch_does():
    dice = random.Random(0)
    for _ in range(150):
        x = noise(*(dice.randint(2, 4) for _ in range(dice.randint(1, 4))))
        keyed = dice.sample(range(x.dim()), dice.randint(1, x.dim()))
        keys = [random_key(dice, size) if axis in keyed else None for axis, size in enumerate(x.shape)]
        want = torch.ops.aten.index(x, keys)
        values = noise(*want.shape, 1)[(0,) * dice.randint(0, want.dim())].squeeze(-1)
        with workspace(), Sizes(2, 8).installed():
            indexing = Indexing(build.constant(x), [None if key is None else build.constant(key) for key in keys])
            torch.testing.assert_close(evaluate(indexing.read()), want)
            written = evaluate(indexing.write(build.constant(values), accumulate=True))
        torch.testing.assert_close(written, torch.ops.aten.index_put(x, keys, values, True))
