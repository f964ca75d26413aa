"""Which groups of nodes become one QuantizedMamba."""

import onnx_ir as ir
import pytest
from onnx_ir.passes.common import InlinePass

from seqx.quantization.gathering import gather_into

MAMBA = "QuantizedMamba"


def layers(model):
    return [
        ([value.name for value in node.inputs[1:]], {key: entry.value for key, entry in node.attributes.items()})
        for node in model.graph
        if node.op_type == MAMBA
    ]


def first(model, op):
    return next(node for node in model.graph if node.op_type == op)


@pytest.fixture
def apart(quantized):
    model = ir.load(quantized("int4").path)
    InlinePass(criteria=lambda function: function.name == MAMBA)(model)
    assert not layers(model)
    return model


def test_the_parts_gather_into_the_same_nodes(apart, quantized):
    gather_into(MAMBA, apart)
    assert layers(apart) == layers(ir.load(quantized("int4").path)) and len(layers(apart)) == 2


def another_flag(model):
    first(model, "CausalConv").attributes["silu"] = ir.AttrInt64("silu", 0)


def swapped_inputs(model):
    scan = first(model, "SelectiveScan")
    B, C = scan.inputs[3:5]
    scan.replace_input_with(3, C)
    scan.replace_input_with(4, B)


def another_residual(model):
    last = first(model, "SelectiveScan").outputs[0].consumers()[0]
    last.replace_input_with(5, model.graph.inputs[1])


def an_inner_output(model):
    model.graph.outputs.append(first(model, "CausalConv").outputs[0])


def an_inner_reader(model):
    model.graph.append(ir.node("Relu", [first(model, "SelectiveScan").outputs[0]]))


def a_reader_of_state(model):
    conv = first(model, "CausalConv")
    model.graph.insert_after(conv, ir.node("Relu", [conv.outputs[1]]))


@pytest.mark.parametrize(
    "change", [another_flag, swapped_inputs, another_residual, an_inner_output, an_inner_reader, a_reader_of_state]
)
def test_a_layer_that_differs_is_left_alone(apart, change):
    change(apart)
    gather_into(MAMBA, apart)
    assert len(layers(apart)) == 1
