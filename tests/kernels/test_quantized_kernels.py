"""The quantised ops' kernels and definitions against float64."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from guard_pages import guard_pages, run_guarded
from hypothesis import given, settings
from hypothesis import strategies as st
from op_graphs import op_model, op_session, open_session
from op_references import assert_matches
from quantized_cases import BITS, LINEAR, Linear, hadamard, on_kernel, packed, whole

from seqx.ops import attach_definitions

EMBEDDING = "QuantizedEmbedding"


def embedding(bits, ids, depth=40, block=16, count=37):
    rng, ids = np.random.default_rng(0), np.array(ids, np.int64)
    codes = rng.integers(0, 2**bits, (whole(depth, block), whole(count, 16)))
    gain, scales = rng.standard_normal(depth, np.float32), rng.standard_normal(ids.shape, np.float32)
    table = (hadamard(len(codes), block) @ (codes - (2**bits - 1) / 2))[:depth, :count].T * gain
    inputs = {"ids": ids, "scales": scales, "gain": gain, "codes": packed(codes, bits)}
    return {"bits": bits, "block": block, "count": count}, inputs, [table[ids] * scales[..., None]]


@pytest.mark.parametrize("bits", BITS)
def test_every_flag_for_one_row_and_for_many(level, bits):
    for flags, rows in itertools.product(itertools.product((0, 1), repeat=3), [(), (2, 7)]):
        Linear(bits, rows, flags=flags).check()


@pytest.mark.parametrize("bits", BITS)
def test_many_tiles(level, bits):
    Linear(bits, (250,), 1000, 128, (1100, 0, 0)).check()
    Linear(bits, (0, 3)).check()


@guard_pages
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    bits=st.sampled_from(BITS),
    rows=st.integers(1, 40),
    depth=st.integers(1, 150),
    block=st.sampled_from([16, 32, 64, 128]),
    widths=st.tuples(st.integers(1, 70), st.integers(0, 40), st.integers(0, 40)),
    at_end=st.booleans(),
)
def test_generated_shapes_between_guard_pages(level, bits, rows, depth, block, widths, at_end):
    case = Linear(bits, (rows,), depth, block, widths)
    expected = case.expected(rounded=True)
    assert_matches(run_guarded(on_kernel(LINEAR, case.attributes), case.inputs, expected, at_end), expected)
    attributes, inputs, expected = embedding(bits, np.arange(-1, rows) % widths[0], depth, block, widths[0])
    assert_matches(run_guarded(on_kernel(EMBEDDING, attributes), inputs, expected, at_end), expected)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("code", [0, 255])
def test_the_largest_products_do_not_saturate(level, rows, code):
    case = Linear(8, (2 * rows,), 2048, 16, (16, 0, 0), (0, 0, 0))
    case.codes[:], case.inputs["codes"][:], case.inputs["gain"][:], case.inputs["x"][:] = code, code, 1, 0
    case.inputs["x"][::2, ::16], case.inputs["x"][1::2, ::16] = 1, -1  # every rotated input is 127, or -127
    case.check()


def test_a_row_does_not_depend_on_the_others_or_on_threads(level):
    case = Linear(4, (40,), 300, 64, (400, 50, 0), (1, 1, 0))
    x = (
        np.random.default_rng(1).standard_normal((40, 300), np.float32)
        * np.float32(np.geomspace(1e-9, 1e9, 40))[:, None]
    )
    x[3, 5], x[4, 6], x[5] = np.nan, np.inf, 0
    together = on_kernel(LINEAR, case.attributes, threads=3).run(None, case.inputs | {"x": x, "residual": x})
    session = on_kernel(LINEAR, case.attributes, threads=1)
    for index, row in enumerate(x):
        alone = session.run(None, case.inputs | {"x": row, "residual": row})
        np.testing.assert_equal(alone, [part[index] for part in together])
        assert np.isnan(alone[0]).all() if index in (3, 4) else np.isfinite(alone[0]).all()


@pytest.mark.parametrize("form", ["function", "inline"])
@pytest.mark.parametrize("bits", BITS)
def test_definitions(bits, form):
    for case in (Linear(bits, (2, 3)), Linear(bits, (0,)), Linear(bits, (), 200, 128, (17, 0, 0), (0, 0, 0))):
        assert_matches(op_session(LINEAR, form, **case.attributes).run(None, case.inputs), case.expected(rounded=False))
    attributes, inputs, expected = embedding(bits, [[0, 36, -1], [17, 5, -37]])
    assert_matches(op_session(EMBEDDING, form, **attributes).run(None, inputs), expected)
    assert_matches(on_kernel(EMBEDDING, attributes).run(None, inputs), expected)


@pytest.mark.parametrize("opset", [18, 21, 23])
def test_valid_at_later_opsets(opset):
    case = Linear(6)
    cases = {LINEAR: (case.attributes, case.inputs, case.expected(rounded=False)), EMBEDDING: embedding(6, [3, 4])}
    for name, (attributes, inputs, expected) in cases.items():
        model = op_model(name, opset, **attributes)
        for value in (*model.graph.inputs, *model.graph.outputs):
            value.shape = ir.Shape([None] * inputs.get(value.name, expected[0]).ndim)
        attach_definitions(model)
        onnx.checker.check_model(ir.to_proto(model), full_check=True)
        assert_matches(open_session(model, kernels=False).run(None, inputs), expected)


@guard_pages
def test_an_id_outside_the_table_reads_nothing():
    attributes, inputs, _ = embedding(4, [0, 0, 0, 0])
    inputs["ids"][:] = [37, -38, 2**62, -(2**63)]
    assert np.isnan(run_guarded(on_kernel(EMBEDDING, attributes), inputs, [], at_end=True)).all()


@pytest.mark.parametrize(
    "change", [{"bits": 5}, {"bits": 8}, {"block": 8}, {"block": 32}, {"first": 33}, {"second": -3}, {"third": 2**62}]
)
def test_attributes_that_disagree_with_the_codes_are_refused(change):
    case = Linear(4)
    with pytest.raises(Exception, match=r"seqx\.QuantizedLinear: .*(has the shape|requires)"):
        on_kernel(LINEAR, case.attributes | change).run(None, case.inputs)


@pytest.mark.parametrize("name", ["x", "gain", "codes", "scales", "bias", "residual"])
def test_a_short_input_is_refused(name):
    case = Linear(4)
    with pytest.raises(Exception, match=r"seqx\.QuantizedLinear: .*(has the shape|requires)"):
        on_kernel(LINEAR, case.attributes).run(None, case.inputs | {name: case.inputs[name][1:]})
