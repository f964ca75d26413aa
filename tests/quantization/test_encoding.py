"""The rounding of one matrix, judged by the error of its products on the kernel."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from op_graphs import op_model, open_session

from seqx.quantization.encoding import Moments, encode, in_panels

# The error of a uniform quantiser on normal values is 0.107, 0.032 and 0.009, and rounding the input adds 0.008.
MOST_ERROR = {4: 0.115, 6: 0.036, 8: 0.013}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def moments(x, full):
    return Moments(x.T @ x / len(x) if full else (x * x).mean(0), len(x))


def product(x, encoded):
    width = len(encoded.scales)
    flags = dict.fromkeys(["second", "third", "normalize", "biased", "added"], 0)
    model = op_model("QuantizedLinear", bits=encoded.bits, block=encoded.block, first=width, epsilon=0.0, **flags)
    weights = {"gain": encoded.gain, "codes": encoded.packed([width]), "scales": in_panels(encoded.scales, [width])}
    inputs = {"x": x, "residual": x, "bias": np.zeros(1, np.float32)}
    return open_session(model, kernels=True, threads=1).run(None, inputs | weights)[0]


def error(x, matrix, encoded):
    return np.linalg.norm(product(x, encoded) - x @ matrix) / np.linalg.norm(x @ matrix)


@pytest.mark.parametrize("bits", MOST_ERROR)
@pytest.mark.parametrize("outlier", ["none", "input", "weights", "input with small weights"])
def test_a_channel_100_times_the_rest_costs_the_others_nothing(bits, outlier):
    x, matrix = normal(0, 1024, 256), normal(1, 256, 64)
    x[:, 7] *= 100 if outlier.startswith("input") else 1
    matrix[7] *= {"weights": 100, "input with small weights": 0.01}.get(outlier, 1)
    encoded = encode(matrix, bits, moments(x[:512], full=False), looked_up=False)
    x = x[512:]
    others = np.delete(x, 7, 1) @ np.delete(matrix, 7, 0)
    # An outlier that the other side does not cancel is shared out: as if 100 of the 256 channels were added.
    allowed = MOST_ERROR[bits] * (1.45 if outlier in ("input", "weights") else 1)
    assert np.linalg.norm(product(x, encoded) - x @ matrix) < allowed * np.linalg.norm(others)


def test_an_outlier_that_calibration_never_saw_is_spread_by_the_rotation():
    x, matrix = normal(0, 64, 256), normal(1, 256, 64)
    encoded = encode(matrix, 8, moments(x, full=False), looked_up=False)
    x[np.arange(64), np.arange(64)] = 100
    # With one scale for the row and no rotation, the input's rounding alone would give 0.035.
    assert error(x, matrix, encoded) < 0.014


def test_errors_cancel_where_the_inputs_are_correlated():
    x = normal(0, 2048, 24) @ normal(1, 24, 128) + 0.5 * normal(2, 2048, 128)
    matrix = normal(3, 128, 64)
    plain, compensated = (
        error(x[1024:], matrix, encode(matrix, 4, moments(x[:1024], f), False)) for f in (False, True)
    )
    assert compensated < 0.5 * plain


def test_chance_correlations_are_not_fitted():
    x, matrix = normal(0, 2048, 256), normal(1, 256, 256)
    plain, compensated = (error(x[512:], matrix, encode(matrix, 4, moments(x[:512], f), False)) for f in (False, True))
    assert compensated < 1.01 * plain


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([4, 6, 8]), st.integers(8, 200), st.integers(8, 40), st.integers(-15, 15), st.booleans())
def test_any_size_and_scale_with_silent_channels_and_empty_columns(bits, depth, columns, power, full):
    x, matrix = normal(0, 400, depth), normal(1, depth, columns) * np.float32(10.0**power)
    x[:200, 1], matrix[2], matrix[:, 3] = 0, 0, 0
    encoded = encode(matrix, bits, moments(x[:200], full), looked_up=False)
    exact = x.astype(np.float64) @ matrix
    for got in (product(x, encoded), x @ encoded.decoded()):
        assert np.linalg.norm(got - exact) < 2 * MOST_ERROR[bits] * np.linalg.norm(exact)
        assert not got[:, 3].any()
