"""The tokens and texts at which a caller wants generation to end."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from seqx.errors import InputError
from seqx.runtime.manifest import Manifest
from seqx.runtime.text import Tokenizer

Stops = int | str | Iterable[int | str]
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")  # for a file that names none


def split_stops(stop: Stops) -> tuple[set[int], list[str]]:
    stops: list[Any] = [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else list(stop)
    if not all(isinstance(item, int | np.integer) or (isinstance(item, str) and item) for item in stops):
        raise InputError(f"Each stop must be a token id or a text that is not empty, not {stop!r}.")
    return {int(item) for item in stops if not isinstance(item, str)}, [s for s in stops if isinstance(s, str)]


def special_stops(manifest: Manifest, codec: Tokenizer, texts: Sequence[str]) -> set[int]:
    """The ids of those texts that name special tokens, which would never be seen in the decoded text."""
    names, special = [*texts, *(() if manifest.end_tokens else _USUAL_END_TOKENS)], codec.added_tokens(special=True)
    return {special[name] for name in names if name in special}


def has_stopped(codec: Tokenizer, ids: Sequence[int], texts: Sequence[str]) -> bool:
    """Whether a stop is in the text of the last few ids. Each id adds at least a byte."""
    if not texts:
        return False
    tail = codec.decode(ids[-1 - max(len(text.encode(errors="replace")) for text in texts) :])
    return any(text in tail for text in texts)
