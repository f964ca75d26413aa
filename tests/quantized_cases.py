"""Quantised products in float64, from codes that are packed here byte by byte."""

import functools
import itertools

import numpy as np
from op_graphs import op_model, open_session
from op_references import assert_matches

LINEAR = "QuantizedLinear"
BITS = (4, 6, 8)


def on_kernel(name, attributes, threads=2):
    """The model has no definition, so whatever runs is the kernel."""
    return open_session(op_model(name, **attributes), kernels=True, threads=threads)


def packed(codes, bits):
    """[depth, columns] as docs/ops.md lays it out."""
    result = np.zeros((codes.shape[1] // 16, len(codes) // 16, bits // 2, 16, 4), np.uint8)
    for depth, row in enumerate(codes.reshape(len(codes), -1, 16).astype(np.uint8)):
        planes, quad = result[:, depth // 16, :, :, depth % 4], depth // 4 % 4
        if quad < bits // 2:
            planes[:, quad] |= row
        elif bits == 4:
            planes[:, quad - 2] |= row << 4
        else:
            for plane in range(3):
                planes[:, plane] |= (row >> 2 * plane & 3) << 6
    return result


def hadamard(depth, block):
    return np.kron(np.eye(depth // block), functools.reduce(np.kron, [[[1, 1], [1, -1]]] * (block.bit_length() - 1)))


def whole(size, unit):
    return -(-size // unit) * unit


class Linear:
    """The gains are powers of two and x holds small integers, so float32 rotates exactly and rounds as float64 does."""

    def __init__(self, bits, rows=(5,), depth=40, block=16, widths=(21, 3, 40), flags=(1, 1, 1)):
        rng, columns = np.random.default_rng(0), sum(whole(width, 16) for width in widths)
        self.codes = rng.integers(0, 2**bits, (whole(depth, block), columns))
        self.widths, self.bits, self.block = widths, bits, block
        self.attributes = {"bits": bits, "block": block, "epsilon": 0.5}
        names = ("first", "second", "third", "normalize", "biased", "added")
        self.attributes |= dict(zip(names, (*widths, *flags), strict=True))
        x = rng.integers(-50, 51, (*rows, depth)).astype(np.float32)
        self.inputs = {
            "x": x,
            "gain": rng.choice(np.float32([-2, -1, 0.5, 1]), depth),
            "codes": packed(self.codes, bits),
            "scales": rng.standard_normal(columns, np.float32) / 2**bits,
            "bias": rng.standard_normal(columns if flags[1] else 1, np.float32),
            "residual": rng.standard_normal((*rows, widths[0]), np.float32) if flags[2] else x,
        }

    def expected(self, rounded):
        given, depth = self.inputs, len(self.inputs["gain"])
        x = given["x"].astype(np.float64)
        rotated = (x * given["gain"]) @ hadamard(len(self.codes), self.block)[:depth]
        if rounded:
            largest = np.abs(rotated).max(-1, keepdims=True, initial=1e-30)
            rotated = np.rint(np.float32(rotated) * (np.float32(127) / np.float32(largest))) * largest / 127
        if self.attributes["normalize"]:
            rotated /= np.sqrt((x * x).mean(-1, keepdims=True) + self.attributes["epsilon"])
        y = rotated @ (self.codes - (2**self.bits - 1) / 2) * given["scales"]
        y += given["bias"] * self.attributes["biased"]
        starts = itertools.accumulate((whole(width, 16) for width in self.widths), initial=0)
        parts = [y[..., start : start + width] for start, width in zip(starts, self.widths, strict=False)]
        return [parts[0] + given["residual"] if self.attributes["added"] else parts[0], *parts[1:]]

    def check(self):
        assert_matches(on_kernel(LINEAR, self.attributes).run(None, self.inputs), self.expected(rounded=True))
