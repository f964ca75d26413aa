"""DenseConv and QuantizedConv against PyTorch's convolution in float64."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from guard_pages import guard_pages, run_guarded
from hypothesis import given, settings
from hypothesis import strategies as st
from op_graphs import op_model, op_session, open_session
from op_references import assert_matches

from seqx.ops import attach_definitions

OPS = {"DenseConv": 1e-5, "QuantizedConv": 1e-4}  # with their tolerances; the second rounds its input to 16 bits
each_op = pytest.mark.parametrize("name", OPS)


def case(name, batch=2, count=17, depth=19, columns=70, taps=3, stride=2, dilation=2):
    """Laid out as docs/ops.md says. The padding holds values that must reach no result."""
    rng, padded = np.random.default_rng(0), -(-columns // 16) * 16
    x = rng.standard_normal((batch, dilation * (taps - 1) + count * stride, depth), np.float32)
    bias, scales = rng.standard_normal((2, padded), np.float32)
    codes = rng.integers(-128, 128, (padded, taps, depth + depth % 2), np.int8)
    gain = rng.uniform(0.005, 0.01, depth).astype(np.float32)
    bias[columns:] = scales[columns:] = np.nan
    weight = codes[..., :depth] * gain * scales[:, None, None]
    if name == "DenseConv":
        weights = {"weight": weight.reshape(-1, 16, taps, depth).transpose(0, 2, 3, 1).copy()}
    else:
        pairs = codes.reshape(padded // 16, 16, taps, -1, 2).transpose(0, 2, 3, 1, 4).copy()
        weights = {"gain": gain, "codes": pairs, "scales": scales}
    wide = [torch.tensor(part).double() for part in (np.pad(x, [(0, 0), (0, 1), (0, 0)]), weight[:columns])]
    y = torch.conv1d(wide[0].mT, wide[1].mT, None, stride, 0, dilation).mT.numpy()[:, :count] + bias[:columns]
    attributes = {"columns": columns, "taps": taps, "stride": stride, "dilation": dilation}
    return {"x": x, **weights, "bias": bias}, attributes, [y]


@guard_pages
@each_op
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(0, 15), *[st.integers(1, 140)] * 2, *[st.integers(1, 4)] * 3),
    at_end=st.booleans(),
)
def test_generated_shapes_between_guard_pages(level, name, sizes, at_end):
    inputs, attributes, expected = case(name, *sizes)
    session = open_session(op_model(name, **attributes), kernels=True, threads=1)
    assert_matches(run_guarded(session, inputs, expected, at_end), expected, OPS[name])


def test_the_largest_sums_do_not_overflow(level):
    inputs, attributes, _ = case("QuantizedConv", 1, 7, 1400, 16, 1, 1, 1)
    for key, value in {"x": 1, "gain": 1, "codes": -128, "scales": 1, "bias": 0}.items():
        inputs[key][...] = value
    (y,) = open_session(op_model("QuantizedConv", **attributes), kernels=True).run(None, inputs)
    np.testing.assert_allclose(y, -128 * 1400, rtol=1e-6)


@each_op
def test_a_step_depends_on_its_window_alone(name):
    inputs, attributes, expected = case(name, count=300, depth=150, stride=1, dilation=1)
    together, alone = (open_session(op_model(name, **attributes), True, threads) for threads in (3, 1))
    assert_matches(together.run(None, inputs), expected, OPS[name])
    inputs["x"][1, 100, 3] = np.nan
    (y,) = together.run(None, inputs)
    assert np.isnan(y[1, 98:101]).all() and np.isnan(y).sum() == 3 * 70
    for step in (0, 5, 97, 299):
        np.testing.assert_equal(alone.run(None, inputs | {"x": inputs["x"][1, step : step + 3]})[0][0], y[1, step])


@each_op
@pytest.mark.parametrize("sizes", [{}, {"taps": 1, "stride": 1}, {"count": 0}], ids=str)
def test_the_definition(name, sizes):
    inputs, attributes, expected = case(name, **sizes)
    assert_matches(op_session(name, "inline", **attributes).run(None, inputs), expected)
    model = op_model(name, **attributes)
    attach_definitions(model)
    onnx.checker.check_function(ir.to_proto(model).functions[0])
    assert_matches(open_session(model, kernels=False).run(None, inputs), expected)


@each_op
def test_short_inputs_and_bad_attributes_are_refused(name):
    (inputs, attributes, _), refusal = case(name), rf"seqx\.{name}: .*(has the shape|requires)"
    for key, value in [*((key, value[..., 1:]) for key, value in inputs.items()), ("x", inputs["x"][:, :2])]:
        with pytest.raises(Exception, match=refusal):
            op_session(name, "kernel", **attributes).run(None, inputs | {key: value.copy()})
    for key in attributes:
        for value in (0, -1, 2**62):
            with pytest.raises(Exception, match=refusal):
                op_session(name, "kernel", **attributes | {key: value}).run(None, inputs)


def test_an_elu_keeps_the_digits_of_small_results(kernel):
    x = np.array([*-np.logspace(-30, 3, 500), 0, 2, np.inf, -np.inf, np.nan], np.float32)
    expected = torch.nn.functional.elu(torch.tensor(x).double(), 0.5).numpy()
    for session in (kernel("Elu", alpha=0.5), op_session("Elu", "function", alpha=0.5)):
        np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, rtol=1e-6)


@guard_pages
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(sizes=st.tuples(st.integers(0, 150), st.integers(1, 150), *[st.integers(1, 4)] * 3), at_end=st.booleans())
def test_a_depthwise_convolution_and_its_definition(kernel, sizes, at_end):
    (count, channels, taps, stride, dilation), rng = sizes, np.random.default_rng(0)
    shapes = {"x": (2, dilation * (taps - 1) + count * stride, channels), "weight": (taps, channels), "bias": channels}
    inputs = {key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    steps = np.arange(count)[:, None] * stride + np.arange(taps) * dilation
    expected = [np.einsum("btkc,kc->btc", inputs["x"][:, steps].astype(float), inputs["weight"]) + inputs["bias"]]
    attributes = {"taps": taps, "stride": stride, "dilation": dilation}
    assert_matches(run_guarded(kernel("DepthwiseConv", **attributes), inputs, expected, at_end), expected)
    assert_matches(op_session("DepthwiseConv", "function", **attributes).run(None, inputs), expected)
