"""Scans and attention as a quantised file runs them without the kernels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from op_graphs import op_inputs
from op_references import assert_matches, reference
from softmax_cases import PLAIN, op_name, softmax_inputs, softmax_reference
from stock_graphs import run_stock, stock_form

from seqx.runtime.graph_edits import ORT_VERSION

CACHED = PLAIN | {"causal": 1, "cached": 1}
SCAN_INPUTS = "x", "dt", "B", "C", "gate", "past"

needs_linear_attention = pytest.mark.skipif(ORT_VERSION < (1, 32), reason="ONNX Runtime lacks LinearAttention")


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    changes=st.fixed_dictionaries(
        {
            "groups": st.sampled_from([1, 2, 6]),
            "normalize": st.integers(0, 1),
            "turned": st.sampled_from([0, 8, 20]),
            "interleaved": st.integers(0, 1),
            "cache_type": st.sampled_from([1, 10]),
        }
    ),
    starts=st.lists(st.integers(0, 20), min_size=1, max_size=3),
    queries=st.integers(1, 9),
    opset=st.sampled_from([17, 18]),
)
def test_attention_over_a_cache(changes, starts, queries, opset):
    chosen = CACHED | changes
    inputs = softmax_inputs(chosen, len(starts), queries, starts=starts, capacity=32)
    got = run_stock(op_name(chosen), chosen, inputs, list(inputs), opset=opset)
    # A key may round to the other of two neighbouring halves.
    assert_matches(got, softmax_reference(inputs, chosen), 1e-5 if chosen["cache_type"] == 1 else 2e-3)


@pytest.mark.parametrize("change", ["causal", "cached", "window", "capped", "biased", "sunk", "guarded"])
def test_other_attention_keeps_its_definition(change):
    chosen = CACHED | {change: 1 - CACHED[change]}
    inputs = softmax_inputs(chosen, 1, 1)
    (entry,) = stock_form("SoftmaxAttention", chosen, inputs, list(inputs)).entries
    assert set(entry.needs) == set(inputs)


@needs_linear_attention
@pytest.mark.parametrize(("softplus", "gated", "groups"), [(1, 1, 1), (0, 0, 2), (1, 0, 6)])
def test_a_multi_head_scan_in_any_chunks(softplus, gated, groups):
    flags = {"softplus": softplus, "gated": gated}
    inputs = op_inputs("MultiHeadScan", batch=2, time=70, heads=6, groups=groups, width=20, states=24, **flags)
    y, present = run_stock("MultiHeadScan", flags, inputs, SCAN_INPUTS)
    assert_matches([y, present], reference("MultiHeadScan", inputs, **flags))
    state = inputs["past"][1:]
    for steps in (slice(1), slice(1, 4), slice(4, 70)):
        chunk = inputs | {name: inputs[name][1:, steps] for name in SCAN_INPUTS} | {"past": state}
        part, state = run_stock("MultiHeadScan", flags, chunk, SCAN_INPUTS)
        np.testing.assert_array_equal(part, y[1:, steps])


@needs_linear_attention
def test_the_step_size_is_close_to_softplus_at_every_size():
    """From an empty state, with every other factor 1, the output is the step size."""
    dt = np.float32([*np.linspace(-60, 60, 1201), 1e30, np.nan])
    flags = {"softplus": 1, "gated": 0}
    inputs = op_inputs("MultiHeadScan", batch=dt.size, time=1, heads=1, groups=1, width=1, states=1, **flags)
    inputs = {name: np.full_like(value, name in ("x", "B", "C")) for name, value in inputs.items()}
    y, _ = run_stock("MultiHeadScan", flags, inputs | {"dt": dt[:, None, None]}, SCAN_INPUTS)
    np.testing.assert_allclose(y.ravel(), np.logaddexp(0, np.float64(dt)), rtol=3e-6)
