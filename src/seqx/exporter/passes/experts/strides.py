"""Recognises indices that only count through the cells of a grid, and reads or writes at them with no look-up."""

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, Shape, at_most, product, quotient, tidy
from seqx.exporter.ir.node import Node

Strides = tuple[Dim, ...]  # the value at a place is the sum of its coordinates times these


def counting(shape: Shape) -> Node:
    return build.reshape(build.iota(product(shape)), shape)


def number_in(node: Node) -> Dim | None:
    """The one integer or size that fills it."""
    while node.is_(ops.View, ops.Expand):
        node = node.args[0]
    if size := node.as_(ops.Size):
        return size.formula
    return None if node.dtype.is_floating_point else build.fill_value(node)


def strides_of(node: Node) -> Strides | None:
    found = None if node.dtype.is_floating_point else _strides(node)
    return found and tuple(0 if size == 1 else tidy(step) for size, step in zip(node.shape, found, strict=True))


def _strides(node: Node) -> Strides | None:
    if node.is_(ops.Iota):
        return (1,)
    if number_in(node) == 0:
        return (0,) * node.rank
    if node.is_(ops.Where):
        holds = _truth(node.args[0])
        return None if holds is None else strides_of(node.args[1 if holds else 2])
    if node.is_(ops.Mul):
        for factor, other in (node.args, node.args[::-1]):
            if (number := number_in(factor)) is not None and at_most(0, number) and (inner := strides_of(other)):
                return tuple(step * number for step in inner)
    kinds = (ops.View, ops.Expand, ops.Reshape, ops.Add, ops.Sub, ops.Fmod, ops.Remainder, ops.FloorDivide)
    if not node.is_(*kinds) or not (first := strides_of(source := node.args[0])):
        return None
    if view := node.as_(ops.View):
        return tuple(0 if axis is None else first[axis] for axis in view.axes)
    if node.is_(ops.Expand):
        return first
    if node.is_(ops.Reshape):
        return _reshaped(first, source.shape, node.shape)
    if node.is_(ops.Add, ops.Sub):
        sign, second = 1 if node.is_(ops.Add) else -1, strides_of(node.args[1])
        total = second and tuple(a + sign * b for a, b in zip(first, second, strict=True))
        return total if total and all(at_most(0, step) for step in total) else None
    if (divisor := number_in(node.args[1])) is None or not at_most(1, divisor):
        return None
    whole = [quotient(step, divisor) for step in first]
    rest = tuple(step if part is None else 0 for step, part in zip(first, whole, strict=True))
    if not at_most(_largest(rest, source.shape) + 1, divisor):
        return None
    return tuple(part or 0 for part in whole) if node.is_(ops.FloorDivide) else rest


def _largest(strides: Strides, shape: Shape) -> Dim:
    return tidy(sum(step * (size - 1) for step, size in zip(strides, shape, strict=True)))


def groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes in two shapes that hold the same elements. Axes of size 1 are left out."""
    found: list[tuple[list[int], list[int]]] = []
    before, after = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    while before and after:
        cuts = ((i, j) for i in range(1, len(before) + 1) for j in range(1, len(after) + 1))
        equal = (cut for cut in cuts if product(old[: before[cut[0] - 1] + 1]) == product(new[: after[cut[1] - 1] + 1]))
        i, j = next(equal, (len(before), len(after)))
        found.append((before[:i], after[:j]))
        before, after = before[i:], after[j:]
    return found


def _reshaped(strides: Strides, old: Shape, new: Shape) -> Strides | None:
    result: list[Dim] = [0] * len(new)
    for before, after in groups(old, new):
        unit = strides[before[-1]]
        if any(strides[axis] != product([unit, *old[axis + 1 : before[-1] + 1]]) for axis in before):
            return None
        for axis in after:
            result[axis] = product([unit, *new[axis + 1 : after[-1] + 1]])
    return tuple(result)


def _truth(test: Node) -> bool | None:
    """Of the tests that an index lies within its axis."""
    if test.is_(ops.View, ops.Expand, ops.Reshape):
        return _truth(test.args[0])
    if test.is_(ops.LogicalAnd):
        return all(map(_truth, test.args)) or None
    ends = [_range(arg) for arg in test.args] if test.is_(ops.Lt, ops.Le) else [None, None]
    if not ends[0] or not ends[1]:
        return None
    (least, most), (low, high), gap = ends[0], ends[1], int(test.is_(ops.Lt))
    return True if at_most(most + gap, low) else False if at_most(high + 1 - gap, least) else None


def _range(node: Node) -> tuple[Dim, Dim] | None:
    if (number := number_in(node)) is not None:
        return number, number
    return (0, _largest(strides, node.shape)) if (strides := strides_of(node)) else None


def covering_axes(indices: Node, size: Dim) -> list[int] | None:
    """The axes, slowest first, along which the indices count once through an axis of this size."""
    if not (strides := strides_of(indices)):
        return None
    order: list[int] = []
    while len(order) < sum(step != 0 for step in strides):
        step = product(indices.shape[axis] for axis in order)
        if step not in strides:
            return None
        order.insert(0, strides.index(step))
    return order if product(indices.shape[axis] for axis in order) == size else None


def spliced(shape: Shape, axis: int, sizes: Shape, count: int = 1) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + count :])


def on_grid(table: Node, axis: int, grid: Shape, order: list[int]) -> Node:
    """What the indices of `covering_axes` look up, with a size of 1 where they stay the same."""
    apart = build.reshape(table, spliced(table.shape, axis, tuple(grid[place] for place in order)))
    own = [axis + order.index(place) if place in order else None for place in range(len(grid))]
    return build.view(apart, [*range(axis), *own, *range(axis + len(order), apart.rank)])


def off_grid(values: Node, axis: int, rank: int, order: list[int], shape: Shape) -> Node:
    """The reverse of `on_grid`, for a grid of this rank and a table of this shape."""
    own = [axis + place for place in order]
    return build.reshape(build.view(values, [*range(axis), *own, *range(axis + rank, values.rank)]), shape)
