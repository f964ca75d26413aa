"""`ys = torch.cat([ys, y])` in a loop: a tensor that grows by a piece in each step, and stands for a list."""

from seqx.exporter.capture.loops.index_steps import at_first_step
from seqx.exporter.capture.loops.joins import merge_steps
from seqx.exporter.capture.loops.record import Carried, Collected, Loop, role
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node

_UNEVEN = "grows a tensor unevenly in a loop. Append to a list, and stack it afterwards"


def _axis(value: Node) -> int:
    joined = value.as_(ops.Concat)
    assert joined, "only a concatenation grows"
    return joined.axis


def _piece(value: Node) -> Node:
    return build.concat(value.args[1:], _axis(value))


def _extends(value: Node) -> Carried | None:
    key = role(value.args[0]) if value.is_(ops.Concat) else None
    return key if isinstance(key, Carried) and key.age == 1 else None


def growing(loop: Loop) -> list[int]:
    """The places, among the latest step's values, of those that extend their own predecessor."""
    return [place for place, value in enumerate(loop.steps[-1]) if (key := _extends(value)) and key.ordinal == place]


def repeats(loop: Loop) -> bool:
    """Whether the last two steps did the same, but for how far their tensors had grown."""
    if len(loop.steps) < 2 or len(loop.steps[-2]) != len(loop.steps[-1]):
        return False
    grown = growing(loop)
    return all(
        old is new or (place in grown and _extends(old) and _piece(old) is _piece(new))
        for place, (old, new) in enumerate(zip(*loop.steps[-2:], strict=True))
    )


def fully_grown(loop: Loop, place: int) -> Node:
    """The tensor after every step. From here on, the loop's record holds its pieces instead."""
    axis, places = _axis(loop.steps[-1][place]), [place]
    for values in loop.steps[:0:-1]:
        if not (key := _extends(values[places[0]])):
            raise Refusal(_UNEVEN)
        piece = values[places[0]] = _piece(values[places[0]])
        places.insert(0, key.ordinal)
    first, head = loop.steps[0][places[0]], []
    if first.shape != piece.shape and first.is_(ops.Concat):
        head, loop.steps[0][places[0]] = [at_first_step(first.args[0], loop)], _piece(first)
    if loop.steps[0][places[0]].shape != piece.shape:
        raise Refusal(_UNEVEN)
    sequence = build.variable((loop.count, *piece.shape), piece.dtype, Collected(loop, tuple(places)))
    return build.concat([*head, merge_steps(sequence, axis)], axis)
