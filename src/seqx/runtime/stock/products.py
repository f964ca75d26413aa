"""Quantised products as exact integer sums. As in the kernels, each token is rounded to 8 bits by a scale of its own.

MatMulNBits would keep 4-bit weights smaller. But its last bits vary with the number of rows, which the next rounding
magnifies, and it takes three times as long over a prompt.
"""

from functools import cache, reduce

import numpy as np
import onnxruntime as ort

from seqx.runtime.graph_edits import ORT_VERSION
from seqx.runtime.programs.graph import Node
from seqx.runtime.programs.tensors import Unsupported
from seqx.runtime.stock.draft import Draft, Target, scalar

_PANEL = _CHUNK = 16
_ZERO_POINT, _STEP = np.array(128, np.uint8), scalar(1 / 127)


def linear(d: Draft, node: Node) -> None:
    x, gain, codes, scales, bias, residual = node.inputs
    given, packed = node.attributes, d.known(codes)
    bits, block = given["bits"], given["block"]
    if given["normalize"]:
        scaled = d.op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=given["epsilon"])
    else:
        scaled = d.op("Mul", x, gain)
    leading, padded = d.op("Shape", x, end=-1), packed.shape[1] * _CHUNK
    if missing := padded - d.known(gain).size:
        scaled = d.op("Concat", scaled, d.op("ConstantOfShape", d.op("Concat", leading, [missing], axis=0)), axis=-1)
    # At 8 bits each block also passes on its first input, which is the mean of its outputs. See `_levels`.
    rotation = np.hstack([_hadamard(block), np.eye(block, int(bits == 8), dtype=np.float32)])
    shape = d.op("Concat", leading, [padded // block * rotation.shape[1]], axis=0)
    rounded, largest = _rounded(d, _rotated(d, scaled, rotation, shape))
    factors, start = d.known(scales) / (1 if bits == 8 else 2), 0
    for place, (output, key) in enumerate(zip(node.outputs, ("first", "second", "third"), strict=True)):
        if not (width := given[key]):
            d.op("Slice", x, [0], [0], [-1], into=output)
            continue
        panels, columns = slice(start, start + -(-width // _PANEL)), slice(start * _PANEL, start * _PANEL + width)
        y = d.op("Mul", _product(d, rounded, _levels(packed[panels], bits, block, width), factors[columns]), largest)
        if given["biased"]:
            y = d.op("Add", y, d.known(bias)[columns])
        if given["added"] and place == 0:
            y = d.op("Add", y, residual)
        d.op("Identity", y, into=output)
        start = panels.stop


def embedding(d: Draft, node: Node) -> None:
    ids, scales, gain, codes = node.inputs
    given = node.attributes
    words = _quads(d.known(codes), given["bits"]).transpose(0, 3, 1, 2).copy()
    table = words.view(np.uint8).reshape(len(words) * _PANEL, -1)[: given["count"]]
    levels = d.op("Sub", d.op("Cast", d.op("Gather", table, ids), to=1), scalar((2 ** given["bits"] - 1) / 2))
    rotated = _rotated(d, levels, _hadamard(given["block"]), d.op("Shape", levels))
    rows = d.op("Slice", rotated, [0], [d.known(gain).size], [-1])
    d.op("Mul", d.op("Mul", rows, gain), d.op("Unsqueeze", scales, [-1]), into=node.outputs[0])


@cache
def signed_products_are_exact() -> bool:
    """On x86-64 without VNNI, ONNX Runtime adds pairs of unsigned by signed bytes in 16 bits, which can overflow."""
    d = Draft("probe", {}, Target(ORT_VERSION, signed=True))
    _product(d, d.named(np.full((4, 64), 255, np.uint8)), np.full((64, 16), 127, np.int8), np.ones(16, np.float32))
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    (sums,) = ort.InferenceSession(d.as_model(), options, ["CPUExecutionProvider"]).run(None, {})
    return bool(np.allclose(sums, 64 * 127))


def _hadamard(block: int) -> np.ndarray:
    if block not in (16, 32, 64, 128):
        raise Unsupported("no such block")
    return reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * (block.bit_length() - 1))


def _rotated(d: Draft, x: str, rotation: np.ndarray, shape: str) -> str:
    return d.op("Reshape", d.op("MatMul", d.op("Reshape", x, [-1, len(rotation)]), rotation), shape, allowzero=1)


def _rounded(d: Draft, x: str) -> tuple[str, str]:
    """Each row as bytes, and its largest size."""
    sizes = d.op("Abs", x)
    # The mean sees a NaN that the maximum can miss.
    largest = d.op("Max", d.over_last("ReduceMax", sizes), d.over_last("ReduceMean", sizes), scalar(1e-30))
    return d.op("QuantizeLinear", d.op("Div", x, largest), _STEP, _ZERO_POINT), largest


def _product(d: Draft, rounded: str, levels: np.ndarray, scales: np.ndarray) -> str:
    if d.target.signed:
        return d.op("MatMulIntegerToFloat", rounded, levels, _STEP, scales, _ZERO_POINT)
    return d.op("MatMulIntegerToFloat", rounded, levels.view(np.uint8) ^ 128, _STEP, scales, _ZERO_POINT, _ZERO_POINT)


def _levels(packed: np.ndarray, bits: int, block: int, width: int) -> np.ndarray:
    """The weights as signed bytes, [depth, width]. A code's middle is not a whole number, so narrow ones are doubled.

    Those of 8 bits are left half a step low. One more row for each block makes that up, from the mean of its inputs.
    """
    words = _quads(packed, bits)
    blocks = words.shape[1] * _CHUNK // block
    by_depth = words.reshape(len(words), -1, _PANEL).transpose(1, 0, 2).copy().reshape(blocks, block // 4, -1)
    levels = np.empty((blocks, block + (bits == 8), width), np.uint8)
    for byte in range(4):
        levels[:, byte:block:4] = by_depth[..., :width] >> 8 * byte
    if bits == 8:
        levels -= 128
        levels[:, block] = block // 2
    else:
        levels = 2 * levels - (2**bits - 1)
    return levels.view(np.int8).reshape(-1, width)


def _quads(packed: np.ndarray, bits: int) -> np.ndarray:
    """[panels, chunks, 4, 16] words. Each holds the codes of four neighbouring depths, one to a byte."""
    if packed.dtype != np.uint8 or bits not in (4, 6, 8) or packed.shape[2:] != (bits // 2, _PANEL, 4):
        raise Unsupported("the codes do not match their bits")
    words = packed.view("<u4")[..., 0]
    if bits == 4:
        return np.concatenate([words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F], axis=2)
    if bits == 6:
        tops = words >> 6 & 0x03030303
        return np.concatenate([words & 0x3F3F3F3F, tops[:, :, :1] | tops[:, :, 1:2] << 2 | tops[:, :, 2:] << 4], 2)
    return words
