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


def test_an_infinite_total_stays_infinite(export):
    x = torch.ones(1, 6, 8)
    x[0, 1, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    np.testing.assert_equal(in_chunks(export(), x, [1, 1, 2]), x.cumsum(1).numpy())
