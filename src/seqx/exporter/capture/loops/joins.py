"""`torch.stack` and `torch.cat` of the lists that loops fill."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from seqx.exporter.capture.loops.lift_loops import lifted
from seqx.exporter.capture.loops.record import Collected, Left, Loop, role
from seqx.exporter.capture.loops.row_nodes import every_row, find_rows, mark_of, row_index
from seqx.exporter.capture.sizes import current_sizes
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, tidy, with_size
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.ops.capturing import OfRow
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.ir.stacking import stack
from seqx.exporter.ir.unify import Unifier


def join_steps(parts: list[Node], axis: int, new_axis: bool, running: Loop | None) -> Node | None:
    """None for a list that no loop filled."""
    find, as_sequence = (find_rows, joined_rows) if find_rows(parts) else (_find_run, _as_sequence)
    if (running and find is _find_run) or find(parts) is None:
        return None
    axis %= parts[0].rank + new_axis
    pieces = []
    while parts:
        run = find(parts) or slice(len(parts), len(parts))
        pieces += [build.unsqueeze(part, axis) if new_axis else part for part in parts[: run.start]]
        if parts[run]:
            sequence = as_sequence(parts[run])
            pieces.append(build.move_axis(sequence, 0, axis) if new_axis else merge_steps(sequence, axis))
        parts = parts[run.stop :]
    return build.concat([build.cast(piece, pieces[-1].dtype) for piece in pieces], axis)


def merge_steps(sequence: Node, axis: int) -> Node:
    """The steps, from axis 0, laid end to end along an axis of their own."""
    count, *shape = sequence.shape
    return build.reshape(build.move_axis(sequence, 0, axis), with_size(tuple(shape), axis, count * shape[axis]))


def joined_rows(values: Sequence[Node]) -> Node:
    """The loops that ran within each row are lifted now, so that they can run for all rows at once."""
    loops = max((key.loop.loops_in_rows for key in _loop_values(walk(values))), key=len, default=())
    mark = mark_of(values[0])
    assert mark, "each is the value of a row"
    return every_row(lifted(Graph((), tuple(values)), loops, current_sizes.get()).outputs, mark.count)


def accumulated(last: Node, earlier: Node) -> Node | None:
    """The sum or concatenation over every row, if that is what the same line gave in the last two that were run."""
    op, mark = last.args[0].op, mark_of(last)
    if not isinstance(op, ops.Add | ops.Concat) or not mark:
        return None

    def term(total: Node, row: int) -> tuple[Node, Node] | None:
        """What a row added to, and what it added."""
        if total.op != op or len(total.args) != 2:
            return None
        before, added = total.args[::-1] if total.is_(ops.Add) and not total.args[0].is_(OfRow) else total.args
        return before, replace(mark, row=row)(added)

    third, second = term(last.args[0], 2), term(earlier.args[0], 1)
    if not third or third[0] is not earlier or not second or not _is_first(second[0]):
        return None
    first = second[0].args[0]
    starts: list[tuple[list[Node], Node]] = [([], second[0])]
    if first.op == op and len(first.args) == 2:
        orders = (first.args, first.args[::-1])[: 1 + first.is_(ops.Add)]
        starts += [([before], second[0].op(added)) for before, added in orders if not is_of_a_row(before, mark.count)]
    for before, added in starts:
        with suppress(Refusal):
            rows = joined_rows([added, second[1], third[1]])
            whole = (
                merge_steps(rows, op.axis) if isinstance(op, ops.Concat) else build.squeeze(ops.Sum.over(rows, [0]), 0)
            )
            return op(*before, whole) if before else whole
    return None


def _is_first(value: Node) -> bool:
    return (mark := value.as_(OfRow)) is not None and mark.row == 0


def is_of_a_row(value: Node, count: Dim) -> bool:
    nodes = walk([value])
    return row_index(count) in nodes or any(key.loop.loops_in_rows for key in _loop_values(nodes))


def _loop_values(nodes: Sequence[Node]) -> list[Left | Collected]:
    return [key for key in map(role, nodes) if isinstance(key, Left | Collected)]


def _leftovers(node: Node) -> list[Left]:
    return [key for key in map(role, walk([node])) if isinstance(key, Left)]


def _find_run(parts: Sequence[Node]) -> slice | None:
    """The first stretch of a list that has one element for each step of a loop."""
    leftovers = [_leftovers(part) for part in parts]
    early = [(place, key) for place, keys in enumerate(leftovers) for key in keys if key.step < len(key.loop.steps) - 1]
    if not early:
        return None
    place, anchor = early[0]
    last = len(anchor.loop.steps) - 1

    def has(place: int, step: int) -> bool:
        return 0 <= place < len(parts) and any((key.loop, key.step) == (anchor.loop, step) for key in leftovers[place])

    if anchor.step <= 1 and all(has(place + step - anchor.step, step) for step in range(anchor.step, last + 1)):
        return slice(place, place + last - anchor.step + 1)
    if all(has(place - 1 + last - step, step) for step in range(1, last + 1)):
        return slice(place - 1, place + last - 1 + has(place - 1 + last, 0))
    raise Refusal(
        "joins only some steps of a loop. Append one value in every step (a `.clone()`, if an earlier step made it), "
        "stack them all, then slice"
    )


def _as_sequence(run: Sequence[Node]) -> Node:
    """A run as one tensor with the steps on axis 0. Each element may be the same function of its step's values."""
    columns: dict[Node, list[Left]] = {}
    for element in run:
        unifier = Unifier(lambda node: isinstance(role(node), Left), lambda _, node: isinstance(role(node), Left))
        if not unifier.match(run[-1], element) or element.shape != run[-1].shape:
            raise Refusal("joins steps of a loop that were treated differently. Do that work inside the loop")
        for pattern, value in unifier.matched.items():
            if isinstance(key := role(value), Left):
                columns.setdefault(pattern, []).append(key)
    given = {pattern: _collect(pattern, keys) for pattern, keys in columns.items() if len(set(keys)) > 1}
    stacked = stack([run[-1]], given, next(iter(given.values())).shape[0])
    if stacked is None:
        raise Refusal("applies an operation to each step of a finished loop. Stack the steps first")
    return stacked[0]


def _collect(value: Node, keys: list[Left]) -> Node:
    loop, backward = keys[0].loop, keys[0].step > keys[-1].step
    keys = keys[::-1] if backward else keys
    skipped = keys[0].step
    steps = [key.step for key in keys if key.loop is loop]
    if skipped > 1 or steps != list(range(skipped, len(loop.steps))):
        raise Refusal("joins steps of a loop out of order. Stack them in order, then index the result")
    if len(keys) <= loop.picked:  # the last few would pass for all of them
        raise Refusal("joins only some steps of a loop. Stack them all, then slice the tensor")
    key = Collected(loop, (*[None] * skipped, *(key.ordinal for key in keys)))
    sequence = build.variable((tidy(loop.count - skipped), *value.shape), value.dtype, key)
    return ops.Flip(0)(sequence) if backward else sequence
