"""The LSTM and GRU ops against PyTorch's own layers in float64."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from guard_pages import guard_pages, run_guarded
from hypothesis import given, settings
from hypothesis import strategies as st
from op_graphs import op_model, op_session, open_session, run_in_place
from op_references import assert_matches

from seqx.ops import attach_definitions

LAYERS = {"FusedLSTM": torch.nn.LSTM, "FusedGRU": torch.nn.GRU}
each_op = pytest.mark.parametrize("name", LAYERS)


def in_panels(matrix, hidden):
    """As docs/ops.md lays it out. The padding is NaN, which must reach no result."""
    result = np.full((-(-hidden // 16), matrix.shape[1], len(matrix) // hidden, 16), np.nan, np.float32)
    for row, values in enumerate(matrix.detach().numpy()):
        gate, unit = divmod(row, hidden)
        result[unit // 16, :, gate, unit % 16] = values
    return result


def case(name, time=19, batch=11, depth=13, hidden=21, scale=1.0, bias=True):
    torch.manual_seed(0)
    layer, x = LAYERS[name](depth, hidden), torch.randn(time, batch, depth) * scale
    states = torch.randn(1 + (name == "FusedLSTM"), 1, batch, hidden) * min(scale, 1)
    for value in (layer.bias_ih_l0, layer.bias_hh_l0):
        value.data *= bias
    biases = torch.stack([layer.bias_ih_l0, layer.bias_hh_l0], 1)
    weights = {"input_weight": layer.weight_ih_l0, "hidden_weight": layer.weight_hh_l0, "bias": biases}
    inputs = {"x": x.numpy()} | {key: in_panels(value, hidden) for key, value in weights.items()}
    inputs |= dict(zip(["past", "past_cell"], states[:, 0].numpy(), strict=False))
    if not time:
        return inputs, [np.zeros((0, batch, hidden)), *states[:, 0].numpy()]
    with torch.no_grad():
        y, last = layer.double()(x.double(), tuple(states.double()) if len(states) > 1 else states[0].double())
    return inputs, [y.numpy(), *(state.reshape(batch, hidden).numpy() for state in last)]


@guard_pages
@each_op
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(sizes=st.tuples(st.integers(0, 12), *[st.integers(1, 70)] * 3), at_end=st.booleans())
def test_generated_shapes_between_guard_pages(kernel, name, sizes, at_end):
    inputs, expected = case(name, *sizes)
    assert_matches(run_guarded(kernel(name, hidden=sizes[3]), inputs, expected, at_end), expected)


@each_op
@pytest.mark.parametrize("scale", [1e-12, 1e-3, 0.3, 30])
def test_tiny_and_saturating_inputs_keep_their_digits(kernel, name, scale):
    inputs, expected = case(name, scale=scale, bias=False)
    assert_matches(kernel(name, hidden=21).run(None, inputs), expected)


@each_op
def test_a_row_does_not_depend_on_the_others_or_on_threads(name):
    inputs, _ = case(name, time=30, batch=70)
    inputs["x"][5, 3, 0] = np.nan
    together = open_session(op_model(name, hidden=21), kernels=True, threads=3).run(None, inputs)[0]
    session = open_session(op_model(name, hidden=21), kernels=True, threads=1)
    for row in range(70):
        own = {key: value[..., row : row + 1, :] for key, value in inputs.items() if value.ndim < 4}
        np.testing.assert_equal(session.run(None, inputs | own)[0], together[:, row : row + 1])
    assert np.isnan(together[5:, 3]).all() and np.isnan(together).sum() == 25 * 21


@each_op
def test_past_and_present_may_be_one_buffer(kernel, name):
    inputs, expected = case(name)
    assert_matches(run_in_place(kernel(name, hidden=21), inputs), expected)


@each_op
def test_the_definition(name):
    inputs, expected = case(name)
    assert_matches(op_session(name, "inline", hidden=21).run(None, inputs), expected)
    for opset in (17, 22):
        model = op_model(name, opset, hidden=21)
        attach_definitions(model)
        onnx.checker.check_model(ir.to_proto(model), full_check=True)
        assert_matches(open_session(model, kernels=False).run(None, inputs), expected)


@each_op
def test_every_short_input_and_a_wrong_size_are_refused(kernel, name):
    inputs, refusal = case(name)[0], rf"seqx\.{name}: .*(has the shape|requires)"
    for key, value in inputs.items():
        with pytest.raises(Exception, match=refusal):
            kernel(name, hidden=21).run(None, inputs | {key: value[:, 1:]})
    for hidden in (0, -1, 22, 2**63 - 1):
        with pytest.raises(Exception, match=refusal):
            kernel(name, hidden=hidden).run(None, inputs)


def quantized_case(name, time=9, batch=6, depth=13, hidden=21):
    """The quantised op's inputs, and what the float kernel, tested above, gives for the weights that they stand for."""
    rng, (inputs, _) = np.random.default_rng(0), case(name.replace("Quantized", "Fused"), time, batch, depth, hidden)
    coded = {"scales": rng.uniform(0.5, 1, inputs["bias"].shape).astype(np.float32)}
    for place, (side, size) in enumerate({"input": depth, "hidden": hidden}.items()):
        panels, _, gates, _ = inputs[f"{side}_weight"].shape
        codes = rng.integers(-128, 128, (panels, -(-size // 2), gates, 16, 2), np.int8)
        gain = (rng.uniform(0.5, 1, size) / 100 / size**0.5).astype(np.float32)
        levels = np.moveaxis(codes, 4, 2).reshape(panels, -1, gates, 16)[:, :size]
        inputs[f"{side}_weight"] = levels * gain[:, None, None] * coded["scales"][:, place, None]
        coded |= {f"{side}_gain": gain, f"{side}_codes": codes}
    expected = op_session(name.replace("Quantized", "Fused"), "kernel", hidden=hidden).run(None, inputs)
    return {key: value for key, value in inputs.items() if "weight" not in key} | coded, expected


each_quantized_op = pytest.mark.parametrize("name", ["QuantizedLSTM", "QuantizedGRU"])


@guard_pages
@each_quantized_op
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(sizes=st.tuples(st.integers(0, 12), *[st.integers(1, 70)] * 3), at_end=st.booleans())
def test_quantized_shapes_between_guard_pages(level, name, sizes, at_end):
    inputs, expected = quantized_case(name, *sizes)
    session = open_session(op_model(name, hidden=sizes[3]), kernels=True, threads=1)
    assert_matches(run_guarded(session, inputs, expected, at_end), expected, 2e-4)


@each_quantized_op
def test_the_quantized_definition(name):
    inputs, expected = quantized_case(name)
    for form in ("inline", "function"):
        assert_matches(op_session(name, form, hidden=21).run(None, inputs), expected)


@pytest.mark.parametrize(("name", "hidden"), [("FusedLSTM", 250), ("FusedGRU", 250), ("QuantizedLSTM", 420)])
def test_a_team_shares_each_step_of_a_large_layer(name, hidden):
    make, tolerance = (case, 1e-5) if name in LAYERS else (quantized_case, 2e-4)
    for time, batch in ((0, 2), (1, 1), (14, 5)):
        inputs, expected = make(name, time, batch, hidden + 3, hidden)
        alone = open_session(op_model(name, hidden=hidden), kernels=True, threads=1).run(None, inputs)
        assert_matches(alone, expected, tolerance)
        team = open_session(op_model(name, hidden=hidden), kernels=True, threads=3)
        for _ in range(5):
            np.testing.assert_equal(run_in_place(team, {key: value.copy() for key, value in inputs.items()}), alone)
