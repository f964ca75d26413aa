"""Feeds token ids to a language model's stream, and picks out the scores of the next token."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from seqx.errors import InputError
from seqx.runtime.inputs import read_chunk, require_ids, require_length
from seqx.runtime.manifest import BATCH, TIME, Manifest, concrete
from seqx.runtime.session import Session
from seqx.runtime.stream import Result, Stream
from seqx.runtime.text import Tokenizer


def logits_index(manifest: Manifest) -> int:
    """Which output scores the next token."""
    tokens = manifest.inputs[0]
    if len(manifest.inputs) > 1 or np.dtype(tokens.dtype).kind not in "iu" or set(tokens.shape) - {BATCH} != {TIME}:
        names = ", ".join(f"{spec.name} ({spec.dtype})" for spec in manifest.inputs)
        raise InputError(f"This needs a language model whose only input is token ids, and this one takes {names}.")
    for index, spec in enumerate(manifest.outputs):
        if spec.logits and all(size in (BATCH, TIME, 1) for size in spec.shape[:-1]):
            return index
    raise InputError("This needs a language model, which gives a score for each token of its vocabulary.")


class Scorer:
    def __init__(self, session: Session, codec: Tokenizer | None = None) -> None:
        self.session, self.manifest = session, session.manifest
        self._index, self._spec = logits_index(self.manifest), self.manifest.inputs[0]
        self._width = int(self.manifest.outputs[self._index].shape[-1])
        # A vocabulary is often padded with ids that the model cannot read or the tokenizer cannot print.
        usable = min(self._width, self._spec.vocabulary or self._width)
        self._usable = codec.size_within(usable) if codec else usable
        self._step_shape = concrete(self._spec.shape, -1)

    def checked(self, ids: Any, name: str = "The prompt") -> list[int]:
        flat = replace(self.manifest, inputs=(replace(self._spec, name=name, shape=(TIME,)),))
        (array,) = read_chunk(flat, [ids], {}, None, 1).arrays
        require_ids(flat, [array])
        require_length(self.manifest, len(array))
        return array.tolist()

    def as_input(self, ids: Sequence[int]) -> np.ndarray:
        """Where the file needs a larger batch, copies of the one row fill it."""
        row = np.reshape(ids, concrete(self._spec.shape, 1, len(ids)))
        return np.broadcast_to(row, concrete(self._spec.shape, self.manifest.fitted_batch(1), len(ids)))

    def logits(self, result: Result) -> np.ndarray:
        return result[self._index] if isinstance(result, tuple) else result

    def after(self, stream: Stream, ids: Sequence[int]) -> np.ndarray:
        """Feed the next ids of one sequence."""
        if self.manifest.hop:
            raise InputError("This model looks ahead or changes its rate, so it cannot score the next token at once.")
        return self.logits(stream.prefill(self.as_input(ids))).ravel()[: self._usable]

    def after_each(self, stream: Stream, tokens: Sequence[int]) -> np.ndarray:
        """Feed one id to each row. The scores have a row for each."""
        result = stream.feed(np.array(tokens, self._spec.dtype).reshape(self._step_shape))
        return self.logits(result).reshape(-1, self._width)[:, : self._usable]
