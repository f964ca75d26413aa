"""A stream of a file with a hop. It holds steps back until they fill a hop, and gives the outputs that are ready."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from seqx.errors import InputError
from seqx.runtime import hops
from seqx.runtime.inputs import Chunk, along, read_chunk, require_ids, require_length, require_whole_length, select
from seqx.runtime.manifest import BATCH, CAPACITY, TIME, Input, concrete
from seqx.runtime.slots import Slots
from seqx.runtime.state import StreamState, initial_values, require_fit, row_index
from seqx.runtime.stream import Host, Result, Stream, raise_run_error, require_rows

_FIRST_ROOM = 64
_WAITING = "waiting/"  # in a saved state, before the name of an input
_MOST_STEPS = 2**15  # of an input or output in one call, over all rows, so that its values stay in the caches


class _Rows(NamedTuple):
    """Rows that are equally far into a hop, and so go through the graph together."""

    rows: np.ndarray  # of the stream. Copies follow, where the graph needs a larger batch.
    steps: int  # that the longest has seen
    behind: np.ndarray  # how many each has seen fewer
    waiting: list[np.ndarray]  # the steps of each input that the graph has not had, or all of one with no time axis
    state: list[np.ndarray] | tuple[Slots, int]
    given: tuple[int, ...] = ()  # how many steps of each output the last call gave
    room: int = 0  # the hops that the caches in its slots can take

    def values(self) -> list[np.ndarray]:
        return self.state if isinstance(self.state, list) else self.state[0].read(self.state[1])


class HopStream(Stream):
    _groups: list[_Rows]  # one assignment commits a feed
    _flushed: list[tuple[np.ndarray, tuple[int, ...]]]  # the rows and what they gave, if the last call was a flush

    def __init__(self, session: Host, batch: int) -> None:
        manifest = session.manifest
        self._hop = manifest.hop or 1
        self._per_hop = tuple(map(manifest.per_hop, manifest.outputs))
        self._is_stale = False  # the slots are a parent process's, or a failed feed may have written to a cache
        self._grows_with_hops = any(CAPACITY in state.shape and not state.window for state in manifest.states)
        # Between these, a feed of one hop is one call, and gives all of its outputs.
        self._steady = range(hops.opening_hops(manifest) * self._hop, (manifest.max_length or 2**62) - self._hop + 1)
        self._axes = [spec.shape.index(TIME) if TIME in spec.shape else None for spec in manifest.inputs]
        super().__init__(session, batch)

    def after_fork(self, alone: bool) -> None:
        self._renew_lock()
        self._is_stale = True

    @property
    def steps(self) -> np.ndarray:
        steps = np.zeros(self.batch, np.int64)
        for group in self._groups:
            steps[group.rows] = group.steps - group.behind
        return steps

    @property
    def ready(self) -> Result:
        """For each row, how many steps of the last result count. They differ after `reset(rows)` or `lengths=`."""
        counts = np.zeros((len(self._per_hop), self.batch), np.int64)
        for rows, given in self._flushed or [(group.rows, group.given) for group in self._groups]:
            counts[:, rows] = np.reshape(given or 0, (-1, 1))
        return _result(list(counts))

    def feed(self, /, *inputs: Any, lengths: Any = None, **named: Any) -> Result:
        """Take any number of steps, and return the outputs that are ready, which may be more, fewer or none."""
        with self._lock:
            group = self._groups[0]
            if (
                len(self._groups) == 1
                and group.steps in self._steady
                and group.steps < (group.room - 1) * self._hop
                and lengths is None
                and not named
                and not self._is_stale
                and isinstance(group.state, tuple)
                and self._is_step(inputs)
            ):
                outputs, groups = self._one_hop(group, *group.state, inputs)
            else:
                outputs, groups = self._take(read_chunk(self._manifest, inputs, named, lengths, self.batch), False)
            self._groups, self._flushed = groups, []
            return _result(outputs)

    def prefill(self, /, *inputs: Any, **named: Any) -> Result:
        result = self.feed(*inputs, **named)
        outputs = zip(self._manifest.outputs, result if isinstance(result, tuple) else [result], strict=True)
        return _result([output[along(spec.shape, slice(-1, None))].copy() for spec, output in outputs])

    def flush(self) -> Result:
        return self.finish(None)

    def finish(self, chunk: Chunk | None) -> Result:
        """A last chunk and `flush` in one."""
        with self._lock:
            outputs, groups = self._take(chunk, True)
            self.reset()
            self._flushed = [(group.rows, group.given) for group in groups]
            return _result(outputs)

    def state(self) -> StreamState:
        with self._lock:
            count = hops.hops_run(self._manifest, int(self.steps.max()))
            values = self._fresh(count).values
            for group in self._groups:
                state = hops.with_room(self._manifest, group.values(), count)
                for spec, value in zip(self._manifest.states, state, strict=True):
                    values[spec.name][group.rows] = value
                for given, waiting in zip(self._manifest.inputs, group.waiting, strict=True):
                    full = hops.stretch(given.shape, waiting, 0, self._room)
                    values[_WAITING + given.name][group.rows] = _rows_first(given, full)
            return StreamState(self.session.fingerprint, self.steps, values)

    def restore(self, state: StreamState) -> None:
        require_fit(state, self._manifest, self.session.fingerprint)
        if len(state.steps) != self.batch:
            raise InputError(f"This stream has {self.batch} rows, and the state has {len(state.steps)}.")
        rows = hops.with_room(self._manifest, [state.values[spec.name] for spec in self._manifest.states], 0)
        given = state.values | {
            spec.name: row for spec, row in zip(self._manifest.states, rows, strict=True) if not spec.window
        }
        for name, like in self._fresh().values.items():
            if name not in given or (given[name].shape, given[name].dtype) != (
                like.shape,
                like.dtype,
            ):
                raise InputError(
                    f"This state is damaged: {name} is not a {like.dtype} array of shape {list(like.shape)}."
                )
        with self._lock:
            self._groups, self._flushed, self._is_stale = self._grouped(state), [], False

    def reset(self, rows: int | Sequence[int] | None = None) -> None:
        with self._lock:
            state = self._fresh()
            if rows is not None:
                self._require_separate_rows()
                index, state = row_index(rows, self.batch), self.state()
                fresh = self._fresh(hops.hops_run(self._manifest, int(state.steps.max())))
                state.steps[index] = 0
                for name, value in state.values.items():
                    value[index] = fresh.values[name][index]
            self._groups, self._flushed, self._is_stale = self._grouped(state), [], False

    @property
    def _room(self) -> int:
        """More steps than ever wait."""
        return max(self._manifest.first_calls, default=1) * self._hop

    def _fresh(self, room: int = 0) -> StreamState:
        manifest, batch = self._manifest, self.batch
        state = hops.with_room(manifest, initial_values(manifest, batch), room)
        values = dict(zip((spec.name for spec in manifest.states), state, strict=True))
        for spec in manifest.inputs:
            row = concrete(tuple(size for size in spec.shape if size != BATCH), batch, self._room)
            values[_WAITING + spec.name] = np.zeros((batch, *row), spec.dtype)
        return StreamState(self.session.fingerprint, np.zeros(batch, np.int64), values)

    def _grouped(self, state: StreamState, lengths: np.ndarray | None = None) -> list[_Rows]:
        manifest, steps, steady = self._manifest, state.steps, self._steady.start
        # An input with no batch axis is one for all rows of a call, so the steps that wait must be the same ones.
        is_apart = any(TIME in spec.shape and BATCH not in spec.shape for spec in manifest.inputs)
        phases = steps if is_apart else np.where(steps < steady, steps, steady + (steps - steady) % self._hop)
        keys, groups = phases if lengths is None else phases * (lengths.max() + 1) + lengths, []
        for key in np.unique(keys):
            rows = np.flatnonzero(keys == key)
            rows = np.resize(rows, manifest.fitted_batch(len(rows)))
            longest = int(steps[rows].max())
            count = longest + manifest.lead - hops.hops_run(manifest, longest) * self._hop
            waiting = [_as_given(spec, state.values[_WAITING + spec.name][rows]) for spec in manifest.inputs]
            values = [state.values[spec.name][rows] for spec in manifest.states]
            groups.append(_Rows(rows, longest, longest - steps[rows], select(manifest, waiting, slice(count)), values))
        return groups

    def _one_hop(
        self, group: _Rows, slots: Slots, slot: int, inputs: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], list[_Rows]]:
        waiting = group.waiting
        if (group.steps + self._manifest.lead) % self._hop or None in self._axes:
            joined = self._joined(waiting, inputs)
            inputs, waiting = (
                select(self._manifest, joined, part) for part in (slice(self._hop), slice(self._hop, None))
            )
        target = 0 if slot else 1
        try:
            outputs = slots.step(inputs, slot, target)
        except BaseException as error:
            self._is_stale |= self._has_cache
            raise_run_error(error)
        return outputs, [
            _Rows(
                group.rows, group.steps + self._hop, group.behind, waiting, (slots, target), self._per_hop, group.room
            )
        ]

    def _joined(self, waiting: Sequence[np.ndarray], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        parts = zip(self._axes, waiting, inputs, strict=True)
        return [new.copy() if axis is None else np.concatenate((old, new), axis) for axis, old, new in parts]

    def _take(self, chunk: Chunk | None, ends: bool) -> tuple[list[np.ndarray], list[_Rows]]:
        manifest, lengths = self._manifest, chunk.lengths if chunk else None
        if chunk and chunk.batch != self.batch:
            raise InputError(f"This stream has a batch of {self.batch}, and the chunk has {chunk.batch}.")
        groups = self._groups
        if lengths is not None or self._is_stale:
            groups = self._grouped(self.state(), lengths)
        if len(groups) > 1:
            if not ends:  # whole sequences start alike, whatever the layout of their state
                self._require_separate_rows()
            require_rows(manifest.outputs)
        results, after = [], []
        for group in groups:
            length, inputs = 0, None
            if chunk and (length := chunk.length if lengths is None else int(lengths[group.rows[0]])):
                inputs = select(manifest, chunk.arrays, slice(length), group.rows if groups[1:] else slice(None))
                require_ids(manifest, inputs)
            try:
                outputs, group = self._advance_rows(group, inputs, length, ends)
            except BaseException as error:
                self._is_stale |= self._has_cache
                raise_run_error(error)
            results.append(outputs)
            after.append(group)
        self._is_stale = False
        if len(after) == 1:
            return results[0], after
        outputs = []
        for index, spec in enumerate(manifest.outputs):
            longest = max(group.given[index] for group in after)
            outputs.append(np.zeros(concrete(spec.shape, self.batch, longest), spec.dtype))
            for group, result in zip(after, results, strict=True):
                outputs[index][along(spec.shape, slice(group.given[index]), group.rows)] = result[index]
        return outputs, after

    def _advance_rows(
        self, group: _Rows, inputs: list[np.ndarray] | None, length: int, ends: bool
    ) -> tuple[list[np.ndarray], _Rows]:
        """The group's slot is only read."""
        manifest, hop, batch, total = self._manifest, self._hop, len(group.rows), group.steps + length
        require_length(manifest, total)
        for whole in np.unique(total - group.behind).tolist() if ends and total else ():
            require_whole_length(manifest, whole)
        first, last = hops.hops_run(manifest, group.steps), hops.hops_run(manifest, total, ends)
        before = [hops.steps_given(manifest, spec, group.steps) for spec in manifest.outputs]
        given = [
            hops.steps_given(manifest, spec, total, ends) - at
            for spec, at in zip(manifest.outputs, before, strict=True)
        ]
        outputs = [
            self.session.recycler.empty(concrete(spec.shape, batch, count), spec.dtype)
            for spec, count in zip(manifest.outputs, given, strict=True)
        ]
        arrays, state = self._joined(group.waiting, inputs) if inputs else group.waiting, group.state
        room = group.room
        if first < last:
            ring = hops.most_hops(manifest)
            # A long chunk goes round a ring, over steps that a failure would have to leave as they were.
            if ends or last > room or (ring and last - first > (1 if manifest.step_batch else ring)):
                room = max(last, 0 if ends else 2 * first, _FIRST_ROOM) if self._grows_with_hops else sys.maxsize
                state = hops.with_room(manifest, group.values(), room)
                state = hops.ending_at(manifest, state, total - group.behind) if ends else state
            slots, source = (self.session.engine.slots(batch, state), 0) if isinstance(state, list) else state
            spare = [slot for slot in range(3) if slot != source]
            most = max(_MOST_STEPS // (batch * max(hop, *self._per_hop)), 1)
            most = self.session.piece_length(batch, min(most, ring or most, last - first), first * manifest.hop_slots)
            for number, call in enumerate(hops.calls(manifest, first, last, most)):
                steps = (call.start - first) * hop, (call.stop - first) * hop
                pieces = [hops.stretch(spec.shape, x, *steps) for spec, x in zip(manifest.inputs, arrays, strict=True)]
                results = self._call(slots, pieces, len(call), batch, source, target := spare[number % 2])
                for spec, result, output, at in zip(manifest.outputs, results, outputs, before, strict=True):
                    hops.copy_overlap(spec.shape, result, output, call.start * manifest.per_hop(spec) - spec.delay - at)
                source = target
            state = slots, source
        waiting = [array.copy() for array in select(manifest, arrays, slice((last - first) * hop, None))]
        return outputs, group._replace(steps=total, waiting=waiting, state=state, given=tuple(given), room=room)

    def _call(
        self, slots: Slots, inputs: list[np.ndarray], count: int, batch: int, source: int, target: int
    ) -> list[np.ndarray]:
        if count == 1:
            return slots.step(inputs, source, target)
        outputs = [
            np.empty(self._manifest.call_shape(spec, batch, count), spec.dtype) for spec in self._manifest.outputs
        ]
        slots.run(inputs, outputs, source, target)
        return outputs


def _result(outputs: list[np.ndarray]) -> Result:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _rows_first(spec: Input, array: np.ndarray) -> np.ndarray:
    return np.moveaxis(array, spec.shape.index(BATCH), 0) if BATCH in spec.shape else array[None]


def _as_given(spec: Input, rows: np.ndarray) -> np.ndarray:
    return np.moveaxis(rows, 0, spec.shape.index(BATCH)) if BATCH in spec.shape else rows[0, ...]
