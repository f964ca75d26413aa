"""Tests of values whose one outcome is an error. The model then has no answer, so only the other is traced."""

import dis
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch

from seqx.calling.namespaces import is_model_code, is_own
from seqx.exporter.capture.location import instruction, instructions
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, axes_with
from seqx.exporter.ir.node import Node, Origin, coming_from, walk
from seqx.exporter.ir.rewrite import Graph, transform

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


class Assertion(NamedTuple):
    valid: Node
    origin: Origin


def passing_answer() -> bool | None:
    """For the test that Python is making now: the answer that does not lead to a `raise`, if the other must."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not is_own(frame.f_globals.get("__name__")):
            steps, step = instructions(frame.f_code), instruction(frame)
            if step.opname == "TO_BOOL":
                step = _after(step, steps)
            if step.opname.startswith("POP_JUMP") and step.opname.endswith(("TRUE", "FALSE")):
                jumps_on = step.opname.endswith("TRUE")
                if _must_raise(steps[step.argval], steps):
                    return not jumps_on
                return jumps_on if _must_raise(_after(step, steps), steps) else None
            if is_model_code(frame.f_globals):
                break
        frame = frame.f_back
    return None


def _after(step: dis.Instruction, steps: dict[int, dis.Instruction]) -> dis.Instruction:
    offset = step.offset
    while steps[offset] is step or steps[offset].opname == "EXTENDED_ARG":
        offset += 2
    return steps[offset]


def _must_raise(first: dis.Instruction, steps: dict[int, dis.Instruction]) -> bool:
    pending, seen = [first], set()
    while pending:
        step = pending.pop()
        if step.opname.startswith(("RETURN", "YIELD")):
            return False
        if step.offset not in seen and step.opname not in ("RAISE_VARARGS", "RERAISE"):
            seen.add(step.offset)
            pending += [steps[step.argval]] if step.opcode in _JUMPS else []
            pending += [] if step.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD")) else [_after(step, steps)]
    return True


def enforce(graph: Graph, assertions: list[Assertion]) -> tuple[Graph, list[str]]:
    """The graph with the checks that cost little and hold for any chunk, and a note for each of the others.

    Only what is read off the inputs is checked. A test of a computed value could fail by the file's own rounding.
    """
    host = next((node for node in graph.nodes() if node in graph.inputs), None)
    checked, notes = host, dict[str, None]()
    for valid, origin in dict.fromkeys(assertions):
        with coming_from(origin):
            for part in _each_element(valid, True):
                if checked and all(_is_exact(node) and _leaves_time_alone(node) for node in walk([part])):
                    checked = ops.Checked(f"{origin.line} rejects this input")(checked, part)
                else:
                    notes[f"The file does not repeat the check of values at {origin.line}."] = None
    if host and checked and checked is not host:
        graph = graph.mapped(transform(graph.roots, {host: checked}, lambda old, new: None))
    return graph, list(notes)


def _each_element(test: Node, wanted: bool) -> Iterator[Node]:
    """Tests that are true in every element just if this one is as wanted in every element, with fewer reductions."""
    if test.is_(ops.View, ops.Reshape, ops.LogicalNot):
        yield from _each_element(test.args[0], wanted != test.is_(ops.LogicalNot))
    elif test.is_(ops.LogicalAnd if wanted else ops.LogicalOr):
        for part in test.args:
            yield from _each_element(part, wanted)
    elif not wanted and (counted := _counted_by(test)):
        yield from _each_element(counted, False)
    else:
        # Where there is a NaN, an extreme compares as false, whatever the other values are.
        if test.is_(ops.Lt, ops.Le) and (wanted or not test.args[0].dtype.is_floating_point):
            extremes = (ops.Amax, ops.Amin) if wanted else (ops.Amin, ops.Amax)
            low, high = (_reduced_by(kind, side) for kind, side in zip(extremes, test.args, strict=True))
            if (low is None) != (high is None) and not test.rank:
                test = test.op(low or test.args[0], high or test.args[1])
        yield test if wanted else ops.LogicalNot.of(test)


def _reduced_by(kind: type[ops.Reduction], node: Node) -> Node | None:
    node = build.unviewed(node)[0]
    return node.args[0] if node.is_(kind) else None


def _counted_by(test: Node) -> Node | None:
    """The flags of which this says that some are set."""
    flags = _reduced_by(ops.Sum, test.args[1]) if test.is_(ops.Lt) and build.fill_value(test.args[0]) == 0 else None
    return flags.args[0] if flags and flags.is_(ops.Cast) and flags.args[0].dtype is torch.bool else None


def _is_exact(node: Node) -> bool:
    if node.dtype.is_complex:
        return False
    if node.is_constant or node.is_(ops.Input, ops.Layout, ops.Abs, ops.Neg, ops.Amax, ops.Amin):
        return True
    return node.is_(ops.Elementwise, ops.Reduction, ops.Size) and not node.dtype.is_floating_point


def _leaves_time_alone(node: Node) -> bool:
    axes = axes_with(node.shape, TIME)
    if node.op.reads_length(node) or [node.shape[axis] for axis in axes] not in ([], [TIME]):
        return False
    sources = (node.op.source_axes(node, axes[0]) if axes else None) or [None] * len(node.args)
    return all(axes_with(arg.shape, TIME) in ([], [axis]) for arg, axis in zip(node.args, sources, strict=True))
