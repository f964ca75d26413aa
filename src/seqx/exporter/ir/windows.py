"""A window that slides along one axis, and what it reads there, in slices and look-ups."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, Dim, floor_div, is_static, mentions, tidy, with_size
from seqx.exporter.ir.node import Node

_MOST_SLICES = 16


class Window(NamedTuple):
    width: Dim = 1
    stride: Dim = 1
    dilation: int = 1
    before: Dim = 0  # the padding at each end
    after: Dim = 0

    @property
    def reach(self) -> Dim:
        """From the first place that it reads to the last."""
        return tidy(self.dilation * (self.width - 1))

    @property
    def is_idle(self) -> bool:
        """Whether each place of the result reads just that place."""
        return (self.width, self.stride, self.before, self.after) == (1, 1, 0, 0)

    def count(self, size: Dim) -> Dim:
        """How many places it takes on an axis of this size."""
        return tidy(floor_div(size + self.before + self.after - self.reach - 1, self.stride) + 1)


def taps(x: Node, axis: int, window: Window, fill: Any = 0) -> list[Node]:
    """For each place within the window, what it reads as the window slides."""
    padded = build.pad(x, axis, window.before, window.after, fill)
    span, starts = padded.shape[axis] - window.reach, range(0, window.reach + 1, window.dilation)
    return [build.narrow(padded, axis, start, start + span, window.stride) for start in starts]


def framed(x: Node, axis: int, window: Window, place: int, fill: Any = 0) -> Node:
    """Each window's contents, on a new axis at `place`."""
    size = x.shape[axis]
    if window._replace(stride=1) == Window(size):
        return build.move_axis(build.unsqueeze(x, axis), axis + 1, place)
    may_stream = mentions(size, TIME)  # slices can, and a look-up cannot
    if may_stream and is_static(*window) and window.stride > 1 and window.width > 2:
        padded = build.pad(x, axis, window.before, window.after, fill)
        return build.move_axis(_framed_by_blocks(padded, axis, window._replace(before=0, after=0)), axis + 1, place)
    if is_static(*window) and (window.width <= _MOST_SLICES or may_stream):
        return build.concat([build.unsqueeze(tap, place) for tap in taps(x, axis, window, fill)], place)
    starts = build.unsqueeze(ops.Mul.of(build.iota(window.count(size)), window.stride), 1)
    places = ops.Add.of(starts, ops.Mul.of(build.iota(window.width), window.dilation))
    return looked_up(build.pad(x, axis, window.before, window.after, fill), axis, places, place)


def _framed_by_blocks(x: Node, axis: int, window: Window) -> Node:
    """A window is a few blocks as long as the stride. The last ends where it does, so no later step is read."""
    stride, count, (blocks, spare) = window.stride, window.count(x.shape[axis]), divmod(window.reach, window.stride)
    spare = stride - 1 - spare
    x = build.narrow(build.pad(x, axis, spare, 0), axis, 0, (count + blocks) * stride)
    x = build.reshape(x, (*x.shape[:axis], count + blocks, stride, *x.shape[axis + 1 :]))
    frames = build.concat([build.narrow(x, axis, first, first + count) for first in range(blocks + 1)], axis + 1)
    return build.narrow(frames, axis + 1, spare, frames.shape[axis + 1], window.dilation)


def looked_up(x: Node, axis: int, places: Node, place: int) -> Node:
    """The same for windows that are listed, as places [windows, width]."""
    return build.move_axis(build.gather(x, places, axis), axis + 1, place)


def combined(x: Node, windows: Sequence[Window], op: "type[ops.Binary]", fill: Any = 0) -> Node:
    """Each window's contents joined by `op`. The windows are those of the last axes."""
    for axis, window in enumerate(windows, x.rank - len(windows)):
        x = reduce(op.of, taps(x, axis, window, fill))
    return x


def overlap_added(frames: Node, axis: int, window: Window) -> Node:
    """The sum of windows put back where they were read, with the padding.

    Axis `axis` counts the windows and the next has their contents. It is dropped.
    """
    stride, count, outer, inner = window.stride, frames.shape[axis], frames.shape[:axis], frames.shape[axis + 2 :]
    spread = build.pad(build.unsqueeze(frames, axis + 2), axis + 2, 0, window.dilation - 1)
    spread = build.reshape(spread, with_size(frames.shape, axis + 1, window.width * window.dilation))
    # Pieces as long as the stride tile the result, so there is one term for each piece and not for each place.
    last = window.reach // stride
    spread = build.pad(spread, axis + 1, 0, -spread.shape[axis + 1] % stride)
    spread, terms = build.pad(spread, axis, last, last), []
    for piece in sorted({start // stride for start in range(0, window.reach + 1, window.dilation)}):
        part = build.narrow(spread, axis + 1, piece * stride, (piece + 1) * stride)
        terms.append(build.narrow(part, axis, last - piece, count + 2 * last - piece))
    return build.reshape(reduce(ops.Add.of, terms), (*outer, (count + last) * stride, *inner))


def along(values: Node, axis: int, rank: int) -> Node:
    """So that its axes broadcast against those from `axis` on."""
    return build.view(values, [*[None] * axis, *range(values.rank), *[None] * (rank - axis - values.rank)])
