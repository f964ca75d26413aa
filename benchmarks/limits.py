"""What this machine could do at best: its memory bandwidth, and a model's matrix products with nothing between them."""

import functools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from seqx.quantization.layers import constant

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from op_graphs import bound_call, op_model, open_session

READ_BYTES = 1 << 29


@functools.cache
def readers(threads: int) -> dict[str, Callable[[], object]]:
    """Two ways to read READ_BYTES from memory: NumPy's maximum, and one 8-bit product."""
    codes = np.ones((READ_BYTES >> 14, 64, 4, 16, 4), np.uint8)
    columns, x = 16 * len(codes), np.ones(1024, np.float32)
    flags = dict.fromkeys(["second", "third", "normalize", "biased", "added"], 0)
    model = op_model("QuantizedLinear", bits=8, block=128, first=columns, epsilon=0.0, **flags)
    inputs = {"x": x, "gain": x, "codes": codes, "scales": np.ones(columns, np.float32), "bias": x[:1], "residual": x}
    product = bound_call(open_session(model, kernels=True, threads=threads, spin=True), inputs)
    pool, parts = ThreadPoolExecutor(threads), np.array_split(codes.ravel(), threads)
    return {"numpy": lambda: list(pool.map(np.max, parts)), "product": product}


def one_layer(path: Path, tokens: int, threads: int) -> tuple[Callable[[], object], int]:
    """The products of a built-in model's first layer, whose weights then stay in the cache, and the count of layers."""
    model = ir.load(path)
    InlinePass(criteria=lambda function: function.name == "QuantizedMamba")(model)
    products = [node for node in model.graph if node.op_type in ("MatMul", "QuantizedLinear")]
    weights = {node: node.inputs[1 if node.op_type == "MatMul" else 2] for node in products}
    layers = {weight.name.split(".")[2] for weight in weights.values() if ".layers." in weight.name}
    graph, feeds = ir.Graph([], [], nodes=[], opset_imports=model.opset_imports, name="products"), {}

    def fresh(value: ir.Value, width: int) -> ir.Value:
        copy = ir.val(f"v{len(graph.initializers)}_{len(feeds)}", value.dtype or ir.DataType.FLOAT)
        if (weight := constant(value)) is not None:
            copy.const_value = ir.tensor(weight, name=copy.name)
            graph.register_initializer(copy)
        else:
            feeds[copy.name] = np.random.default_rng(0).standard_normal((tokens, width), np.float32)
            graph.inputs.append(copy)
        return copy

    for node in (node for node, weight in weights.items() if ".layers.0." in weight.name):
        depth = node.inputs[1].shape[0]  # of the matrix, or of the gain
        residual = node.attributes.get_int("first") if node.attributes.get_int("added") else depth
        inputs = [fresh(value, residual if place else depth) for place, value in enumerate(node.inputs)]
        graph.append(
            ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), num_outputs=len(node.outputs))
        )
        for value in graph[-1].outputs:
            value.dtype = ir.DataType.FLOAT
            graph.outputs.append(value)
    call = bound_call(open_session(ir.Model(graph, ir_version=8), kernels=True, threads=threads, spin=True), feeds)
    return call, len(layers)
