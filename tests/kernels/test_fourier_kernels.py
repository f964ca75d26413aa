"""The transforms against NumPy's in float64."""

import numpy as np
import pytest
from guard_pages import guard_pages, run_guarded
from hypothesis import given, settings
from hypothesis import strategies as st
from op_graphs import op_session
from op_references import assert_matches


def real_fft(x, window):
    spectrum = np.fft.rfft(x * window)
    return np.concatenate([spectrum.real, spectrum.imag], -1)


def inverse_real_fft(real, imag, window):
    return np.fft.irfft(real + 1j * imag, len(window), norm="forward") * window


def complex_fft(real, imag, window):
    spectrum = np.fft.fft((real + 1j * imag) * window)
    return np.concatenate([spectrum.real, spectrum.imag], -1)


TRANSFORMS = {"RealFFT": real_fft, "InverseRealFFT": inverse_real_fft, "ComplexFFT": complex_fft}


def inputs_for(name, rows, size):
    rng, width = np.random.default_rng(size), size // 2 + 1 if name == "InverseRealFFT" else size
    shapes = dict.fromkeys(["x"] if name == "RealFFT" else ["real", "imag"], (*rows, width)) | {"window": size}
    return {key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}


def check(session, name, rows, size):
    inputs = inputs_for(name, rows, size)
    expected = TRANSFORMS[name](**{key: value.astype(np.float64) for key, value in inputs.items()})
    assert_matches(session.run(None, inputs), [expected], 2e-6)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_small_size_and_some_large_ones(kernel, name):
    for size in (*range(1, 70), 128, 256, 400, 512, 960, 1024, 1144, 4099, 2**15, 100_000):
        check(kernel(name, direct=0), name, (2,), size)
    for rows in [(), (0,), (3, 1, 50)]:
        check(kernel(name, direct=0), name, rows, 400)


@pytest.mark.parametrize("form", ["function", "inline"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_definitions(name, form):
    for direct in (0, 1):
        for rows, size in [((), 1), ((2,), 2), ((2, 3), 7), ((0,), 12), ((2,), 256 if direct else 10_001)]:
            check(op_session(name, form, direct=direct), name, rows, size)


@guard_pages
@pytest.mark.parametrize("name", TRANSFORMS)
def test_no_memory_is_touched_beyond_the_tensors(kernel, name):
    for size in (1, 2, 7, 30, 33, 64):
        inputs, session = inputs_for(name, (2,), size), kernel(name, direct=0)
        for at_end in (False, True):
            expected = [TRANSFORMS[name](**inputs)]
            assert_matches(run_guarded(session, inputs, expected, at_end), expected)


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(name=st.sampled_from(list(TRANSFORMS)), size=st.integers(1, 600), spoilt=st.sampled_from([np.nan, np.inf]))
def test_a_row_does_not_depend_on_the_others(kernel, name, size, spoilt):
    inputs, session = inputs_for(name, (3,), size), kernel(name, direct=0)
    (clean,) = session.run(None, inputs)
    next(iter(inputs.values()))[1, 0] = spoilt
    (result,) = session.run(None, inputs)
    assert np.array_equal(result[::2], clean[::2]) and not np.isfinite(result[1]).all()
