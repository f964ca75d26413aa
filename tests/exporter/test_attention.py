"""Geometric attention: seqx's own, and hand-written versions with their usual faults."""

import numpy as np
import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, in_chunks, noise, op_types
from torch import nn

import seqx
from seqx.models import GeometricLM, HybridLM, geometric_attention

HEADS = 3


def in_order(logits, normalize=True):
    p = logits.sigmoid()
    passed = torch.log(1 - p + 1e-10).cumsum(-1)
    weights = (p + 1e-10) * nn.functional.pad(passed, (1, -1)).exp()
    return nn.functional.normalize(weights, p=1, dim=-1) if normalize else weights


def key_by_key(logits, normalize=True):
    p, weights = logits.sigmoid(), torch.zeros_like(logits)
    for i in range(logits.shape[-2]):
        for j in range(logits.shape[-1]):
            if i != j:
                weights[..., i, j] = p[..., i, j] * (1 - p[..., i, min(i, j) + 1 : max(i, j)]).prod(-1)
    return nn.functional.normalize(weights, p=1, dim=-1) if normalize else weights


def windowed(logits, normalize=True):
    return in_order(logits, normalize) * (torch.arange(logits.shape[-1]) < 40)


def my_geometric_attention(x, *, seq_start=None, weighting=None, hide=lambda offsets: offsets == 0):
    q, k, v = x.permute(2, 0, 3, 1, 4)
    places = torch.arange(x.shape[1])
    logits = (q @ k.mT / 2).masked_fill(hide(places - places[:, None]), -torch.inf)
    if seq_start is not None:  # broadcast over heads, not rows
        logits = logits.masked_fill(places < seq_start[None, :, None, None], -torch.inf)
    return ((weighting() if weighting else in_order)(logits) @ v).transpose(1, 2)


def packed(batch, length):
    return noise(batch, length, 3, HEADS, 4)


def attention(**options):
    return Lambda(lambda m, x: my_geometric_attention(x, **options))


@pytest.mark.parametrize("weighting", [lambda: in_order, lambda: key_by_key], ids=["cumsum", "loops"])
def test_hand_written_attention_is_fused(weighting, tmp_path):
    manifest = export_and_compare(attention(weighting=weighting), packed(2, 30), tmp_path / "m.onnx", streams=False)
    assert manifest.fused == ("model: GeometricAttention",)
    assert "not causal" in manifest.no_stream_reason


@pytest.mark.parametrize(
    "hide",
    [
        lambda offsets: offsets >= 0,
        lambda offsets: torch.ones_like(offsets, dtype=torch.bool).triu(1) | torch.eye(len(offsets), dtype=torch.bool),
        lambda offsets: torch.ones(offsets.shape).tril(-1) == 0,
    ],
)
def test_causal_mask_streams_and_its_empty_row_is_zero(hide, tmp_path):
    model, x = attention(hide=hide), packed(2, 50)
    manifest = seqx.export(model, (x[:, :9],), tmp_path / "m.onnx").manifest
    want = model(x)
    assert want[:, 0].abs().max() > 0.01  # the original leaks the future here
    want[:, 0] = 0
    assert_close(in_chunks(seqx.Session(tmp_path / "m.onnx"), x, [1, 1, 20]), want)
    assert any("zeros" in note for note in manifest.notes)
    assert seqx.check(tmp_path / "m.onnx", model, quick=True).passed


@pytest.mark.parametrize(
    ("hide", "streams"), [(lambda ahead: ahead > 0, True), (lambda ahead: ahead.abs() > 30, False)]
)
def test_other_masks_fuse_the_weighting_alone(hide, streams, tmp_path):
    manifest = export_and_compare(attention(hide=hide), packed(2, 60), tmp_path / "m.onnx", streams)
    assert manifest.fused == ("model: GeometricWeights",)


def test_edit_beyond_the_probe_is_followed(tmp_path):
    export_and_compare(attention(weighting=lambda: windowed), packed(2, 60) / 8 - 1, tmp_path / "m.onnx", streams=False)
    assert "GeometricAttention" not in op_types(tmp_path / "m.onnx")


class Padded(nn.Module):
    def forward(self, x, seq_start):
        return my_geometric_attention(x, seq_start=seq_start)


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_seq_start_means_each_row_alone(format, tmp_path):
    x, start, path = packed(4, 12), torch.tensor([0, 3, 11, 12]), tmp_path / "m"
    manifest = seqx.export(Padded(), (x, start), path, format=format).manifest
    want = torch.cat([Padded()(x[row, None], start[row, None]) for row in range(4)])
    want[2, 11] = want[3] = 0
    run = seqx.Session(path).run if format == "onnx" else torch.jit.load(path)
    assert_close(np.asarray(run(x, start)), want)
    assert manifest.fused == ("model: GeometricAttention",)
    assert manifest.max_length is None
    assert sum("seq_start" in note for note in manifest.notes) == 1
    assert seqx.check(path, Padded(), quick=True).passed


def test_queries_from_a_table(tmp_path):
    def forward(m, x):
        return geometric_attention(m.queries.expand(len(x), -1, -1, -1), x[:, :, 1], x[:, :, 2], order="nearest")

    model, x = Lambda(forward, queries=noise(1, 5, HEADS, 4)), packed(2, 40)
    seqx.export(model, (x[:, :9],), tmp_path / "m.onnx")
    assert_close(seqx.Session(tmp_path / "m.onnx").run(x.numpy()), model(x))


MODELS = {
    "learned": lambda: GeometricLM(50, 32, 2, positions="learned", max_length=90),
    "rotary": lambda: GeometricLM(50, 32, 2, positions="rotary", order="nearest", directional=True, normalize=True),
    "hybrid": lambda: HybridLM(50, 32, 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_language_models_stream(name, tmp_path):
    torch.manual_seed(0)
    model, x = MODELS[name](), torch.randint(50, (2, 80))
    export_and_compare(model, x, tmp_path / "m.onnx")
    assert seqx.export(model, (x,), tmp_path / "m.pt", format="torchscript").manifest.streamable


@pytest.mark.parametrize("name", MODELS)
def test_step_graph_has_a_maximum_context(name, tmp_path):
    torch.manual_seed(0)
    model, x = MODELS[name](), torch.randint(50, (1, 24))
    export_and_compare(model, x, tmp_path / "m.onnx", step=True, max_length=24)
    assert not {"GeometricAttention", "Scan", "If", "Shape"} & set(op_types(tmp_path / "m.onnx"))
    stream = seqx.Session(tmp_path / "m.onnx").stream()
    stream.feed(x.numpy())
    with pytest.raises(seqx.SeqxError, match="24"):
        stream.feed(x[:, :1].numpy())


def test_step_graph_needs_a_maximum_context(tmp_path):
    with pytest.raises(seqx.InputError, match="--max-length"):
        seqx.export(MODELS["hybrid"](), (torch.zeros(1, 8, dtype=torch.int64),), tmp_path / "m.onnx", step=True)
