"""Experts are quantised like other layers, and their router is not."""

import numpy as np
import onnx
import pytest
import torch
from expert_models import Mixture
from exporting import in_chunks, noise, op_types

import seqx

X = noise(2, 24, 64)


def with_a_rare_expert(m, x):
    """Only an input far beyond any in calibration reaches the last expert."""
    scores = m.router(x) + torch.where(x[..., :1] > 8, 50, -50) * (torch.arange(m.count) == m.count - 1)
    scores, ids = scores.topk(m.top)
    hidden = torch.einsum("btd,btkdh->btkh", x, m.up[ids]).relu()
    return (torch.einsum("btkh,btkhd->btkd", hidden, m.down[ids]) * scores.softmax(-1)[..., None]).sum(2)


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize(("mode", "step", "most"), [("int8", False, 0.02), ("int4", False, 0.15), ("int8", True, 0.02)])
def test_the_experts_are_packed_and_the_router_is_kept(mode, step, most, tmp_path):
    model = Mixture(with_a_rare_expert, count=6, width=64, hidden=96).eval()
    seqx.export(model, (X,), source := tmp_path / "float.onnx", step=step, batch=2)
    seqx.quantize(source, path := tmp_path / "small.onnx", mode, budget=most)
    weights = {tuple(w.dims): w.data_type for w in onnx.load(path).graph.initializer if np.prod(w.dims) > 300}
    assert weights[64, 6] == onnx.TensorProto.FLOAT
    assert (6, 64, 96) not in weights and (6, 96, 64) not in weights
    assert sum(kind == onnx.TensorProto.UINT8 and shape[0] == 6 for shape, kind in weights.items()) == 2
    assert op_types(path).count("QuantizedExperts") == (0 if step else 2)
    assert not {"Loop", "Unique"} & set(op_types(path))
    rare = torch.cat([torch.full_like(X[..., :1], 9), X[..., 1:]], -1)
    for kernels in (False,) if step else (True, False):
        session = seqx.Session(path, kernels=kernels)
        assert session.kernels == kernels
        for x in (X, rare):
            got = in_chunks(session, x, [1] * 23 if step else [1, 5])
            assert 0 < relative_error(got - x.numpy(), (model(x) - x).detach().numpy()) < 2 * most
