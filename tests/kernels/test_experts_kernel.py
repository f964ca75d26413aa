"""QuantizedExperts against each expert's own product in float64."""

import numpy as np
import pytest
from guard_pages import guard_pages, run_guarded
from hypothesis import example, given, settings
from hypothesis import strategies as st
from op_graphs import op_session
from op_references import assert_matches
from quantized_cases import BITS, Linear, on_kernel, packed

NAME = "QuantizedExperts"


def experts(bits, rows, count, depth, columns, rounded):
    """Some ids name no expert, and those rows give zeros."""
    rng = np.random.default_rng(1)
    ids, parts = rng.integers(-1, count + 1, rows), [Linear(bits, rows, depth, 16, (columns, 0, 0), (0, 0, 0))]
    parts += [Linear(bits, rows, depth, 16, (columns, 0, 0), (0, 0, 0)) for _ in range(count - 1)]
    expected = np.zeros((*rows, columns))
    for expert, part in enumerate(parts):
        part.codes = rng.permuted(part.codes)
        part.inputs |= {key: rng.permuted(part.inputs[key]) for key in ("gain", "scales")}
        part.inputs["codes"] = packed(part.codes, bits)
        expected[ids == expert] = part.expected(rounded)[0][ids == expert]
    stacks = {key: np.stack([part.inputs[key] for part in parts]) for key in ("gain", "codes", "scales")}
    inputs = {"x": parts[0].inputs["x"], "ids": ids} | stacks
    return {"bits": bits, "block": 16, "columns": columns}, inputs, [expected]


@guard_pages
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@example(bits=8, rows=500, count=2, depth=40, columns=150, at_end=True)
@given(
    bits=st.sampled_from(BITS),
    rows=st.integers(1, 30),
    count=st.integers(1, 9),
    depth=st.integers(1, 80),
    columns=st.integers(1, 170),
    at_end=st.booleans(),
)
def test_generated_shapes_between_guard_pages(level, bits, rows, count, depth, columns, at_end):
    attributes, inputs, expected = experts(bits, (rows,), count, depth, columns, rounded=True)
    assert_matches(run_guarded(on_kernel(NAME, attributes), inputs, expected, at_end), expected)


@pytest.mark.parametrize("form", ["function", "inline"])
@pytest.mark.parametrize("rows", [(2, 7), (0,)])
def test_the_definition(form, rows):
    attributes, inputs, expected = experts(4, rows, 3, 40, 21, rounded=False)
    assert_matches(op_session(NAME, form, **attributes).run(None, inputs), expected)


@pytest.mark.parametrize("name", ["ids", "gain", "codes", "scales"])
def test_a_short_input_is_refused(name):
    attributes, inputs, _ = experts(8, (5,), 3, 40, 21, rounded=True)
    with pytest.raises(Exception, match=r"seqx\.QuantizedExperts: .*(has the shape|requires)"):
        on_kernel(NAME, attributes).run(None, inputs | {name: inputs[name][1:]})
