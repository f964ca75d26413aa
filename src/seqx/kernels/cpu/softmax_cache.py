"""Where SoftmaxAttention's keys and values lie, as float32 or float16. A pointer into a cache counts 16 bits."""

import numpy as np

from seqx.kernels.cpu.halves import narrow, widen
from seqx.kernels.cpu.runs import copy
from seqx.kernels.cpu.target import inline, routine
from seqx.kernels.cpu.tiles import LINE, pieces
from seqx.kernels.cpu.vector import reinterpret

_FLOAT16 = 10  # ONNX's number for it


@inline
def in_lines(floats):
    return pieces(floats, LINE) * LINE


@inline
def shorts(op):
    """In each element."""
    return 1 if op.cache_type == _FLOAT16 else 2


@inline
def as_shorts(pointer):
    return reinterpret(pointer, np.uint16)


@inline
def as_is(cache):
    return reinterpret(cache, np.float32)


@inline
def slots(op):
    return op.capacity if op.cached else op.keys


@inline
def own_cache_floats(op):
    """With no cache given, the keys and values are laid out as one, at the start of the shared memory."""
    return 0 if op.cached else in_lines(op.batch * op.groups * op.keys * (op.depth + op.width))


@inline
def caches(op, row, group, slot):
    keys, values = as_shorts(op.present_keys), as_shorts(op.present_values)
    if not op.cached:
        keys, values = as_shorts(op.shared), as_shorts(op.shared + op.batch * op.groups * op.keys * op.depth)
    first = ((row * op.groups + group) * slots(op) + slot) * shorts(op)
    return keys + first * op.depth, values + first * op.width


@inline
def read(cache, count, size, spare):
    """Floats where they lie, or in the spare memory. `size` is the shorts in each element."""
    if size == 2:
        return as_is(cache)
    widen(spare, cache, count)
    return spare


@routine
def write(cache, count, size, floats):
    if size == 2:
        copy(as_is(cache), floats, count)
    else:
        narrow(cache, floats, count)
