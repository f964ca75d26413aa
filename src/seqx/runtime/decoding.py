"""The loops that choose token after token, for one sequence or for a batch of them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from seqx.errors import InputError
from seqx.runtime.manifest import BATCH
from seqx.runtime.sampling import Sampler
from seqx.runtime.scoring import Scorer
from seqx.runtime.state import StreamState, with_capacity
from seqx.runtime.stream import Stream


@dataclass
class Row:
    """A sequence that is being continued."""

    ids: list[int]  # the prompt, and then each token as it is chosen
    given: int  # the length of the prompt
    sampler: Sampler
    room: int  # how many more may be chosen
    ends: Collection[int]
    ended: bool = False  # at one of `ends`

    @property
    def made(self) -> list[int]:
        return self.ids[self.given :]

    @property
    def live(self) -> bool:
        return self.room > 0 and not self.ended

    def choose(self, scores: np.ndarray) -> None:
        token = self.sampler(scores, self.ids)
        self.ended = token in self.ends
        if not self.ended:
            self.ids.append(token)
            self.room -= 1


def new_row(scorer: Scorer, ids: Sequence[int], sampler: Sampler, max_tokens: int, stops: Collection[int]) -> Row:
    manifest = scorer.manifest
    if manifest.max_length is not None:
        max_tokens = min(max_tokens, manifest.max_length - len(ids) + 1)  # the last token is never fed
    return Row(list(ids), len(ids), sampler, max_tokens, {*stops, *manifest.end_tokens})


def require_count(max_tokens: int) -> None:
    if not isinstance(max_tokens, int | np.integer) or max_tokens < 0:
        raise InputError(f"max_tokens must be a whole number of at least 0, not {max_tokens!r}.")


def continued(scorer: Scorer, stream: Stream, row: Row) -> Iterator[int]:
    """The row's new tokens. The stream has seen none of its ids, or a start that leaves at least one."""
    unfed = row.ids[int(stream.steps[0]) :]
    while row.live:
        row.choose(
            scorer.after(stream, unfed) if len(unfed) > 1 else scorer.after_each(stream, unfed * stream.batch)[0]
        )
        if not row.ended:
            unfed = row.ids[-1:]
            yield unfed[0]


def continue_together(scorer: Scorer, rows: Sequence[Row], is_done: Callable[[Row], bool]) -> None:
    """Run the rows to their ends, in batches as large as the file takes."""
    manifest = scorer.manifest
    size = manifest.fitted_batch(len(rows)) if manifest.has_axis(BATCH) else 1
    for first in range(0, len(rows), size):
        batch = [row for row in rows[first : first + size] if row.live]
        if not batch:
            continue
        stream = scorer.session.resume(_joined(scorer, [_begun(scorer, row) for row in batch]))
        while places := [place for place, row in enumerate(batch) if row.live and not is_done(row)]:
            if len(places) < len(batch):
                stream, batch = stream.fork(_filled(scorer, places)), [batch[place] for place in places]
            scores = scorer.after_each(stream, _filled(scorer, [row.ids[-1] for row in batch]))
            for row, own in zip(batch, scores, strict=False):
                row.choose(own)


def _begun(scorer: Scorer, row: Row) -> StreamState:
    """A prompt keeps the processor busy by itself, so each is fed alone, and none needs padding."""
    stream = scorer.session.stream()
    row.choose(scorer.after(stream, row.ids))
    return stream.state().rows([0])


def _joined(scorer: Scorer, states: Sequence[StreamState]) -> StreamState:
    manifest, steps = scorer.manifest, np.concatenate([state.steps for state in states])
    names = [spec.name for spec in manifest.states]
    rows = [with_capacity(manifest, [s.values[name] for name in names], s.steps, steps.max()) for s in states]
    values = dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True))
    return replace(states[0], steps=steps, values=values).rows(_filled(scorer, list(range(len(states)))))


def _filled(scorer: Scorer, items: list[int]) -> list[int]:
    """Where the file needs a larger batch, copies of the first row fill it."""
    return items + items[:1] * (scorer.manifest.fitted_batch(len(items)) - len(items))
