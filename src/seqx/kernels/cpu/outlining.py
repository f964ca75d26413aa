"""LLVM copies a routine into its only caller, and may then set up all of its loops ahead, whether they run or not."""

from numba import types

from seqx.kernels.cpu.vector import primitive


@primitive(types.void)
def keep_apart(builder):
    """The routine that calls this stays a function of its own."""
    builder.function.attributes.add("noinline")
