"""Helpers for tests that export a model and compare the file with it."""

import numpy as np
import onnx
import torch

import seqx


class Lambda(torch.nn.Module):
    """A module whose forward is `function(self, x)`, with the given modules and parameters as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, torch.nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, x):
        return self.function(self, x)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def assert_close(got, want, tolerance=1e-4):
    want = want.detach().numpy() if torch.is_tensor(want) else want
    assert got.shape == want.shape
    assert np.abs(got.astype(np.float64) - want).max() <= tolerance * max(np.abs(want).max(), 1e-6)


def in_chunks(session, x, sizes):
    stream = session.stream(batch=len(x))
    parts = [stream.feed(chunk) for chunk in np.split(x.numpy(), np.cumsum(sizes), axis=1)]
    if not session.manifest.hop:
        return np.concatenate(parts, axis=1)
    return np.concatenate([*parts, stream.flush()], axis=session.manifest.outputs[0].shape.index("time"))


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def export_and_compare(model, x, path, streams=True, tolerance=1e-4, **options):
    """Export on the first few steps of x; then compare on all of it, in one pass and in uneven chunks.

    `streams` says whether it does so step for step. Any other may have a hop.
    """
    result = seqx.export(model, (x[:, :9],), path, **options)
    session = seqx.Session(path)
    with torch.no_grad():
        want = model.eval()(x)
    assert_close(session.run(x.numpy()), want, tolerance)
    assert (session.streamable and not session.manifest.hop) == streams, result.manifest.no_stream_reason
    if session.manifest.hop or (streams and want.shape[1] == x.shape[1]):
        assert_close(in_chunks(session, x, [1, 1, 2, 1, 17]), want, tolerance)
    return result.manifest
