"""A weighting that ends in `nan_to_num` is still fused, and gives what it gives on logits that are not finite."""

import itertools
import math

import numpy as np
import pytest
import torch
from exporting import Lambda, in_chunks, noise
from torch.nn import functional as F

import seqx


def guarded(logits, normalize=True):
    p = logits.sigmoid()
    weights = p * F.pad((1 - p).cumprod(-1), (1, -1), value=1.0)
    return (F.normalize(weights, p=1, dim=-1) if normalize else weights).nan_to_num(0.0)


def attend(x, causal, normalize):
    q, k, v = x.permute(2, 0, 3, 1, 4)
    hidden = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu() if causal else torch.eye(x.shape[1]) > 0
    return (guarded((q @ k.mT).masked_fill(hidden, -math.inf), normalize) @ v).transpose(1, 2)


def same(got, want):
    np.testing.assert_allclose(got, want.numpy(), atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
def test_attention(causal, normalize, tmp_path):
    model, path = Lambda(lambda m, x: attend(x, causal, normalize)), tmp_path / "m.onnx"
    manifest = seqx.export(model, (noise(2, 9, 3, 2, 4),), path).manifest
    assert manifest.fused == ("model: GeometricAttention",) and manifest.streamable == causal
    # Each row has one fault: in a query, a key, a value, or a key and a value.
    x = noise(6, 300, 3, 2, 4)
    for row, (part, value) in enumerate([(0, math.nan), (1, math.nan), (1, math.inf), (2, math.nan)]):
        x[row, 280, part, 0, 1] = value
    x[4, 280, 1:, 0, 1] = x[5, 3, 1, 1, 0] = math.nan
    want = model(x)
    if causal:  # PyTorch lets a NaN value reach earlier steps
        want[:, :280] = model(x[:, :280])
    assert want[[0, 1, 2, 5]].isfinite().all() and want[3].isnan().any()
    for kernels in (True, False):
        session = seqx.Session(path, kernels=kernels)
        same(session.run(x.numpy()), want)
        if causal:
            same(in_chunks(session, x, [2, 279, 1, 1]), want)


def test_infinities_that_cancel_are_followed_or_rejected(tmp_path):
    x = noise(1, 9, 3, 2, 4)
    odd = x.clone()
    odd[0, 4, 1, 0, :2] = math.inf
    for normalize in (True, False):
        model = Lambda(lambda m, x, normalize=normalize: attend(x, False, normalize))
        session = seqx.Session(seqx.export(model, (x,), tmp_path / "m.onnx").path)
        if normalize:
            same(session.run(odd.numpy()), model(odd))
        else:
            with pytest.raises(seqx.SeqxError, match="makes a logit NaN"):
                session.run(odd.numpy())


@pytest.mark.parametrize("normalize", [False, True])
def test_weights_alone(normalize, tmp_path):
    model = Lambda(lambda m, x: guarded(x.unsqueeze(1), normalize))
    result = seqx.export(model, (noise(2, 9, 150),), tmp_path / "m.onnx")
    assert result.manifest.fused == ("model: GeometricWeights",)
    x = 4 * noise(1, 9, 150)
    for row, (key, value) in enumerate(itertools.product((0, 3, 149), (math.nan, math.inf, -math.inf))):
        x[0, row, key] = value
    for kernels in (True, False):
        same(seqx.Session(result.path, kernels=kernels).run(x.numpy()), model(x))
