"""Makes fewer steps of a program: drops unused ones, joins neighbours, and writes results where they are wanted.

Only a loop's carries are written twice, and that is at the end of its body. So within one list of steps, a step can
be put off until just before its result is used.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.instructions import RUN, Op
from seqx.runtime.programs.steps import Step, walk
from seqx.runtime.programs.tensors import Buffer, Tensor

_ROUNDINGS = (Op.FLOOR, Op.ROUND, Op.FMOD)


def simplify(steps: list[Step]) -> None:
    _drop_unused(steps)
    _Joiner(steps).join(steps)
    _drop_unused(steps)
    _share_left_sides(steps)
    _write_in_place(steps)


def _drop_unused(steps: list[Step]) -> None:
    writers: dict[Buffer, list[Step]] = defaultdict(list)
    for step in walk(steps):
        for x in step.written:
            writers[x.buffer].append(step)
    waiting, needed = [step for step in walk(steps) if step.op is Op.STORE], set()
    while waiting:
        needed.add(step := waiting.pop())
        waiting += [writer for x in step.read for writer in writers.pop(x.buffer, ())]

    def keep(level: list[Step]) -> list[Step]:
        level[:] = [step for step in level if step in needed or keep(step.body)]
        return level

    keep(steps)


def _is_whole(x: Tensor) -> bool:
    return not x.is_constant and not x.advance and x.offset == 0 and x.size == x.buffer.size


def _is_number(x: Tensor, number: float) -> bool:
    return x.is_constant and bool(np.all(t.unbroadcast(x).array == number))


def _seen_as(x: Tensor, view: Tensor) -> Tensor:
    """An operand of a flat step, laid out as `view` lays out the whole of another of that step's operands."""
    if not x.is_constant:
        return x.at(view.shape, view.strides)
    if t.unbroadcast(x).size == 1:
        return x.at(view.shape, [0] * view.rank)
    return t.constant(x.array).at(view.shape, view.strides)


class _Joiner:
    def __init__(self, steps: list[Step]) -> None:
        every = list(walk(steps))
        self.reads = Counter(x.buffer for step in every for x in step.read)
        self.writes = Counter(x.buffer for step in every for x in step.written)
        self.is_exact = any(step.op in _ROUNDINGS for step in every)  # then one rounding less could change much

    def join(self, steps: list[Step]) -> None:
        made: dict[Buffer, Step] = {}

        def maker(x: Tensor, *ops: Op) -> Step | None:
            step = made.get(x.buffer)
            is_alone = self.reads[x.buffer] == self.writes[x.buffer] == 1 and _is_whole(x)
            return step if step and is_alone and step.op in ops else None

        for step in steps:
            self.join(step.body)
            if step.op is Op.ADD and step.is_flat():
                self._bias(step, maker)
            if step.op in (Op.ADD, Op.SUB) and not self.is_exact:
                self._multiply_add(step, maker)
            elif step.op is Op.DIV and step.is_flat():
                self._sigmoid(step, maker)
            made |= {x.buffer: step for x in step.written}

    def _bias(self, step: Step, maker: Callable[..., Step | None]) -> None:
        result, first, second = step.operands
        for x, other in ((first, second), (second, first)):
            product = maker(x, Op.PRODUCT)
            if product and _is_number(product.operands[3], 0):
                view = product.operands[0]
                step.operands = [_seen_as(result, view), *product.operands[1:3], _seen_as(other, view)]
                step.op, step.kept = Op.PRODUCT, product.kept
                return

    def _multiply_add(self, step: Step, maker: Callable[..., Step | None]) -> None:
        (result, first, second), joined = step.operands, Op.FMA if step.op is Op.ADD else Op.FMS
        for x, other in ((first, second), (second, first))[joined is Op.FMS :]:
            if not (product := maker(x, Op.MUL)):
                continue
            view, *factors = product.operands
            if (view.shape, view.strides) == (x.shape, x.strides):
                step.op, step.operands = joined, [result, *factors, other]
                return
            if step.is_flat():
                step.op, step.operands = joined, [_seen_as(result, view), *factors, _seen_as(other, view)]
                return

    def _sigmoid(self, step: Step, maker: Callable[..., Step | None]) -> None:
        """A file spells it out where ONNX Runtime's own is too rough."""
        result, above, below = step.operands
        if (add := maker(below, Op.ADD)) is None or not add.is_flat() or not _is_number(add.operands[2], 1):
            return
        if (exp := maker(add.operands[1], Op.EXP)) is None or not exp.is_flat() or not _is_number(above, 1):
            return
        if (negated := maker(exp.operands[1], Op.MUL)) and _is_number(negated.operands[2], -1):
            view, x, _ = negated.operands
            step.op, step.operands = Op.SIGMOID, [_seen_as(result, view), x]


def _share_left_sides(steps: list[Step]) -> None:
    """Products of one vector by several weights become one, whose sums hide each other's latency."""
    every = list(walk(steps))
    writes = Counter(x.buffer for step in every for x in step.written)
    homes: dict[Buffer, Tensor] = {}
    for level in [steps, *(step.body for step in every if step.body)]:
        groups: dict[Tensor, list[Step]] = defaultdict(list)
        for step in level:
            if step.op is Op.PRODUCT:
                result, left, weight, bias = step.operands
                is_single = result.size == result.shape[-2] * result.buffer.size and writes[result.buffer] == 1
                if is_single and result.buffer.size == result.shape[-1] and weight.is_constant and bias.is_constant:
                    groups[left.at(left.shape[-2:-1], left.strides[-2:-1])].append(step)
        for left, (first, *others) in groups.items():
            if others:
                homes |= _side_by_side(left, first, others)
                level[:] = [step for step in level if step not in others]
    for step in every:
        step.operands = [_moved(x, homes[x.buffer]) if x.buffer in homes else x for x in step.operands]


def _side_by_side(left: Tensor, first: Step, others: list[Step]) -> dict[Buffer, Tensor]:
    """Makes the first do the work of all. Gives the place of each one's result."""
    group = [first, *others]
    weights, biases = (
        [np.pad(part, [(0, 0), (0, -part.shape[1] % RUN)]) for part in parts]
        for parts in ([t.known(step.operands[i]).reshape(left.size, -1) for step in group] for i in (2, 3))
    )
    weight, bias = t.constant(np.hstack(weights)), t.constant(np.hstack([part[0] for part in biases]))
    result, starts = t.empty(bias.shape), np.cumsum([0, *(part.shape[1] for part in weights)]).tolist()
    homes = {step.operands[0].buffer: t.narrow(result, 0, at, None) for step, at in zip(group, starts, strict=False)}
    first.operands = [t.broadcast(x, weight.shape) for x in (result, t.unsqueeze(left, 1), weight, bias)]
    return homes


def _moved(x: Tensor, home: Tensor) -> Tensor:
    return replace(x, buffer=home.buffer, offset=x.offset + home.offset)


def _write_in_place(steps: list[Step]) -> None:
    """Where a whole buffer is copied into a run of another, it is made that run."""
    uses: dict[Buffer, list[Step]] = defaultdict(list)
    for step in walk(steps):
        for buffer in {x.buffer for x in step.operands}:
            uses[buffer].append(step)
    order = {step: place for place, step in enumerate(walk(steps))}

    def visit(level: list[Step]) -> None:
        own = set(level)
        for step in list(level):
            visit(step.body)
            if step.op is not Op.SAME or not step.is_flat() or not _is_whole(source := step.operands[1]):
                continue
            target, users = step.operands[0], uses[source.buffer]
            writers = [user for user in users if any(x.buffer is source.buffer for x in user.written)]
            if target.advance or source.buffer is target.buffer or not own.issuperset(writers):
                continue
            if any(order[writer] > order[step] for writer in writers):
                continue
            begins = min(order[writer] for writer in writers)
            others = [user for user in uses[target.buffer] if user is not step and order[user] >= begins]
            if any(_would_see(other, target, writers) for other in others if order[other] < order[step]):
                continue
            # A loop that carries the target would overwrite the value, which others may yet read.
            later = (x for other in others if order[other] > order[step] for x in other.written)
            if any(order[user] > order[step] for user in users) and any(_overlaps(x, target) for x in later):
                continue
            level.remove(step)
            for user in users:
                user.operands = [_moved(x, target) if x.buffer is source.buffer else x for x in user.operands]
            uses[target.buffer] = [user for user in dict.fromkeys(uses[target.buffer] + users) if user is not step]

    visit(steps)


def _would_see(other: Step, target: Tensor, writers: list[Step]) -> bool:
    """Whether a step before the copy would meet the new value in place of the old."""
    seen = [x for x in other.operands if _overlaps(x, target)]
    if writers == [other] and other.op < Op.COPY:  # it reads each element just before it writes it
        result = other.operands[0]
        return any((x.offset, x.strides) != (result.offset + target.offset, result.strides) for x in seen)
    return bool(seen)


def _overlaps(x: Tensor, run: Tensor) -> bool:
    if x.buffer is not run.buffer:
        return False
    low, high = t.reach(x)
    return bool(x.advance) or (low < run.offset + run.size and high >= run.offset)
