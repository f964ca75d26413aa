"""A cumsum over time, against float64 and PyTorch's own error."""

import numpy as np
import pytest
import torch
from exporting import Lambda, in_chunks, noise

import seqx


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    def exported(**options):
        path = tmp_path_factory.mktemp("sums") / "m.onnx"
        return seqx.Session(seqx.export(Lambda(lambda m, x: x.cumsum(1)), (noise(1, 9, 8),), path, **options).path)

    return exported


def assert_as_close_as_pytorch(got, x):
    exact = x.double().cumsum(1).numpy()
    assert np.abs(got - exact).max() <= 2 * np.abs(x.cumsum(1).numpy() - exact).max()


@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("options", [{}, {"stateless": True}], ids=str)
def test_a_million_steps(export, options, mean):
    x = noise(1, 1_000_000, 8) + mean
    assert_as_close_as_pytorch(export(**options).run(x.numpy()), x)


@pytest.mark.parametrize("options", [{}, {"step": True}], ids=str)
def test_one_step_at_a_time(export, options):
    x = noise(1, 20_000, 8) + 1
    assert_as_close_as_pytorch(in_chunks(export(**options), x, [1] * 19_999), x)


def test_a_mean_over_a_million_steps(tmp_path):
    seqx.export(Lambda(lambda m, x: x.mean(1)), (noise(1, 9, 3),), tmp_path / "m.onnx")
    got = seqx.Session(tmp_path / "m.onnx").run(np.full((1, 1_000_000, 3), 0.1, np.float32))
    np.testing.assert_allclose(got, 0.1, rtol=1e-6)


def test_large_integers_stay_exact_from_chunk_to_chunk(tmp_path):
    model = Lambda(lambda m, x: torch.stack([x.cumsum(1), x.cummax(1).values, x.cummin(1).values], -1))
    x = torch.tensor([[2**53 + 1, 3_000_000_000, 2**53 + 3, 2**31, -5, -(2**60) - 1]])
    seqx.export(model, (x % 50,), tmp_path / "m.onnx")
    assert in_chunks(seqx.Session(tmp_path / "m.onnx"), x, [1, 2]).tolist() == model(x).tolist()


def test_an_infinite_total_stays_infinite(export):
    x = torch.ones(1, 6, 8)
    x[0, 1, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    np.testing.assert_equal(in_chunks(export(), x, [1, 1, 2]), x.cumsum(1).numpy())
