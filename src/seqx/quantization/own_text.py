"""Text that a language model writes, which is the nearest thing to its training data that a file holds."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from seqx.errors import InputError
from seqx.parity.probes import draw
from seqx.quantization.openings import OPENINGS
from seqx.runtime.chat_template import ChatTemplate
from seqx.runtime.inputs import select
from seqx.runtime.manifest import Manifest
from seqx.runtime.session import Session
from seqx.runtime.text import Tokenizer

_CHAT_EVERY = 4  # rows


def written_by(
    session: Session, places: tuple[int, int], tokenizer: Path, shape: tuple[int, int], seed: int
) -> np.ndarray:
    """Ids, [rows, length]. `places` are those of the input of tokens and of the output that scores the next one."""
    manifest, rng, (place, scores), (rows, length) = session.manifest, np.random.default_rng(seed), places, shape
    batch, openings = manifest.fitted_batch(rows), _openings(manifest, place, tokenizer, rows)
    texts = []
    for first in range(0, rows, batch):
        inputs, stream = [array.copy() for array in draw(manifest, batch, length, seed + first)], session.stream(batch)
        ids, given = inputs[place], np.zeros((batch, length), bool)
        for row, opening in enumerate(openings[first : first + batch]):
            kept = opening[: length // 2]
            ids[row, : len(kept)], given[row, : len(kept)] = kept, True
        for step in range(length - 1):
            result = stream.feed(*select(manifest, inputs, slice(step, step + 1)))
            logits = (result[scores] if isinstance(result, tuple) else result)[:, -1]
            with np.errstate(invalid="ignore"):
                running = np.exp(logits - logits.max(-1, keepdims=True)).cumsum(-1)
            chosen = (running < running[:, -1:] * rng.random((batch, 1), np.float32)).sum(-1)
            stuck = (ids[:, max(step - 2, 0) : step + 1] == chosen[:, None]).all(1)  # it gets a random token instead
            free = ~given[:, step + 1] & ~stuck
            ids[free, step + 1] = chosen[free]
        texts.append(ids)
    return np.concatenate(texts)[:rows]


def _openings(manifest: Manifest, place: int, tokenizer: Path, rows: int) -> list[list[int]]:
    """The first ids of each row. One with none begins with a random token."""
    try:
        codec = Tokenizer(tokenizer)
    except InputError:
        return []
    template = None
    with suppress(InputError):
        if manifest.chat:  # with no date, so that the file does not depend on the day
            template = ChatTemplate(manifest.chat, codec, {"strftime_now": lambda format: ""})
    openings: list[list[int]] = [[] for _ in range(rows)]
    for row, text in enumerate(OPENINGS[:rows]):
        with suppress(InputError):
            ids = codec.encode(text)
            # A model of music or of DNA has no tokens for English.
            if codec.decode(ids).lower().split() == text.lower().split():
                asked = template if row % _CHAT_EVERY == _CHAT_EVERY - 1 else None
                ids = asked.ids([{"role": "user", "content": text}]) if asked else ids
                openings[row] = ids if max(ids, default=0) < (manifest.inputs[place].vocabulary or 0) else []
    return openings
