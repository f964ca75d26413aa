"""Quantised products on ONNX Runtime's own ops."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from quantized_cases import BITS, LINEAR, Linear, hadamard
from stock_graphs import loaded, run_stock, stock_form

import seqx
from seqx.runtime.generation import GenerationSession
from seqx.runtime.model_file import read_model_file
from seqx.runtime.stock.rewriting import stock_graph

VARYING = "x", "residual"


def run(case, **options):
    return run_stock(LINEAR, case.attributes, case.inputs, VARYING, **options)


def distance(got, want):
    return np.linalg.norm(np.concatenate(got, -1) - np.concatenate(want, -1))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    bits=st.sampled_from(BITS),
    rows=st.sampled_from([(30,), (3, 10), (2, 3, 5)]),
    depth=st.integers(8, 300),
    block=st.sampled_from([16, 32, 64, 128]),
    widths=st.sampled_from([(21, 3, 40), (32, 0, 0), (17, 16, 0)]),
    flags=st.tuples(*[st.integers(0, 1)] * 3),
    opset=st.sampled_from([17, 18, 21]),
)
def test_a_product_is_as_close_as_the_kernels(bits, rows, depth, block, widths, flags, opset):
    case = Linear(bits, rows, depth, block, widths, flags)
    got, exact = run(case, opset=opset), case.expected(rounded=False)
    assert [part.shape for part in got] == [part.shape for part in exact]
    assert distance(got, exact) < 1.2 * distance(case.expected(rounded=True), exact)
    for signed, unsigned in zip(got, run(case, opset=opset, signed=False), strict=True):
        np.testing.assert_array_equal(signed, unsigned)


@pytest.mark.parametrize("bits", BITS)
def test_each_row_stands_alone(bits):
    case = Linear(bits, (7,), 200, 64, (48, 0, 0), (0, 0, 0))
    clean, x = run(case)[0], case.inputs["x"]
    x[1, 70], x[2, 3], x[3], x[4] = np.nan, np.inf, 0, x[4] * 2.0**60
    got = run(case)[0]
    assert not np.isfinite(got[1:3]).any() and not got[3].any()
    np.testing.assert_array_equal(got[4], clean[4] * 2.0**60)
    np.testing.assert_array_equal(got[[0, 5, 6]], clean[[0, 5, 6]])


@pytest.mark.parametrize("rows", [(0, 3), (2, 0)])
def test_no_rows(rows):
    assert [part.shape for part in run(Linear(8, rows))] == [(*rows, 21), (*rows, 3), (*rows, 40)]


@pytest.mark.parametrize("bits", BITS)
def test_an_embedding(bits):
    case, ids = Linear(bits, depth=40, block=32, widths=(21, 0, 0)), np.array([[0, 20, -1], [16, 3, 3]])
    inputs = case.inputs | {"ids": ids, "scales": np.float32(ids + 2)}
    (got,) = run_stock("QuantizedEmbedding", {"bits": bits, "block": 32, "count": 21}, inputs, ("ids", "scales"))
    rows = (case.codes.T[:21][ids] - (2**bits - 1) / 2) @ hadamard(64, 32)
    np.testing.assert_allclose(got, rows[..., :40] * inputs["gain"] * inputs["scales"][..., None], rtol=1e-6)


def test_a_session_does_not_keep_the_arrays_that_it_was_handed():
    case = Linear(8, depth=512, widths=(256, 0, 0))
    form = stock_form(LINEAR, case.attributes, case.inputs, VARYING)
    session, (weight,) = loaded(form), form.weights.values()
    weight[...] = 0
    np.testing.assert_array_equal(session.run(None, {name: case.inputs[name] for name in VARYING})[0], run(case)[0])


def test_a_file_keeps_a_byte_for_each_weight_and_generates(quantized, corpus):
    path = quantized("int8").path
    graph = onnx.load_from_string(stock_graph(read_model_file(path)).whole()).graph
    assert not any(node.op_type.startswith("Quantized") for node in graph.node)
    assert sum(node.op_type == "MatMulIntegerToFloat" for node in graph.node) == 2 * 7 + 1
    ids = corpus.ids[None, :20].numpy()
    last = GenerationSession(path, kernels=False)
    assert last.engine.stock
    np.testing.assert_array_equal(last.run(ids), seqx.Session(path, kernels=False).run(ids)[:, -1:])
