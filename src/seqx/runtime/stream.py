"""A sequence in progress: chunks go in, and the state is carried between them."""

import re
import sys
import threading
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NoReturn, Protocol

import numpy as np

from seqx.errors import InputError, SeqxError
from seqx.runtime.engine import Engine, reason
from seqx.runtime.files import PathLike
from seqx.runtime.forking import watch_forks
from seqx.runtime.inputs import Chunk, along, read_chunk, require_batch, require_ids, require_length, select, step_test
from seqx.runtime.manifest import BATCH, CAPACITY, TIME, Manifest, Output, concrete
from seqx.runtime.recycling import Recycler
from seqx.runtime.slots import Slots
from seqx.runtime.state import StreamState, initial_values, require_fit, ring_piece, row_index, with_capacity

Result = Any  # one array for one output, else a tuple of them

_FIRST_CAPACITY = 64
_BAD_INDEX = re.compile("out of data bounds|Out of range value in index tensor")  # from Gather and GatherElements
_FAILED_CHECK = re.compile(r"(?:Name:'|RuntimeError: )(.*) \[.*check(?:_\d+)?\]")


class RejectedValues(InputError):
    """The graph has a check on its values, which they failed."""


class Host(Protocol):
    """What a stream needs of the session that made it."""

    manifest: Manifest
    fingerprint: str
    recycler: Recycler

    @property
    def engine(self) -> Engine: ...

    def piece_length(self, batch: int, length: int, earlier: int = 0) -> int: ...

    def resume(self, state: StreamState) -> "Stream": ...


class _Store:
    """The buffers of a stream. They are replaced, never resized."""

    def __init__(self, slots: Slots, behind: np.ndarray, room: int) -> None:
        self.slots = slots
        self.behind = behind  # how many steps each row has seen fewer than the longest
        self.room = room  # the steps that fit, by the caches' capacity and the model's limit
        self.soiled = False  # to be replaced before a feed: a failed one may have written past the end of a cache


# The store, the slot that holds the state, and the steps of the longest row. One assignment commits all three,
# so that a failure or an interrupt at any point leaves either the old state or the new.
_Now = tuple[_Store, int, int]


class Stream:
    """Made by `Session.stream`. A feed that fails or is interrupted leaves the stream as it was."""

    _now: _Now

    def __init__(self, session: Host, batch: int) -> None:
        require_batch(session.manifest, batch)
        self.session, self.batch = session, int(batch)
        self._manifest = session.manifest
        self._grows = any(CAPACITY in state.shape for state in self._manifest.states)
        self._has_cache = any(state.in_place for state in self._manifest.states)
        self._ring_piece = ring_piece(self._manifest)
        self._is_step = step_test(self._manifest, self.batch)
        self._renew_lock()
        self.reset()
        watch_forks(self)

    def __copy__(self) -> "Stream":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stream":
        return self.fork()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.session.resume, (self.state(),)

    def after_fork(self, alone: bool) -> None:
        """The buffers are bound to the parent's engine, and another thread may have been in the middle of a feed."""
        self._renew_lock()
        self._now[0].soiled = True

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    @property
    def steps(self) -> np.ndarray:
        """How many steps each row has seen."""
        store, _, steps = self._now
        return steps - store.behind

    def feed(self, /, *inputs: Any, lengths: Any = None, **named: Any) -> Result:
        """Run the next chunk, of any length.

        With `lengths`, row i has only that many steps, followed by padding that is never read. Its outputs there
        are zeros.
        """
        with self._lock:
            store, slot, steps = self._now
            if steps < store.room and lengths is None and not named and not store.soiled and self._is_step(inputs):
                target = 0 if slot else 1
                try:
                    outputs = store.slots.step(inputs, slot, target)
                except BaseException as error:
                    store.soiled = self._has_cache
                    raise_run_error(error)
                now = (store, target, steps + 1)
            else:
                outputs, now = self._advance(read_chunk(self._manifest, inputs, named, lengths, self.batch))
            result = outputs[0] if len(outputs) == 1 else tuple(outputs)
            self._now = now
            return result

    def prefill(self, /, *inputs: Any, **named: Any) -> Result:
        """Like `feed`, but gives only the last step's outputs, so that memory does not grow with the chunk."""
        with self._lock:
            outputs, now = self._advance(read_chunk(self._manifest, inputs, named, None, self.batch), last=True)
            result = outputs[0] if len(outputs) == 1 else tuple(outputs)
            self._now = now
            return result

    def flush(self) -> Result:
        """End the sequence, return the outputs that waited for that, and start a new one.

        Only a file with a hop holds any back. An output with no time axis is None.
        """
        specs = self._manifest.outputs
        rest = [np.empty(concrete(s.shape, self.batch, 0), s.dtype) if TIME in s.shape else None for s in specs]
        self.reset()
        return rest[0] if len(rest) == 1 else tuple(rest)

    def state(self) -> StreamState:
        """A copy of the state."""
        with self._lock:
            names = [state.name for state in self._manifest.states]
            values = self._values(capacity=self._now[2])
            return StreamState(self.session.fingerprint, self.steps, dict(zip(names, values, strict=True)))

    def restore(self, state: StreamState) -> None:
        """Go back to a state of this model and batch."""
        require_fit(state, self._manifest, self.session.fingerprint)
        if len(state.steps) != self.batch:
            raise InputError(f"This stream has {self.batch} rows, and the state has {len(state.steps)}.")
        with self._lock:
            self._now = self._holding([state.values[spec.name] for spec in self._manifest.states], state.steps)

    def reset(self, rows: int | Sequence[int] | None = None) -> None:
        """Start some rows, or all, from the initial state."""
        with self._lock:
            if rows is None:
                self._now = self._holding(initial_values(self._manifest, self.batch), np.zeros(self.batch, np.int64))
                return
            self._require_separate_rows()
            index, steps, longest = row_index(rows, self.batch), self.steps, self._now[2]
            values = self._values(capacity=longest)
            fresh = with_capacity(self._manifest, initial_values(self._manifest, 1), np.zeros(1, np.int64), longest)
            for value, initial in zip(values, fresh, strict=True):
                value[index] = initial
            steps[index] = 0
            self._now = self._holding(values, steps)

    def fork(self, rows: Sequence[int] | None = None) -> "Stream":
        """An independent stream that continues from here, with all rows or the given ones."""
        if rows is not None:
            self._require_separate_rows()
        try:
            state = self.state()
            return self.session.resume(state if rows is None else state.rows(rows))
        except MemoryError as error:
            raise_run_error(error)

    def save(self, path: PathLike) -> None:
        """Write the state to a file, for `Session.resume`."""
        self.state().save(path)

    def _require_separate_rows(self) -> None:
        if (self._manifest.fixed_batch or 1) > 1:
            raise InputError("This model's batch is fixed, so the rows of its state cannot be told apart.")

    def _values(self, capacity: int) -> list[np.ndarray]:
        store, slot, _ = self._now
        return with_capacity(self._manifest, store.slots.read(slot), self.steps, capacity)

    def _holding(self, values: Sequence[np.ndarray], steps: np.ndarray, capacity: int = 0) -> _Now:
        """New buffers that hold these values, with room in the caches for at least `capacity` steps."""
        longest, room = int(steps.max()), self._manifest.max_length or sys.maxsize
        if self._grows:
            room = min(room, max(capacity, longest, _FIRST_CAPACITY))
        slots = self.session.engine.slots(len(steps), with_capacity(self._manifest, values, steps, room))
        return _Store(slots, longest - steps, room), 0, longest

    def _advance(self, chunk: Chunk, last: bool = False) -> tuple[list[np.ndarray], _Now]:
        if chunk.batch != self.batch:
            raise InputError(f"This stream has a batch of {self.batch}, and the chunk has {chunk.batch}.")
        store, slot, steps = now = self._now
        try:
            if chunk.lengths is not None:
                return self._advance_unequal(chunk, chunk.lengths)
            total = steps + chunk.length
            require_length(self._manifest, total)
            require_ids(self._manifest, chunk.arrays)
            # A long chunk goes round a ring, over steps that a failure would have to leave as they were.
            if total > store.room or store.soiled or chunk.length > (self._ring_piece or chunk.length):
                # A prompt leaves room for its reply, whose first step would otherwise copy every cache.
                capacity = max(total + total // 4, 2 * store.room) if total > store.room else store.room
                now = self._holding(store.slots.read(slot), self.steps, capacity)
            return self._run(chunk, now, last)
        except InputError:  # raised before these buffers were touched
            raise
        except BaseException as error:
            store.soiled = self._has_cache
            raise_run_error(error)

    def _run(self, chunk: Chunk, now: _Now, last: bool = False) -> tuple[list[np.ndarray], _Now]:
        """Run a valid chunk in pieces that stay in the processor's caches. The slot in `now` is only read."""
        manifest, (store, source, steps) = self._manifest, now
        spare = [slot for slot in range(3) if slot != source]
        size = self.session.piece_length(chunk.batch, chunk.length, steps)
        outputs = self._new_outputs(chunk.batch, size if last else chunk.length, self.session.recycler.empty)
        for number, start in enumerate(range(0, chunk.length, size)):
            length, target = min(size, chunk.length - start), spare[number % 2]
            inputs = select(manifest, chunk.arrays, slice(start, start + length))
            place = slice(0, length) if last else slice(start, start + length)
            pieces = [array[along(spec.shape, place)] for spec, array in zip(manifest.outputs, outputs, strict=True)]
            if length == 1:
                for piece, result in zip(pieces, store.slots.step(inputs, source, target), strict=True):
                    piece[...] = result
            else:
                store.slots.run(inputs, pieces, source, target)
            source = target
        if last:
            ends = [along(spec.shape, slice(-1, None)) for spec in manifest.outputs]
            outputs = [piece[end].copy() for piece, end in zip(pieces, ends, strict=True)]
        return outputs, (store, source, steps + chunk.length)

    def _advance_unequal(self, chunk: Chunk, lengths: np.ndarray) -> tuple[list[np.ndarray], _Now]:
        """From each length to the next, run only the rows that go on. Padding never reaches the graph."""
        manifest, steps = self._manifest, self.steps
        require_rows(manifest.outputs)
        total = int((steps + lengths).max())
        require_length(manifest, total)
        values = self._values(capacity=total)
        outputs = self._new_outputs(chunk.batch, chunk.length, np.zeros)
        ends = np.unique(np.append(lengths, 0)).tolist()
        for start, end in pairwise(ends):
            rows = np.flatnonzero(lengths >= end)
            rows = np.resize(rows, manifest.fitted_batch(len(rows)))  # copies fill a batch that the graph needs
            arrays = select(manifest, chunk.arrays, slice(start, end), rows)
            require_ids(manifest, arrays)
            before = self._holding([value[rows] for value in values], steps[rows] + start, total)
            results, (store, slot, _) = self._run(Chunk(arrays, len(rows), end - start), before)
            after = with_capacity(manifest, store.slots.read(slot), steps[rows] + end, total)
            for value, new in zip(values, after, strict=True):
                value[rows] = new
            for spec, output, result in zip(manifest.outputs, outputs, results, strict=True):
                output[along(spec.shape, slice(start, end), rows)] = result
        return outputs, self._holding(values, steps + lengths)

    def _new_outputs(self, batch: int, length: int, make: Callable[..., np.ndarray]) -> list[np.ndarray]:
        return [make(concrete(spec.shape, batch, length), spec.dtype) for spec in self._manifest.outputs]


def require_rows(outputs: Sequence[Output]) -> None:
    for spec in outputs:
        if spec.shape.count(BATCH) != 1:
            raise InputError(f"lengths= needs each output to have one batch axis, and {spec.name} does not.")


def raise_run_error(error: BaseException) -> NoReturn:
    """Report an error that came out of the graph. Interrupts pass through."""
    if isinstance(error, SeqxError) or not isinstance(error, Exception):
        raise error
    if isinstance(error, MemoryError) or "Failed to allocate" in str(error) or "bad_alloc" in str(error):
        raise SeqxError("There is not enough memory for this input. Use a smaller batch or shorter chunks.") from error
    if check := _FAILED_CHECK.search(str(error)):
        raise RejectedValues(f"The file rejects these values: {check[1]}.") from error
    if _BAD_INDEX.search(str(error)):
        raise InputError(f"An id or index is negative, or outside its table: {reason(error)}") from error
    raise SeqxError(f"The model failed on this input: {reason(error)}") from error
