"""What this machine could do at best: its memory bandwidth, and matrix products with nothing between them."""

import functools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx_ir as ir
from timing import race

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from op_graphs import bound_call, op_model, open_session

READ_BYTES = 1 << 29
_ROWS, _DEPTH, _COLUMNS = 512, 1024, 2048
PRODUCTS = _ROWS * _DEPTH * _COLUMNS  # multiply-adds


def _quantized_product(rows: int, columns: int, threads: int) -> Callable[[], object]:
    x = np.random.default_rng(0).standard_normal((rows, _DEPTH), np.float32)
    codes = np.resize(np.arange(251, dtype=np.uint8), (columns // 16, _DEPTH // 16, 4, 16, 4))
    flags = dict.fromkeys(["second", "third", "normalize", "biased", "added"], 0)
    model = op_model("QuantizedLinear", bits=8, block=128, first=columns, epsilon=0.0, **flags)
    inputs = {"x": x, "gain": x[0], "codes": codes, "scales": np.ones(columns, np.float32), "bias": x[0, :1]}
    return bound_call(open_session(model, kernels=True, threads=threads, spin=True), inputs | {"residual": x})


@functools.cache
def reader(threads: int) -> Callable[[], object]:
    """The faster of two ways to read READ_BYTES from memory: NumPy's maximum, and one 8-bit product."""
    pool, parts = ThreadPoolExecutor(threads), np.array_split(np.ones(READ_BYTES, np.uint8), threads)
    ways = {
        "numpy": lambda: list(pool.map(np.max, parts)),
        "product": _quantized_product(1, READ_BYTES // _DEPTH, threads),
    }
    seconds = race(ways)
    return ways[min(seconds, key=seconds.__getitem__)]


@functools.cache
def multiplier(quantized: bool, threads: int) -> Callable[[], object]:
    """One product of PRODUCTS multiply-adds, whose weights stay in the cache."""
    if quantized:
        return _quantized_product(_ROWS, _COLUMNS, threads)
    rng, x = np.random.default_rng(0), ir.val("x", ir.DataType.FLOAT)
    weight = ir.val("weight", const_value=ir.tensor(rng.standard_normal((_DEPTH, _COLUMNS), np.float32)))
    product = ir.node("MatMul", [x, weight], outputs=[ir.val("y", ir.DataType.FLOAT)])
    graph = ir.Graph([x], product.outputs, nodes=[product], initializers=[weight], opset_imports={"": 17}, name="one")
    session = open_session(ir.Model(graph, ir_version=8), kernels=False, threads=threads, spin=True)
    return bound_call(session, {"x": rng.standard_normal((_ROWS, _DEPTH), np.float32)})
