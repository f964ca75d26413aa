"""Keeps quantised weights as integers where there are no seqx kernels.

The portable definition multiplies by `Cast(codes) - middle`, which a runtime folds into float32 weights, four times the
size. Each such product becomes a MatMulInteger. As in the kernels, each token is rounded to 8 bits by its own scale.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from seqx import ops
from seqx.deploy.model import Model
from seqx.onnx_file import save_onnx
from seqx.parity.checker import check
from seqx.runtime.model_file import read_model_file

_AXES_AS_INPUT = 18  # the opset from which ReduceMax takes them so


def with_integer_products(model: Model, path: Path) -> Model:
    """The same model, rewritten into `path`; or as it was, if it has no such product or would then miss its budget."""
    if not model.manifest.quantization or model.weight_files:
        return model
    graph = ir.load(model.file.path, format="protobuf")
    ops.inline_definitions(graph)
    products = [(node, weights) for node in graph.graph.all_nodes() if (weights := _quantized_weights(node))]
    if not products:
        return model
    for node, (codes, middle) in products:
        _replace(node, codes, middle, graph.opset_imports[""])
    RemoveUnusedNodesPass()(graph)
    NameFixPass()(graph)
    save_onnx(graph, path)
    return replace(model, file=read_model_file(path)) if check(path).passed else model


def constant(tape: ir.tape.Tape, array: np.ndarray) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(array)})


def _quantized_weights(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    centre = _producer(node, 1, "Sub") if node.op_type == "MatMul" else None
    cast = _producer(centre, 0, "Cast") if centre else None
    codes, middle = (cast.inputs[0], centre.inputs[1]) if cast and centre else (None, None)
    return (codes, middle) if codes and middle and codes.dtype == ir.DataType.UINT8 else None


def _producer(node: ir.Node, index: int, op_type: str) -> ir.Node | None:
    value = node.inputs[index]
    producer = value.producer() if value else None
    return producer if producer and producer.op_type == op_type else None


def _replace(product: ir.Node, codes: ir.Value, middle: ir.Value, opset: int) -> None:
    tape, x = ir.tape.Tape(), product.inputs[0]
    op, given = tape.op, partial(constant, tape)
    last, one, zero_point = given(np.array([-1])), given(np.array(1, np.float32)), given(np.array(128, np.uint8))
    sizes = op("Abs", [x])
    largest = op("ReduceMax", [sizes, last]) if opset >= _AXES_AS_INPUT else op("ReduceMax", [sizes], {"axes": [-1]})
    scale = op("Add", [op("Div", [largest, given(np.array(127, np.float32))]), given(np.array(1e-30, np.float32))])
    rounded = op("QuantizeLinear", [op("Div", [x, scale]), one, zero_point])
    # The middle lies between two codes, and a zero point cannot, so the difference is added afterwards.
    whole = op("Ceil", [middle])
    sums = op("MatMulInteger", [rounded, codes, zero_point, op("Cast", [whole], {"to": ir.DataType.UINT8})])
    rest = op("Mul", [op("ReduceSum", [x, last]), op("Sub", [whole, middle])])
    result = op("Add", [op("Mul", [op("Cast", [sums], {"to": ir.DataType.FLOAT}), scale]), rest])
    assert product.graph is not None
    ir.convenience.replace_nodes_and_values(product.graph, product, [product], tape.nodes, product.outputs, [result])
