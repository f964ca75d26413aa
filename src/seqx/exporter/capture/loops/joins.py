"""`torch.stack` and `torch.cat` of the lists that loops fill."""

from seqx.exporter.capture.loops import record
from seqx.exporter.capture.loops.record import Loop
from seqx.exporter.ir.node import Node


def join_steps(parts: list[Node], axis: int, new_axis: bool, running: Loop | None) -> Node | None:
    return record.join_steps(parts, axis, new_axis, running)
