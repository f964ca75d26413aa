"""The compiler's values: strided views of buffers. A program is compiled for one row, so every size is known."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

FLOAT, BOOL = np.dtype(np.float32), np.dtype(np.bool_)
COUNT = np.dtype([("count", FLOAT)])  # integers from 0 that a program has made, and so are exact as floats


class Unsupported(Exception):
    """No program can hold this, so ONNX Runtime keeps it."""


@dataclass(frozen=True)
class Free:
    """An axis of `outer * symbol * inner` elements. The kernel runs the program for each of the symbol's rows."""

    symbol: str
    outer: int = 1
    inner: int = 1

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unsupported(f"it works along {self.symbol}")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __mod__ = __index__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse


Dim = Any  # an int or a Free; arithmetic on the second is refused as it happens
Shape = tuple[Dim, ...]


def per_row(shape: Sequence[Dim]) -> tuple[int, ...]:
    if Free not in map(type, shape):
        return tuple(shape)
    return tuple([size.outer * size.inner if isinstance(size, Free) else size for size in shape])


def symbols(shape: Sequence[Dim]) -> list[str]:
    return [size.symbol for size in shape if isinstance(size, Free)]


@dataclass(eq=False)
class Buffer:
    size: int
    values: np.ndarray | None = None  # flat, if it is a constant


@dataclass(unsafe_hash=True, slots=True)  # never changed, but a frozen one is slow to make
class Tensor:
    buffer: Buffer
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0
    dtype: np.dtype = FLOAT  # as the graph has it; a program holds every type as floats
    advance: int = 0  # of the offset, on each turn of the loop at `depth`
    depth: int = 0

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(per_row(self.shape))

    @property
    def is_constant(self) -> bool:
        return self.buffer.values is not None

    @property
    def array(self) -> np.ndarray | None:
        """A constant's values."""
        if (values := self.buffer.values) is None:
            return None
        unit = values.itemsize
        strides = [stride * unit for stride in self.strides]
        return np.ndarray(per_row(self.shape), values.dtype, values.data, self.offset * unit, strides)

    def at(self, shape: Sequence[Dim], strides: Sequence[int], moved: int = 0) -> "Tensor":
        return Tensor(
            self.buffer, tuple(shape), tuple(strides), self.offset + moved, self.dtype, self.advance, self.depth
        )


def dense_strides(shape: Sequence[Dim], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """`order` has the axes from the outermost in memory to the innermost."""
    strides, stride, sizes = [0] * len(shape), 1, per_row(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], stride = stride, stride * sizes[axis]
    return tuple(strides)


def empty(shape: Sequence[Dim], dtype: np.dtype = FLOAT, order: Sequence[int] | None = None) -> Tensor:
    if len(set(free := symbols(shape))) < len(free):
        raise Unsupported("it pairs each row with the others")
    return Tensor(Buffer(math.prod(per_row(shape))), tuple(shape), dense_strides(shape, order), 0, dtype)


def constant(values: Any, dtype: Any = None) -> Tensor:
    array = np.asarray(values, dtype, order="C")
    return Tensor(Buffer(array.size, array.reshape(-1)), array.shape, dense_strides(array.shape), 0, array.dtype)


def known(x: Tensor) -> np.ndarray:
    if (array := x.array) is None or symbols(x.shape):
        raise Unsupported("it needs a constant")
    return array


def integers(x: Tensor) -> list[int]:
    return [int(value) for value in known(x).reshape(-1)]


def is_dense(x: Tensor) -> bool:
    pairs = zip(per_row(x.shape), x.strides, dense_strides(x.shape), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in pairs)


def reach(x: Tensor) -> tuple[int, int]:
    """Its first and last place in its buffer."""
    spans = [(size - 1) * stride for size, stride in zip(per_row(x.shape), x.strides, strict=True)]
    return x.offset + sum(min(span, 0) for span in spans), x.offset + sum(max(span, 0) for span in spans)


def retyped(x: Tensor, dtype: np.dtype) -> Tensor:
    return replace(x, dtype=dtype)


def count_type(dtype: np.dtype, largest: float = math.inf) -> np.dtype:
    """COUNT, with the graph's own type and a bound."""
    return np.dtype(COUNT, metadata={"type": dtype, "largest": largest})


def largest_count(x: Tensor) -> float:
    return x.dtype.metadata["largest"] if x.dtype.metadata else math.inf


def counted(x: Tensor) -> Tensor:
    """A constant of small integers from 0 as COUNT, and anything else as it is."""
    values = unbroadcast(x).array if x.dtype.kind == "i" and x.size else None
    if values is None or not 0 <= values.min() <= values.max() < 1 << 24:
        return x
    return retyped(x, count_type(x.dtype, int(values.max())))


def shared_type(parts: Sequence[Tensor]) -> np.dtype:
    """Of a value that takes its elements from all of these."""
    if all(x.dtype != COUNT for x in parts):
        return next((x.dtype for x in parts if not x.is_constant), parts[0].dtype)
    if any(x.dtype.metadata is None for x in map(counted, parts)):
        raise Unsupported("it mixes integers that are exact as floats with others")
    return count_type(counted(parts[0]).dtype.metadata["type"], max(largest_count(counted(x)) for x in parts))  # type: ignore[index]


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted([axis % len(x.shape) for axis in order]) != list(range(len(x.shape))):
        raise Unsupported("its axes are not a permutation")
    return x.at([x.shape[axis] for axis in order], [x.strides[axis] for axis in order])


def swap_last(x: Tensor) -> Tensor:
    return transpose(x, [*range(x.rank - 2), -1, -2])


def unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis %= x.rank + 1
    return x.at((*x.shape[:axis], 1, *x.shape[axis:]), (*x.strides[:axis], 0, *x.strides[axis:]))


def select(x: Tensor, axis: int, index: int) -> Tensor:
    axis %= x.rank
    if not 0 <= index < x.shape[axis]:
        raise Unsupported("an index lies outside its axis")
    shape, strides = ((*part[:axis], *part[axis + 1 :]) for part in (x.shape, x.strides))
    return x.at(shape, strides, index * x.strides[axis])


def narrow(x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
    """As Python's slices."""
    kept, shape, strides = range(x.shape[axis])[start:stop:step], list(x.shape), list(x.strides)
    shape[axis], strides[axis] = len(kept), x.strides[axis] * step
    return x.at(shape, strides, kept[0] * x.strides[axis] if kept else 0)


def windows(x: Tensor, axis: int, size: int, step: int = 1, dilation: int = 1) -> Tensor:
    """The axis counts the windows, and a new last axis runs through each."""
    shape, strides = list(x.shape), list(x.strides)
    shape[axis], strides[axis] = max((x.shape[axis] - (size - 1) * dilation - 1) // step + 1, 0), strides[axis] * step
    return x.at((*shape, size), (*strides, x.strides[axis] * dilation))


@functools.lru_cache(1024)
def common_shape(*shapes: Shape) -> Shape:
    rank, common = max(map(len, shapes)), []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        if len(wide := set(sizes) - {1}) > 1:
            raise Unsupported(f"it broadcasts {sizes}")
        common.append(wide.pop() if wide else 1)
    return tuple(common)


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    if common_shape(x.shape, shape) != shape:
        raise Unsupported(f"{x.shape} does not broadcast to {shape}")
    strides = [0 if size == 1 else stride for size, stride in zip(x.shape, x.strides, strict=True)]
    return x.at(shape, [0] * (len(shape) - x.rank) + strides)


def unbroadcast(x: Tensor) -> Tensor:
    """Without its repeats."""
    pairs = zip(x.shape, x.strides, strict=True)
    return x.at([size if stride or isinstance(size, Free) else min(size, 1) for size, stride in pairs], x.strides)


def merged(sizes: Sequence[int], *strides: Sequence[int]) -> tuple[list[int], list[list[int]]]:
    """The fewest axes that visit the same elements in the same order, for each of several views."""
    counts: list[int] = []
    steps: list[list[int]] = [[] for _ in strides]
    for axis, size in enumerate(sizes):
        if size == 1:
            continue
        if counts and all(new[-1] == old[axis] * size for new, old in zip(steps, strides, strict=True)):
            size *= counts.pop()
            for new in steps:
                new.pop()
        counts.append(size)
        for new, old in zip(steps, strides, strict=True):
            new.append(old[axis])
    return counts, steps


def reshaped(x: Tensor, shape: Shape) -> Tensor | None:
    """If no copy is needed."""
    counts, (steps,) = merged(per_row(x.shape), x.strides)
    strides, left, stride = [], 1, 0
    for size in reversed(per_row(shape) if x.size else ()):
        if left == 1 and size > 1:
            left, stride = counts.pop(), steps.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return x.at(shape, strides[::-1] if x.size else dense_strides(shape))


def resolved(old: Shape, new: Sequence[Dim]) -> Shape:
    """The shape that a reshape gives. `new` may have -1 once, and any Free stands for an axis with the rows in it."""
    open_axes = [axis for axis, size in enumerate(new) if size == -1 or isinstance(size, Free)]
    free, shape, total = [axis for axis, size in enumerate(old) if isinstance(size, Free)], list(new), _count(old)
    if len(open_axes) == 1:
        shape[open_axes[0]] = total // max(_count([size for size in new if size != new[open_axes[0]]]), 1)
    elif any(shape[axis] not in old for axis in open_axes) or symbols(new) != symbols(old):
        raise Unsupported("it reshapes its rows")
    if _count(shape) != total or min(per_row(shape), default=0) < 0 or (free and len(free) != len(open_axes)):
        raise Unsupported(f"it cannot reshape {old} to {tuple(new)}")
    for source, target in zip(free, open_axes, strict=False):
        # The rows must keep their place in the flat order.
        before, (size,) = _count(old[:source]) * old[source].outer, per_row(shape[target : target + 1])
        outer, rest = divmod(before, max(_count(shape[:target]), 1))
        if rest or not outer or size % outer:
            raise Unsupported("it mixes its rows with other axes")
        shape[target] = Free(old[source].symbol, outer, size // outer)
    return tuple(shape)


def _count(shape: Sequence[Dim]) -> int:
    return math.prod(per_row(shape))
