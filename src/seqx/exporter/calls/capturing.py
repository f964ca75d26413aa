"""Captures a model as its plan says that it is called."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch import nn

from seqx.errors import ExportError
from seqx.exporter.calls.plan import Plan, by_calls
from seqx.exporter.capture.audit.cuts import DependsOnCuts
from seqx.exporter.capture.capture import Captured
from seqx.exporter.example import Example
from seqx.exporter.ir import build
from seqx.exporter.ir.dims import TIME, floor_div
from seqx.exporter.ir.resizing import resized
from seqx.exporter.ir.rewrite import Graph, transform
from seqx.idioms.repeated_calls import Caller
from seqx.runtime.calls import Calls

# From a model, its example, the longest sequence, and any further reason why the length must vary.
Capture = Callable[[nn.Module, Example, int | None, str], tuple[Example, Captured]]

_MOST_NAMES = 6
_OWN_NAMES = re.compile(r"(?<=`)(self\._modules\.model|series\.model|series\.state)\.|_modules\.")
_OWN_LINE = re.compile(r"repeated_calls\.py:\d+")


def capture_calls(
    model: nn.Module, plan: Plan, max_length: int | None, capture: Capture, streams: Callable[[Example, Captured], bool]
) -> tuple[Example, Captured]:
    """One long call is best, if it stands for many and its graph `streams`."""
    if plan.pieces is None:
        return capture(model, plan.example, max_length, "")
    memories = [tensor.untyped_storage().data_ptr() for tensor in plan.memory.written if tensor.numel()]
    if len(set(memories)) < len(memories):  # their copies would not
        raise ExportError(f"{_keeps(plan)}It writes into tensors that share memory. Keep one, and slice it each time.")
    in_pieces = partial(_in_pieces, model, plan, plan.pieces, max_length, capture)
    if plan.whole is None:
        return in_pieces("")
    caller = Caller(model, plan.whole, plan.example.inputs, plan.memory.written, plan.memory.moving)
    try:
        example, captured = capture(caller, plan.example, max_length, "Its length must vary.")
    except DependsOnCuts as found:
        return in_pieces(f" {found}")
    except ExportError:
        return in_pieces(" seqx cannot follow it in a call of any other length.")
    if not streams(example, captured):
        with suppress(ExportError):
            return in_pieces(" seqx cannot stream one long call of it.")
    return example, _described(captured, plan, plan.whole, "")


def _in_pieces(
    model: nn.Module, plan: Plan, calls: Calls, max_length: int | None, capture: Capture, why: str
) -> tuple[Example, Captured]:
    frames = by_calls(plan.example, calls)
    caller = Caller(model, calls, frames.inputs, plan.memory.written)
    try:
        frames, captured = capture(
            caller, frames, max_length and -(-max_length // calls.length), "Its calls must repeat."
        )
    except ExportError as refusal:
        refusal.args = (f"{_keeps(plan)}It was captured in calls{_of_length(calls)}.{why}\n{_plain(str(refusal))}",)
        raise
    if calls.adds_time:
        return frames, _described(captured, plan, calls, why)
    example = replace(plan.example, fixed=frames.fixed, batch=frames.batch, least_batch=frames.least_batch)
    return example, _described(_by_steps(captured, example, calls.length), plan, calls, why)


def _by_steps(captured: Captured, example: Example, length: int) -> Captured:
    """From a graph whose time counts calls, to one that cuts its inputs into calls itself."""
    limits = captured.limits
    if limits.remainder_rule:
        raise ExportError("\n".join(["The model needs particular numbers of calls.", *limits.notes]))
    shortest, longest = (limits.min_length - 1) * length + 1, limits.max_length and limits.max_length * length
    causes = {
        name: f"Counted in calls: {note}" if name.endswith("length") and length > 1 else note
        for name, note in limits.causes.items()
    }
    limits = replace(limits, min_length=shortest, max_length=longest, causes=causes)
    return replace(captured, graph=_framing(captured.graph, example, length), limits=limits)


def _framing(graph: Graph, example: Example, length: int) -> Graph:
    count = floor_div(TIME + length - 1, length)
    graph, inputs, done = resized(graph, lambda size: size.xreplace({TIME: count})), [], {}
    for spec, frames in zip(example.inputs, graph.inputs, strict=True):
        inputs.append(steps := build.graph_input(spec.name, example.shape_of(spec), frames.dtype))
        if TIME.name in spec.shape:
            filled = build.pad(steps, spec.shape.index(TIME.name), 0, count * length - TIME) if length > 1 else steps
            done[frames] = build.reshape(filled, frames.shape)
    return replace(graph, inputs=tuple(inputs)).mapped(transform(graph.roots, done, lambda old, new: None))


def _described(captured: Captured, plan: Plan, calls: Calls, why: str) -> Captured:
    if calls.any_multiple:
        lengths = "any lengths" if calls.length == 1 else f"any multiples of {calls.length} steps"
        meaning = f"Calls of {lengths} give what one long call does, and so does the file."
    elif calls.adds_time:
        meaning = "Each step of the file's time axis is one call."
    else:
        last = " Zeros fill the last." * (calls.length > 1)
        meaning = f"The file gives what calls{_of_length(calls)} do, however it is fed.{last}{why}"
    notes = [_keeps(plan) + meaning]
    if plan.memory.preset:
        notes.append(
            f"The file starts from the values now in {_listed(plan.memory.preset)}. "
            "If earlier calls left them there, reset the model and export it again."
        )
    limits = replace(captured.limits, causes={name: _plain(note) for name, note in captured.limits.causes.items()})
    return replace(captured, notes=(*notes, *captured.notes), limits=limits, calls=calls)


def _plain(text: str) -> str:
    """Without the lines and variables of seqx's own program."""
    return _OWN_NAMES.sub("", _OWN_LINE.sub("The series of calls", text))


def _of_length(calls: Calls) -> str:
    return "" if calls.adds_time else f" of {calls.length} step{'s' * (calls.length > 1)}"


def _keeps(plan: Plan) -> str:
    names = (*(name for name, _ in (plan.pieces or Calls()).carried), *plan.memory.names * plan.memory.matters)
    return f"The model keeps {_listed(names)} from one call to the next. " if names else ""


def _listed(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return ", ".join(f"`{name}`" for name in names[:_MOST_NAMES]) + more
