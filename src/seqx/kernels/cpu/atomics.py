"""Counters that the tiles of one phase share. Each is an int64, and all threads see their changes in one order."""

from llvmlite import ir
from numba import types

from seqx.kernels.cpu.target import ARCHITECTURE, call_llvm, inline
from seqx.kernels.cpu.vector import I32, primitive


@primitive(types.int64, None)
def read_count(builder, counter):
    return builder.load_atomic(counter, "seq_cst", 8)


@primitive(types.int64, None, types.int64)
def add_to(builder, counter, amount):
    """Gives the count from before."""
    return builder.atomic_rmw("add", counter, amount, "seq_cst")


@primitive(types.boolean, None, types.int64)
def take_turn(builder, counter, count):
    """Adds one if it stands at this count, and says whether it did."""
    return builder.extract_value(builder.cmpxchg(counter, count, builder.add(count, count.type(1)), "seq_cst"), 1)


@primitive(types.void)
def _pause(builder):
    name, arguments = ("llvm.x86.sse2.pause", []) if ARCHITECTURE == "x86_64" else ("llvm.aarch64.hint", [I32(1)])
    call_llvm(builder, name, ir.VoidType(), arguments)


@inline
def wait_for(counter, count):
    """Only for work that a running tile has taken on: one that has not begun may be queued behind this one."""
    while read_count(counter) < count:
        _pause()
