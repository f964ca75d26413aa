"""Softmax attention in a quantised file."""

import numpy as np
import onnx
import torch
from exporting import in_chunks, noise
from torch import nn
from torch.nn import functional as F

import seqx


class Layer(nn.Module):
    def __init__(self, loudness):
        super().__init__()
        self.mix, self.loudness = nn.Linear(64, 192), loudness

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (4, 16)).transpose(1, 2) for part in self.mix(x).chunk(3, -1))
        y = F.scaled_dot_product_attention(q, k, v * self.loudness, is_causal=True)
        return x + y.transpose(1, 2).flatten(2) / self.loudness


def test_the_caches_that_fit_are_halved(tmp_path):
    torch.manual_seed(0)
    model, x, path = nn.Sequential(Layer(1.0), Layer(1e5)), noise(2, 300, 64), tmp_path / "m.onnx"
    manifest = seqx.export(model, (x[:, :9],), path, quantize="int8").manifest
    assert [state.dtype for state in manifest.states if state.in_place] == ["float16"] * 2 + ["float32"] * 2
    nodes = [node for node in onnx.load(path).graph.node if node.op_type.endswith("Attention")]
    assert [attribute.i for node in nodes for attribute in node.attribute if attribute.name == "rounded"] == [1, 1]
    want = model(x).detach().numpy()
    for session in (seqx.Session(path), seqx.Session(path, kernels=False)):
        for got in (session.run(x), in_chunks(session, x, [1, 1, 70])):
            assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want - x.numpy())
        stream = session.stream(2)
        stream.feed(x[:, :100])
        stream.save(tmp_path / "stream.npz")
        np.testing.assert_array_equal(session.resume(tmp_path / "stream.npz").feed(x[:, 100:]), stream.feed(x[:, 100:]))
