"""A state that lags behind its decay gives what the plain recurrence does, for decays and values of any size."""

import numpy as np
import pytest
from op_graphs import op_inputs
from op_references import reference

FLAGS = {"feedback": 0, "per_key": 0, "per_value": 0, "reads_past": 0}


@pytest.mark.parametrize("size", [1e-25, 1.0, 1e9, 1e33])
def test_each_step_is_accurate_at_its_own_scale(kernel, size):
    inputs = op_inputs("MatrixScan", batch=1, time=60, heads=6, groups=2, depth=7, width=100, **FLAGS)
    decays = [1, 0.999, 0.5, 1e-3, 1e-7, 1e-13, 0, -0.5, 1.1]
    chances = np.array([3, 9, 9, 5, 3, 1, 1, 1, 1])
    inputs["decay"][:] = np.random.default_rng(0).choice(decays, inputs["decay"].shape, p=chances / chances.sum())
    inputs["v"] *= np.float32(size)
    inputs["past"] *= np.float32(size)
    magnitudes = reference("MatrixScan", {key: np.abs(value) for key, value in inputs.items()}, **FLAGS)
    results = kernel("MatrixScan", **FLAGS).run(None, inputs)
    for got, want, scale in zip(results, reference("MatrixScan", inputs, **FLAGS), magnitudes, strict=True):
        assert (np.abs(got - want) <= 2e-6 * scale).all()
