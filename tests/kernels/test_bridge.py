"""Hand-made nodes and bad shapes: the bridge gives an error, and no kernel touches memory outside its tensors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest
from guard_pages import guard_pages, run_guarded
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from op_cases import SIZES, each_setting
from op_graphs import op_inputs, op_model, open_session
from op_references import assert_matches, reference

from seqx.ops import SIGNATURES


@guard_pages
@pytest.mark.parametrize("name", SIZES)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(data=st.data(), at_end=st.booleans())
def test_generated_shapes_between_guard_pages(kernel, name, data, at_end):
    most = {"batch": 3, "heads": 3, "groups": 2, "taps": 9}
    sizes = {axis: data.draw(st.integers(1, most.get(axis, 70)), label=axis) for axis in SIZES[name]}
    if "groups" in sizes:
        sizes["heads"] *= sizes["groups"]
    attributes = data.draw(st.sampled_from(each_setting(name)))
    inputs = op_inputs(name, **sizes, **attributes)
    for key in inputs.keys() & {"start", "offset"}:
        inputs[key][:] = data.draw(st.integers(-80, 80), label=key)
    expected = reference(name, inputs, **attributes)
    assert_matches(run_guarded(kernel(name, **attributes), inputs, expected, at_end), expected)


@guard_pages
@pytest.mark.parametrize("name", [name for name in SIZES if len(SIGNATURES[name].inputs) > 1])
def test_one_wrong_axis_is_refused(name):
    attributes = each_setting(name)[-1]
    session = open_session(op_model(name, **attributes), kernels=True)
    inputs = op_inputs(name, **SIZES[name], **attributes)
    axes = [axis for tensor in SIGNATURES[name].inputs for axis in tensor.axes]
    refused = 0
    for tensor in SIGNATURES[name].inputs:
        value = inputs[tensor.name]
        for index, axis in enumerate(tensor.axes):
            if axis.removeprefix("*") in SIZES[name] and sum(axis in other for other in axes) == 1:
                continue  # no other tensor constrains it
            for length in {0, 1, value.shape[index] - 1, value.shape[index] + 1} - {value.shape[index]}:
                wrong = np.zeros((*value.shape[:index], length, *value.shape[index + 1 :]), value.dtype)
                with pytest.raises((InvalidArgument, RuntimeError), match=rf"seqx\.{name}: .*(has the shape|requires)"):
                    run_guarded(session, inputs | {tensor.name: wrong}, [], at_end=True)
                refused += 1
    assert refused


@pytest.mark.parametrize("name", SIZES)
def test_a_wrong_rank_is_refused(name):
    attributes = each_setting(name)[-1]
    model = op_model(name, **attributes)
    for value in model.graph.inputs:
        value.shape = None
    session, inputs = open_session(model, kernels=True), op_inputs(name, **SIZES[name], **attributes)
    for key, value in inputs.items():
        for wrong in (np.zeros((), value.dtype), np.zeros((1,) * 20, value.dtype)):
            with pytest.raises(InvalidArgument, match=rf"'{key}' has (\d+ axes|the shape)"):
                session.run(None, inputs | {key: wrong})


def with_initializers(name, values, overridable=False):
    model = op_model(name, **each_setting(name)[0])
    for value in [value for value in model.graph.inputs if value.name in values]:
        value.const_value, value.shape = ir.tensor(values[value.name], name=value.name), None
        if not overridable:
            model.graph.inputs.remove(value)
        model.graph.register_initializer(value)
    return open_session(model, kernels=True)


def test_constant_inputs_are_used_and_checked_like_any_other():
    inputs = op_inputs("RMSNorm", rows=5, channels=37)
    expected, x = reference("RMSNorm", inputs, epsilon=1e-5), {"x": inputs["x"]}
    assert_matches(with_initializers("RMSNorm", inputs).run(None, {}), expected)
    assert_matches(with_initializers("RMSNorm", {"weight": inputs["weight"]}).run(None, x), expected)
    assert_matches(with_initializers("RMSNorm", {"weight": -inputs["weight"]}, True).run(None, inputs), expected)
    for wrong in (inputs["weight"][1:], np.zeros((1,) * 20, np.float32)):
        with pytest.raises(InvalidArgument, match=r"'weight' has (20 axes|the shape)"):
            with_initializers("RMSNorm", {"weight": wrong}).run(None, x)


def test_the_message_names_the_input_and_both_shapes():
    inputs = op_inputs("CausalConv", **SIZES["CausalConv"]) | {"past": np.zeros((2, 4, 37), np.float32)}
    with pytest.raises(InvalidArgument) as error:
        open_session(op_model("CausalConv", silu=0), kernels=True).run(None, inputs)
    assert "'past' has the shape [2, 4, 37], but [batch, taps - 1, channels] is [2, 3, 37] here" in str(error.value)


@pytest.mark.parametrize(
    ("name", "changes", "condition"),
    [
        ("MultiHeadScan", {"groups": 0}, "groups > 0"),
        ("MultiHeadScan", {"groups": 4}, "heads % groups == 0"),
        ("GeometricAttention", {"order": 3}, "order <= 2"),
        ("GeometricWeights", {"order": -1}, "order >= 0"),
    ],
)
def test_a_broken_condition_is_named(name, changes, condition):
    attributes = {key: changes.get(key, value) for key, value in each_setting(name)[0].items()}
    inputs = op_inputs(name, **SIZES[name] | changes | attributes)
    with pytest.raises(InvalidArgument, match=condition):
        open_session(op_model(name, **attributes), kernels=True).run(None, inputs)


@pytest.mark.parametrize("attributes", [{}, {"silu": 1.0}])
def test_a_missing_or_mistyped_attribute_fails_to_load(attributes):
    with pytest.raises(Exception, match="needs the integer attribute 'silu'"):
        open_session(op_model("CausalConv", **attributes), kernels=True)


def test_a_missing_or_mistyped_input_fails_to_load():
    missing, mistyped = op_model("LinearRecurrence"), op_model("LinearRecurrence")
    missing.graph[0].replace_input_with(1, None)
    mistyped.graph.inputs[1].dtype = ir.DataType.FLOAT16
    for model in (missing, mistyped):
        with pytest.raises(Exception, match="invalid model"):
            open_session(model, kernels=True)


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("SEQX_INSTRUCTION_SET", "avx9")
    with pytest.raises(Exception, match="SEQX_INSTRUCTION_SET is 'avx9'"):
        open_session(op_model("LinearRecurrence"), kernels=True)


@pytest.mark.parametrize("name", SIZES)
def test_threads_change_no_bit(name):
    attributes = each_setting(name)[-1]
    inputs = op_inputs(name, **SIZES[name] | {"time": 200, "channels": 500, "rows": 200, "queries": 99}, **attributes)
    expected = open_session(op_model(name, **attributes), kernels=True, threads=1).run(None, inputs)
    session = open_session(op_model(name, **attributes), kernels=True, threads=3)
    with ThreadPoolExecutor(8) as callers:
        for results in callers.map(lambda _: session.run(None, inputs), range(16)):
            np.testing.assert_equal(results, expected)
