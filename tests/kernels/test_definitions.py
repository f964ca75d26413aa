"""The portable definitions, attached and inlined."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from op_cases import SIZES, each_setting
from op_graphs import op_inputs, op_model, op_session, open_session
from op_references import assert_matches, reference

from seqx.errors import InputError
from seqx.ops import attach_definitions, inline_definitions


@pytest.mark.parametrize("form", ["function", "inline"])
@pytest.mark.parametrize("name", SIZES)
def test_every_setting_matches_the_reference(name, form):
    for attributes in each_setting(name):
        inputs = op_inputs(name, **SIZES[name], **attributes)
        if "start" in inputs:
            inputs |= {"start": np.array([0, 6]), "offset": np.array([9, -3])}
        assert_matches(op_session(name, form, **attributes).run(None, inputs), reference(name, inputs, **attributes))


@pytest.mark.parametrize("opset", range(17, 24))
@pytest.mark.parametrize("name", SIZES)
def test_valid_at_each_opset(name, opset):
    attributes = each_setting(name)[-1]
    inputs = op_inputs(name, **SIZES[name], **attributes)
    model = op_model(name, opset, **attributes)
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = value.shape or ir.Shape([None] * len(inputs.get(value.name, inputs.get("x")).shape))
    attach_definitions(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert_matches(open_session(model, kernels=False).run(None, inputs), reference(name, inputs, **attributes))


@pytest.mark.parametrize("name", SIZES)
def test_inlining_leaves_standard_ops_and_no_branch(name):
    model = op_model(name, **each_setting(name)[-1])
    outputs = [value.name for value in model.graph.outputs]
    attach_definitions(model)
    inline_definitions(model)
    assert [value.name for value in model.graph.outputs] == outputs
    assert not model.functions and list(model.opset_imports) == [""]
    assert all(node.domain == "" and node.op_type not in ("If", "Loop") for node in model.graph.all_nodes())


@pytest.mark.parametrize(
    ("name", "axis"),
    [(name, axis) for name in SIZES for axis in ("batch", "time", "rows", "queries", "keys") if axis in SIZES[name]],
)
def test_empty_inputs(name, axis):
    attributes = each_setting(name)[-1]
    inputs = op_inputs(name, **SIZES[name] | {axis: 0}, **attributes)
    session = op_session(name, "function", **attributes)
    if axis == "time" and name != "CausalConv":
        with pytest.raises(Exception, match="Scan node"):  # ONNX Runtime refuses a Scan of no steps, and lives
            session.run(None, inputs)
    else:
        assert_matches(session.run(None, inputs), reference(name, inputs, **attributes))


@pytest.mark.parametrize("order", range(3))
@pytest.mark.parametrize("mean", [0, -9, -20])
def test_weights_stay_accurate_over_4096_keys(order, mean):
    attributes = {"order": order, "causal": 0, "normalize": 1, "mask_self": 1, "biased": 1, "scale": 0.25}
    inputs = op_inputs("GeometricAttention", batch=1, queries=8, keys=4096, heads=2, depth=16, width=16, biased=1)
    inputs["offset"] += 3000
    inputs["bias"] += mean
    results = op_session("GeometricAttention", "function", **attributes).run(None, inputs)
    assert_matches(results, reference("GeometricAttention", inputs, **attributes))


def test_an_unknown_op_is_named():
    model = op_model("LinearRecurrence")
    model.graph[0].op_type = "Later"
    with pytest.raises(InputError, match=r"seqx\.Later"):
        attach_definitions(model)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", [name for name in SIZES if name != "GeometricAttention"])
def test_nan_and_infinity_spread_as_arithmetic_says(name, special):
    attributes = each_setting(name)[-1]
    for key in op_inputs(name, **SIZES[name], **attributes):
        inputs = op_inputs(name, **SIZES[name], **attributes)
        inputs[key].flat[inputs[key].size // 3] = special
        results = op_session(name, "function", **attributes).run(None, inputs)
        assert_matches(results, reference(name, inputs, **attributes))
