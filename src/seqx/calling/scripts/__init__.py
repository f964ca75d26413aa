"""Runs TorchScript as Python, one node of its graph at a time, so that capture sees its loops and sizes.

No source is made from a graph: its names and constants are only ever data.
"""

from seqx.calling.scripts.calls import around_calls, as_python

__all__ = ["around_calls", "as_python"]
