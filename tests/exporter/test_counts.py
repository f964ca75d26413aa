"""Sizes that depend on values. x is [batch, time, 6]."""

import pytest
import torch
from exporting import Lambda, noise
from torch.nn import functional as F

import seqx


def rewritten(x):
    y, chosen = x.clone(), x[..., 0] > 0
    y[chosen] = x[chosen].flip(1).softmax(-1)
    return y


def by_experts(x):
    rows = x.flatten(0, 1)
    total, experts = torch.zeros_like(rows), rows.topk(2).indices
    for expert in range(3):
        tokens, ranks = torch.where(experts == expert)
        total.index_add_(0, tokens, rows[tokens].sin() * (ranks[:, None] + expert))
    return total.view_as(x)


def all_of(m, x):
    ids = x[..., 0].clamp(0, 4).long().flatten()
    return (
        (x > 1).nonzero(),
        x.masked_select(x[:, :1] > 0)[1:4],
        torch.ones(len(x[x > 1])) * x[x > 1].shape[0],
        rewritten(x),
        by_experts(x),
        *torch.unique(ids, return_inverse=True, return_counts=True),
        *torch.unique_consecutive(ids[x[..., 1].flatten() > 0], return_counts=True),
        torch.unique(x[..., :2].flatten(0, 1).sign(), dim=0),
        ids.bincount(minlength=2),
        x.flatten(0, 1).repeat_interleave(ids, 0),
        F.one_hot(ids),
    )


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_each_size_follows_the_values(format, tmp_path):
    model, path = Lambda(all_of), tmp_path / "m"
    manifest = seqx.export(model, (noise(2, 9, 6),), path, format=format).manifest
    assert not manifest.streamable and (manifest.min_length, manifest.max_length, manifest.max_batch) == (1, None, None)
    assert manifest.no_stream_reason.startswith("`nonzero` at test_counts.py")
    run = seqx.Session(path).run if format == "onnx" else torch.jit.load(path)
    for x in (noise(3, 20, 6) * 2, noise(1, 1, 6), -noise(2, 4, 6).abs(), noise(2, 4, 6).abs() + 1):
        torch.testing.assert_close(tuple(map(torch.as_tensor, run(x))), model(x))


def test_a_count_that_no_output_needs_does_not_stop_streaming(tmp_path):
    model = Lambda(lambda m, x: (x[x > 0], x.exp())[1])
    assert seqx.export(model, (noise(2, 9, 6),), tmp_path / "m.onnx").manifest.streamable
