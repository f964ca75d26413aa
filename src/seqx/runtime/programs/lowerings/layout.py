"""The ops that only move values. Most give a view, which costs nothing."""

import itertools

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.builder import Builder
from seqx.runtime.programs.graph import Node
from seqx.runtime.programs.lowerings.indices import gathered
from seqx.runtime.programs.lowerings.registry import lowers
from seqx.runtime.programs.tensors import Tensor, Unsupported

_MOST_PIECES = 32  # of a lookup at constant places


lowers("Identity")(lambda b, node, x: x)
lowers("Concat")(lambda b, node, *parts: b.concat(parts, node.attributes["axis"]))
lowers("Transpose")(lambda b, node, x: t.transpose(x, node.attributes.get("perm", range(x.rank)[::-1])))


@lowers("Reshape", needs=1)
def reshape(b: Builder, node: Node, x: Tensor, shape: Tensor) -> Tensor:
    if not shape.is_constant:
        return b.reshape(x, node.declared_shape())
    keeps = not node.attributes.get("allowzero")
    sizes = [x.shape[axis] if size == 0 and keeps else size for axis, size in enumerate(t.integers(shape))]
    if -1 in sizes and t.symbols(sizes):
        sizes[sizes.index(-1)] = x.size // max(np.prod([size for size in t.per_row(sizes) if size != -1]).item(), 1)
    return b.reshape(x, sizes)


@lowers("Expand", needs=1)
def expand(b: Builder, node: Node, x: Tensor, shape: Tensor) -> Tensor:
    sizes = tuple(t.integers(shape)) if shape.is_constant else node.declared_shape()
    if len(set(free := t.symbols(sizes := t.common_shape(x.shape, sizes)))) < len(free):
        raise Unsupported("it pairs each row with the others")
    return t.broadcast(x, sizes)


@lowers("Unsqueeze")
def unsqueeze(b: Builder, node: Node, x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted(axis % (x.rank + axes.size) for axis in t.integers(axes)):
        x = t.unsqueeze(x, axis)
    return x


@lowers("Squeeze")
def squeeze(b: Builder, node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = t.integers(axes) if axes else [axis for axis, size in enumerate(x.shape) if size + 0 == 1]
    if any(x.shape[axis] != 1 for axis in chosen):
        raise Unsupported("it drops an axis that is not 1")
    for axis in sorted({axis % x.rank for axis in chosen}, reverse=True):
        x = t.select(x, axis, 0)
    return x


@lowers("Slice")
def slice_(
    b: Builder,
    node: Node,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    chosen = t.integers(axes) if axes else range(starts.size)
    strides = t.integers(steps) if steps else [1] * starts.size
    for axis, start, end, step in zip(chosen, t.integers(starts), t.integers(ends), strides, strict=True):
        x = t.narrow(x, axis, max(start, -x.shape[axis] if step < 0 and x.shape[axis] + 0 else start), end, step)
    return x


@lowers("Split")
def split(b: Builder, node: Node, x: Tensor, sizes: Tensor | None = None) -> list[Tensor]:
    axis, count = node.attributes.get("axis", 0), len(node.outputs)
    lengths = t.integers(sizes) if sizes else [(x.shape[axis] + count - 1) // count] * count
    return [t.narrow(x, axis, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def picked(b: Builder, x: Tensor, axis: int, places: list[int]) -> Tensor:
    """The elements at these places along an axis, as a few evenly spaced runs."""
    runs: list[list[int]] = []
    for place in places:
        if runs and (len(runs[-1]) == 1 or place - runs[-1][-1] == runs[-1][1] - runs[-1][0]):
            runs[-1].append(place)
        else:
            runs.append([place])
    if not 0 < len(runs) <= _MOST_PIECES:
        raise Unsupported("it picks too many scattered places")
    pieces = []
    for run in runs:
        shape, strides, first = list(x.shape), list(x.strides), run[0] * x.strides[axis]
        shape[axis], strides[axis] = len(run), strides[axis] * (run[1] - run[0] if run[1:] else 1)
        pieces.append(x.at(shape, strides, first))
    return b.concat(pieces, axis) if pieces[1:] else pieces[0]


@lowers("Gather")
def gather(b: Builder, node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = node.attributes.get("axis", 0) % x.rank
    if not indices.is_constant:
        return gathered(b, x, indices, axis)
    length = x.shape[axis] + 0
    if not all(-length <= index < length for index in t.integers(indices)):
        raise Unsupported("an index lies outside its table, which must be an error")
    if x.is_constant and not t.symbols(x.shape):
        return t.constant(np.take(t.known(x), t.known(indices), axis))
    found = picked(b, x, axis, [index % length for index in t.integers(indices)])
    return b.reshape(found, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@lowers("Pad")
def pad(
    b: Builder, node: Node, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    amounts, mode = t.integers(pads), node.attributes.get("mode", "constant")
    chosen = t.integers(axes) if axes else range(x.rank)
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        if min(before, after) < 0:
            raise Unsupported("it crops")
        if before + after and mode == "constant":
            fill = b.reshape(value, ()) if value else t.constant(0, x.dtype if x.is_constant else t.FLOAT)
            sides = [
                t.broadcast(fill, (*x.shape[: axis % x.rank], n, *x.shape[axis % x.rank + 1 :]))
                for n in (before, after)
            ]
            x = b.concat([sides[0], x, sides[1]], axis)
        elif before + after:
            x = picked(b, x, axis, np.pad(np.arange(x.shape[axis] + 0), (before, after), mode).tolist())
    return x
