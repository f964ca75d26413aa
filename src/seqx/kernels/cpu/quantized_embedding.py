"""QuantizedEmbedding. A tile is a run of ids."""

import numpy as np

from seqx.kernels.cpu.codes import code_at
from seqx.kernels.cpu.rotation import rotate
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import FLOAT_BYTES, Plan, pieces
from seqx.kernels.cpu.vector import load, load_first, store_first
from seqx.ops.signatures import CHUNK

IDS_PER_TILE = 16


@inline
def plan(op, phase):
    return Plan(pieces(op.rows, IDS_PER_TILE), op.rows * op.depth * 2, op.chunks * CHUNK * FLOAT_BYTES, 0)


@inline
def run(op, phase, tile):
    middle = ((1 << op.bits) - 1) / 2
    for row in range(tile * IDS_PER_TILE, min((tile + 1) * IDS_PER_TILE, op.rows)):
        column = op.ids[row] + op.count if op.ids[row] < 0 else op.ids[row]
        known = 0 <= column < op.count
        for depth in range(op.chunks * CHUNK):
            op.scratch[depth] = code_at(op.codes, op.bits, op.chunks, column, depth) - middle if known else np.nan
        rotate(op.scratch, op.chunks * CHUNK, op.block)
        for at in range(0, op.depth, LANES):
            y = load(op.scratch + at) * load_first(op.gain + at, op.depth - at) * op.scales[row]
            store_first(op.y + row * op.depth + at, y, op.depth - at)
