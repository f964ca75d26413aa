"""Makes a file refuse the sizes that its manifest rules out, whatever program runs it."""

from dataclasses import dataclass
from functools import reduce
from typing import Literal

import onnx_ir as ir
import sympy

from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.onnx_writer import Writer
from seqx.runtime.manifest import POSITION, Manifest


@dataclass(frozen=True)
class Guard:
    message: str
    size: sympy.Symbol
    test: Literal[">", "<", "%"]  # that a size outside the limit passes
    limit: int  # or the period
    remainders: tuple[int, ...] = ()  # that are allowed
    earlier: str | None = None  # the input that holds each row's steps before this chunk


def guards_of(manifest: Manifest) -> list[Guard]:
    """A stream's chunk may have a length that no whole sequence may, since more can follow. A step's batch is fixed."""
    guards, by_steps = [], manifest.has_axis(TIME.name) and not manifest.hop  # with a hop, the graph's clock checks
    if (longest := manifest.max_length) and by_steps:
        earlier = next((state.past for state in manifest.states if state.name == POSITION), None)
        guards.append(Guard(f"max_length: this model takes at most {longest} steps", TIME, ">", longest, (), earlier))
    if (shortest := manifest.min_length) > 1 and not manifest.streamable:
        guards.append(Guard(f"min_length: this model needs at least {shortest} steps", TIME, "<", shortest))
    if (rule := manifest.remainder_rule) and not manifest.streamable:
        message = f"length_period: this model needs a length that is {rule}"
        guards.append(Guard(message, TIME, "%", manifest.length_period, manifest.length_remainders))
    if (fewest := manifest.min_batch) > 1 and not manifest.step_batch:
        guards.append(Guard(f"min_batch: this model needs a batch of at least {fewest}", BATCH, "<", fewest))
    if (widest := manifest.max_batch) and manifest.has_axis(BATCH.name) and not manifest.step_batch:
        guards.append(Guard(f"max_batch: this model takes a batch of at most {widest}", BATCH, ">", widest))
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
        limit = writer.literal(guard.limit)
        if guard.test == "%":
            table = writer.literal([left not in guard.remainders for left in range(guard.limit)])
            broken = op("Gather", table, op("Mod", size, limit))
        else:
            broken = op("Cast", op("Greater" if guard.test == ">" else "Less", size, limit), to=ir.DataType.INT64)
        passed = op("Gather", writer.literal([0]), broken)
        writer.root[-1].name = guard.message
        zeros.append(op("ReduceSum", passed, keepdims=0))
    zero = reduce(lambda a, b: op("Add", a, b), zeros)
    return [op("Gather", op("Unsqueeze", value, writer.literal([0])), zero) for value in values]
