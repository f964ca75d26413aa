"""The arithmetic of a file with a hop: which calls a sequence takes, and which steps of their outputs count."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from seqx.runtime.inputs import along
from seqx.runtime.manifest import CAPACITY, LENGTH, TIME, Manifest, Output, Shape, State
from seqx.runtime.state import initial_values

_RING_PIECE = 128


def output_length(manifest: Manifest, spec: Output, length: int) -> int:
    """Of a whole sequence."""
    if not manifest.hop:
        return length
    hops, rest = divmod(length, manifest.hop)
    return max(hops * manifest.per_hop(spec) + spec.lengths[rest], 0) if length else 0


def hops_run(manifest: Manifest, steps: int, ended: bool = False) -> int:
    """How many hops have gone through the graph once so many steps have come."""
    hop, edges = manifest.hop or 1, [0, *accumulate(manifest.first_calls)]
    if not ended:
        hops = (steps + manifest.lead) // hop
        return hops if hops >= edges[-1] else max(edge for edge in edges if edge <= hops)
    needed = [(output_length(manifest, spec, steps) + spec.delay, manifest.per_hop(spec)) for spec in manifest.outputs]
    hops = max(-(-count // per_hop) for count, per_hop in [(steps + manifest.lead, hop), *needed]) if steps else 0
    return hops if hops >= edges[-1] else min(edge for edge in edges if edge >= hops)


def steps_given(manifest: Manifest, spec: Output, steps: int, ended: bool = False) -> int:
    """How many steps of an output are ready once so many steps have come."""
    if ended:
        return output_length(manifest, spec, steps)
    return max(hops_run(manifest, steps) * manifest.per_hop(spec) - spec.delay, 0)


def opening_hops(manifest: Manifest) -> int:
    """After these, a call may have any size, and every step that it gives counts."""
    return max(sum(manifest.first_calls), *(-(-spec.delay // manifest.per_hop(spec)) for spec in manifest.outputs))


def calls(manifest: Manifest, start: int, stop: int, most: int) -> Iterator[range]:
    """The hops of each call."""
    edges = list(accumulate(manifest.first_calls))
    while start < stop:
        end = next((edge for edge in edges if edge > start), min(start + (1 if manifest.step_batch else most), stop))
        yield range(start, end)
        start = end


def most_hops(manifest: Manifest) -> int | None:
    """That one call may take, if a cache is a ring."""
    is_ring = any(state.window for state in manifest.states)
    return max(_RING_PIECE // manifest.hop_slots, *manifest.first_calls, 1) if is_ring else None


def with_room(manifest: Manifest, state: Sequence[np.ndarray], hops: int) -> list[np.ndarray]:
    """With caches for so many hops. A ring keeps one size, since the places of its steps depend on that."""

    def resized(spec: State, value: np.ndarray) -> np.ndarray:
        slots = (
            spec.window - 1 + (most_hops(manifest) or 1) * manifest.hop_slots
            if spec.window
            else hops * manifest.hop_slots
        )
        return stretch(tuple(TIME if size == CAPACITY else 0 for size in spec.shape), value, 0, slots)

    return list(map(resized, manifest.states, state))


def stretch(shape: Shape, array: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Some steps of an array, with zeros for those that lie outside it."""
    if TIME not in shape:
        return array
    axis = shape.index(TIME)
    if start >= 0 and stop <= array.shape[axis]:
        return array[along(shape, slice(start, stop))]
    result = np.zeros((*array.shape[:axis], stop - start, *array.shape[axis + 1 :]), array.dtype)
    copy_overlap(shape, array, result, -start)
    return result


def copy_overlap(shape: Shape, source: np.ndarray, target: np.ndarray, offset: int) -> None:
    """Step i of the source becomes step `i + offset` of the target, if there is one."""
    axis = shape.index(TIME)
    start, stop = max(offset, 0), min(offset + source.shape[axis], target.shape[axis])
    if start < stop:
        target[along(shape, slice(start, stop))] = source[along(shape, slice(start - offset, stop - offset))]


def ending_at(manifest: Manifest, state: Sequence[np.ndarray], lengths: int | np.ndarray) -> list[np.ndarray]:
    """The state once the length of each row's sequence is known."""
    return [
        np.full_like(value, lengths) if manifest.hop and spec.name == LENGTH else value
        for spec, value in zip(manifest.states, state, strict=True)
    ]


def whole_state(manifest: Manifest, batch: int, length: int) -> list[np.ndarray]:
    """From which `whole_calls` start."""
    return ending_at(manifest, initial_values(manifest, batch), length)


def inner_hops(manifest: Manifest, length: int) -> tuple[int, ...]:
    """Where the hops that hold nothing from outside the sequence start and stop, if there are any."""
    start, stop = opening_hops(manifest), hops_run(manifest, length)
    return (start, stop) if start < stop else ()


def whole_calls(
    manifest: Manifest, inputs: Sequence[np.ndarray], length: int, most: int
) -> Iterator[tuple[range, list[np.ndarray]]]:
    """The hops and the inputs of each call for a whole sequence. In a file with no hop, each step is one."""
    hop, lead = manifest.hop or 1, manifest.lead
    edges = [0, *inner_hops(manifest, length), hops_run(manifest, length, ended=True)]
    for hops in (call for ends in pairwise(edges) for call in calls(manifest, *ends, most)):
        steps = hops.start * hop - lead, hops.stop * hop - lead
        yield hops, [stretch(spec.shape, array, *steps) for spec, array in zip(manifest.inputs, inputs, strict=True)]


def counted(manifest: Manifest, spec: Output, result: np.ndarray, hops: range, length: int) -> np.ndarray:
    """The part of a call's output that belongs to a whole sequence of this length."""
    first = hops.start * manifest.per_hop(spec) - spec.delay
    steps = slice(max(-first, 0), max(output_length(manifest, spec, length) - first, 0))
    return result[along(spec.shape, steps)]
