"""Gate against float64, and QuantizedGatedLinear against the two kernels that it joins."""

import numpy as np
import pytest
from guard_pages import guard_pages, run_guarded
from hypothesis import given, settings
from hypothesis import strategies as st
from op_graphs import op_session
from op_references import assert_matches
from quantized_cases import BITS, LINEAR, Linear, on_kernel

GATE, JOINED = "Gate", "QuantizedGatedLinear"
KINDS = [
    (0, 0, 1),
    *((activation, gating, normed) for activation in range(3) for gating in (1, 2) for normed in (0, 1)),
]


def gate_case(kind, rows, groups, group):
    (activation, gating, normed), rng = kind, np.random.default_rng(0)
    x, gate = 3 * rng.standard_normal((2, *rows, groups * group), np.float32)
    weight = rng.standard_normal(groups * group if normed else 1, np.float32)
    attributes = {"activation": activation, "gating": gating, "group": group * normed, "epsilon": 0.25}
    return attributes, {"x": x, "gate": gate, "weight": weight}


def gated(x, gate, weight, activation, gating, group, epsilon):
    x, gate = np.float64(x), np.float64(gate)
    with np.errstate(all="ignore"):
        factor = [gate, gate / (1 + np.exp(-gate)), 1 / (1 + np.exp(-gate))][activation]
        y = x * factor if gating == 1 else x
        if group:
            power = np.square(y).reshape(*y.shape[:-1], y.shape[-1] // group, group).mean(-1)
            y = y / np.sqrt(power + epsilon).repeat(group, -1) * weight
        return [y * factor if gating == 2 else y]


def joined_case(kind, bits, rows, groups, group, columns, flags):
    attributes, inputs = gate_case(kind, rows, groups, group)
    linear = Linear(bits, rows, groups * group, 16, (columns, 0, 0), (0, *flags))
    kept = {key: linear.attributes[key] for key in ("bits", "block", "biased", "added")}
    linear.inputs["x"] = np.float32(gated(**inputs, **attributes)[0])
    return linear, attributes, inputs, attributes | kept | {"columns": columns}


@guard_pages
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from(KINDS),
    bits=st.sampled_from(BITS),
    rows=st.integers(1, 40),
    groups=st.integers(1, 3),
    group=st.integers(1, 90),
    columns=st.integers(1, 70),
    flags=st.tuples(st.integers(0, 1), st.integers(0, 1)),
    at_end=st.booleans(),
)
def test_generated_shapes_between_guard_pages(level, kind, bits, rows, groups, group, columns, flags, at_end):
    linear, attributes, inputs, joined = joined_case(kind, bits, (rows,), groups, group, columns, flags)
    expected = gated(**inputs, **attributes)
    (x,) = run_guarded(on_kernel(GATE, attributes), inputs, expected, at_end)
    assert_matches([x], expected)
    apart = on_kernel(LINEAR, linear.attributes).run(None, linear.inputs | {"x": x})[:1]
    np.testing.assert_equal(list(run_guarded(on_kernel(JOINED, joined), linear.inputs | inputs, apart, at_end)), apart)


@pytest.mark.parametrize("kind", KINDS)
def test_special_values_and_sizes_on_the_kernel_and_the_definition(kind):
    for rows in ((0,), (), (2, 200)):
        attributes, inputs = gate_case(kind, rows, 2, 50)
        if len(rows) == 2:
            inputs["gate"][0, :5, 0], inputs["x"][1, :2, 70] = [np.nan, np.inf, -np.inf, 200, -200], [np.nan, np.inf]
        for form in ("kernel", "function"):
            assert_matches(op_session(GATE, form, **attributes).run(None, inputs), gated(**inputs, **attributes))


@pytest.mark.parametrize("form", ["function", "inline"])
def test_the_joined_definition(form):
    linear, _, inputs, joined = joined_case((1, 2, 1), 4, (2, 3), 2, 20, 21, (1, 1))
    got = op_session(JOINED, form, **joined).run(None, linear.inputs | inputs)
    assert_matches(got, linear.expected(rounded=False)[:1])


@pytest.mark.parametrize("change", [{"group": 7}, {"group": -5}, {"group": 0}, {"gating": 3}, {"activation": -1}])
def test_attributes_that_do_not_fit_are_refused(change):
    attributes, inputs = gate_case((1, 1, 1), (3,), 2, 5)
    with pytest.raises(Exception, match=r"seqx\.Gate: .*(has the shape|requires)"):
        on_kernel(GATE, attributes | change).run(None, inputs)
