"""Runs a chain of steps over large tensors a slice at a time, so that its values stay in the first cache."""

from collections import Counter, defaultdict
from dataclasses import replace

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.instructions import MOST_DEPTH, Op
from seqx.runtime.programs.steps import Step, walk
from seqx.runtime.programs.tensors import Buffer, Tensor

_SLICE_FLOATS = 2048
_ALONG, _ACROSS = (Op.SUM_ALONG, Op.MAX_ALONG), (Op.SUM_ACROSS, Op.MAX_ACROSS)


def tile(steps: list[Step]) -> None:
    uses = Counter(x.buffer for step in walk(steps) for x in step.operands)

    def visit(level: list[Step], depth: int) -> None:
        for step in level:
            visit(step.body, depth + 1)
        place = 0
        while depth < MOST_DEPTH and place < len(level):
            if turns := _turns(level[place]):
                level[place:] = _as_loop(level[place:], turns, uses)
            place += 1

    visit(steps, 0)


def _outermost(step: Step) -> int:
    return next((axis for axis, size in enumerate(step.operands[0].shape) if size > 1), -1)


def _turns(step: Step) -> int | None:
    if step.op >= Op.COPY or (size := step.operands[0].size) < 3 * _SLICE_FLOATS:
        return None
    lines = step.operands[0].shape[_outermost(step)]
    fewest = -(-size // _SLICE_FLOATS)
    return next((turns for turns in range(fewest, min(lines, 8 * fewest) + 1) if lines % turns == 0), None)


def _sliced(step: Step, turns: int) -> tuple[Step, list[Step]] | None:
    """The step for one slice, and any that must follow the last."""
    if (step.op >= Op.COPY and step.op not in _ALONG + _ACROSS) or any(x.advance for x in step.operands):
        return None
    axis, shape = _outermost(step), step.operands[0].shape
    if axis < 0 or shape[axis] % turns or (step.op in _ALONG and axis == len(shape) - 1):
        return None
    lines = shape[axis] // turns
    parts = [replace(t.narrow(x, axis, 0, lines), advance=x.strides[axis] * lines) for x in step.operands]
    if step.op not in _ACROSS or axis != len(shape) - 2:
        return replace(step, operands=parts), []
    # Each slice is reduced alone, and then those results are.
    partial = t.empty((turns, shape[-1]))
    first = replace(t.broadcast(t.select(partial, 0, 0), parts[0].shape), advance=shape[-1])
    result = step.operands[0].at(partial.shape, (0, step.operands[0].strides[-1]))
    last = replace(step, operands=[result, partial, t.broadcast(t.constant(1, t.FLOAT), partial.shape)])
    return replace(step, operands=[first, *parts[1:]]), [last]


def _stay_in_their_slice(views: list[Tensor]) -> bool:
    ends = [end for x in views for end in t.reach(x)]
    return all(x.advance == views[0].advance > max(ends) - min(ends) for x in views)


def _as_loop(steps: list[Step], turns: int, uses: Counter[Buffer]) -> list[Step]:
    """The same steps, with a loop in place of the first and of those that can join it. The others wait."""
    body: list[Step] = []
    waiting: list[Step] = []
    views: dict[Buffer, list[Tensor]] = defaultdict(list)
    written: set[Buffer] = set()
    for step in steps:
        if step.body or len(waiting) > 16:
            waiting += steps[steps.index(step) :]
            break
        reads, writes = ({x.buffer for x in part} for part in (step.read, step.written))
        must_wait = any(
            x.buffer in writes or (x.buffer in reads and x in other.written)
            for other in waiting
            for x in other.operands
        )
        sliced = None if must_wait or (body and not reads & written) else _sliced(step, turns)
        own = sliced[0].operands if sliced else []
        changing = (written | {x.buffer for x in own[:1]}) & {x.buffer for x in own}
        if sliced and all(_stay_in_their_slice([*views[b], *(x for x in own if x.buffer is b)]) for b in changing):
            body.append(sliced[0])
            waiting += sliced[1]
            written.add(own[0].buffer)
            for x in own:
                views[x.buffer].append(x)
        elif body:
            waiting.append(step)
        else:
            return steps
    if len(body) < 2:
        return steps
    # What only the loop uses needs room for one slice.
    inner = {b: Buffer(max(t.reach(x)[1] for x in views[b]) + 1) for b in written if len(views[b]) == uses[b]}
    for step in body:
        step.operands = [
            replace(x, buffer=inner[x.buffer], advance=0) if x.buffer in inner else x for x in step.operands
        ]
    return [Step(Op.LOOP, [], count=turns, body=body), *waiting]
