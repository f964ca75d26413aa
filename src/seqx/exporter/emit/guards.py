"""Makes a file refuse the sizes that its manifest rules out, whatever program runs it."""

from dataclasses import dataclass
from functools import reduce

import onnx_ir as ir
import sympy

from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.onnx_writer import Writer
from seqx.runtime.manifest import POSITION, Manifest


@dataclass(frozen=True)
class Guard:
    message: str
    size: sympy.Symbol
    limit: int
    is_upper: bool
    earlier: str | None = None  # the input that holds each row's steps before this chunk


def guards_of(manifest: Manifest) -> list[Guard]:
    """A stream's first chunk may be shorter than `min_length`, since more can follow. A step file's batch is fixed."""
    guards = []
    if longest := manifest.max_length:
        earlier = next((state.past for state in manifest.states if state.name == POSITION), None)
        guards.append(Guard(f"max_length: this model takes at most {longest} steps", TIME, longest, True, earlier))
    if (shortest := manifest.min_length) > 1 and not manifest.streamable:
        guards.append(Guard(f"min_length: this model needs at least {shortest} steps", TIME, shortest, False))
    if (widest := manifest.max_batch) and not manifest.step_batch:
        guards.append(Guard(f"max_batch: this model takes a batch of at most {widest}", BATCH, widest, True))
    return guards


def guard_inputs(writer: Writer, guards: list[Guard], values: list[ir.Value]) -> list[ir.Value]:
    """Copies of the inputs that exist only if every guard passes. So no other node fails first, and none drops a guard.

    ONNX cannot assert. But a Gather fails on an index outside its table, and the error quotes the node's name.
    """
    op, inputs, zeros = writer.op, {value.name: value for value in writer.root.inputs}, []
    for guard in guards:
        size = writer.shape([guard.size])
        if guard.earlier:
            size = op("Add", inputs[guard.earlier], size)
        broken = op("Greater" if guard.is_upper else "Less", size, writer.literal(guard.limit))
        passed = op("Gather", writer.literal([0]), op("Cast", broken, to=ir.DataType.INT64))
        writer.root[-1].name = guard.message
        zeros.append(op("ReduceSum", passed, keepdims=0))
    zero = reduce(lambda a, b: op("Add", a, b), zeros)
    return [op("Gather", op("Unsqueeze", value, writer.literal([0])), zero) for value in values]
