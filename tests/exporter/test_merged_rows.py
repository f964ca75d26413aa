"""Models that merge the batch with another axis. Each row's state must stay its own."""

import numpy as np
import pytest
import torch
from exporting import Lambda, assert_close, noise

import seqx


def recur(z):
    h, ys = z[:, 0].cos(), []
    for z_t in z.unbind(1):
        h = torch.sin(h) + z_t
        ys.append(h)
    return torch.stack(ys, 1)


def batch_outside(m, x):
    return recur(x.mT.flatten(0, 1)).unflatten(0, (-1, 4)).mT


def batch_inside(m, x):
    return recur(x.permute(2, 0, 1).flatten(0, 1)).unflatten(0, (4, -1)).permute(1, 2, 0)


def batch_between(m, x):
    z = x.unflatten(2, (2, 2)).permute(2, 0, 3, 1).flatten(0, 2)
    return z.cumsum(1).unflatten(0, (2, -1, 2)).permute(1, 3, 0, 2).flatten(2)


def heads_joined_on_the_batch(m, x):
    return torch.cat(recur(torch.cat(x.split(2, 2), 0)).unflatten(0, (2, -1)).unbind(0), 2)


def part_of_a_join(m, x):
    return recur(torch.cat([x, x.sin(), x.cos()], 0).tanh()[: 2 * len(x)])[len(x) :]


@pytest.mark.parametrize(
    "function", [batch_outside, batch_inside, batch_between, heads_joined_on_the_batch, part_of_a_join]
)
def test_rows_can_be_reordered_and_reset(function, tmp_path):
    model, x, order = Lambda(function), noise(3, 12, 4), [2, 0, 1]
    seqx.export(model, (x,), tmp_path / "m.onnx")
    stream = seqx.Session(tmp_path / "m.onnx").stream(3)
    stream.feed(x[:, :5])
    stream = stream.fork(order)
    stream.reset(0)
    assert_close(stream.feed(x[order, 5:]), np.concatenate([model(x[2:, 5:]), model(x[:2])[:, 5:]]))


def test_axis_merged_both_ways_has_no_state(tmp_path):
    model = Lambda(lambda m, x: batch_outside(m, x) + batch_inside(m, x))
    manifest = seqx.export(model, (noise(3, 12, 4),), tmp_path / "m.onnx").manifest
    assert "cannot tell the rows" in manifest.no_stream_reason


def reshaped_across_rows(m, x):
    z = x.mT.reshape(4, len(x), -1).permute(1, 2, 0)
    return recur(z).permute(2, 0, 1).reshape(len(x), 4, -1).mT


def test_axis_that_only_has_the_size_of_the_batch_has_no_state(tmp_path):
    manifest = seqx.export(Lambda(reshaped_across_rows), (noise(3, 12, 4),), tmp_path / "m.onnx").manifest
    assert "cannot tell the rows" in manifest.no_stream_reason
