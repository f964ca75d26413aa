"""Continues a prompt with a language model, token by token."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from seqx.runtime.decoding import Row, continue_together, continued, new_row, require_count
from seqx.runtime.engine import Engine, OnnxEngine
from seqx.runtime.files import PathLike
from seqx.runtime.graph_edits import CAN_REFER_TO_FILES, with_last_step_head
from seqx.runtime.heads import find_heads
from seqx.runtime.manifest import TIME
from seqx.runtime.model_file import ModelFile
from seqx.runtime.sampling import Sampler
from seqx.runtime.scoring import Scorer, logits_index
from seqx.runtime.session import Session
from seqx.runtime.stops import Stops, has_stopped, special_stops, split_stops
from seqx.runtime.text import Tokenizer, tokenizer_path, until

Prompt = str | Sequence[int] | np.ndarray


class GenerationSession(Session):
    """A session for `generate`. Where the graph allows, it loads as a last-only file, so a prompt skips the head."""

    def _load(self, file: ModelFile, threads: int | None, kernels: bool) -> Engine:
        manifest = file.manifest
        index = logits_index(manifest)
        logits = manifest.outputs[index]
        is_plain = not (manifest.step_batch or manifest.hop or file.torchscript)
        usable = self.streamable and is_plain and TIME in logits.shape
        if usable and CAN_REFER_TO_FILES:
            axis = logits.shape.index(TIME)
            heads = find_heads(file.path, manifest) if manifest.heads is None else manifest.heads
            head = next((head for head in heads if head.output == logits.name), None)
            if head and (graph := with_last_step_head(file.path, head, axis - len(logits.shape))):
                last = replace(logits, shape=tuple(1 if size == TIME else size for size in logits.shape), last_of=axis)
                outputs = (*manifest.outputs[:index], last, *manifest.outputs[index + 1 :])
                self.manifest = replace(manifest, outputs=outputs)
                return OnnxEngine(replace(file, manifest=self.manifest), self.device, threads, kernels, graph)
        return super()._load(file, threads, kernels)


def generate(
    session: Session,
    prompt: Prompt | Sequence[Prompt],
    *,
    max_tokens: int = 200,
    stop: Stops = (),
    tokenizer: PathLike | None = None,
    **sampling: Any,
) -> Iterable[str]:
    """The text after the prompt, as an iterator of pieces that never split a character.

    A list of prompts runs as one batch, and gives a list with the whole text after each.
    A text ends after `max_tokens`, at the model's length limit, or before one of its end tokens or a `stop` id or text.
    The tokenizer is by default NAME.tokenizer.json beside the model. The other arguments are those of `Sampler`.
    """
    stop_ids, stop_texts = split_stops(stop)
    codec = Tokenizer(tokenizer or tokenizer_path(session.path))
    scorer = Scorer(session, codec)
    stop_ids |= special_stops(session.manifest, codec, stop_texts)
    rows = _rows(scorer, codec, prompt, max_tokens, stop_ids, sampling)

    def text(row: Row, tokens: Iterable[int]) -> Iterator[str]:
        return filter(None, until(codec.pieces(tokens, after=row.ids[: row.given]), stop_texts))

    if not _is_batch(prompt):
        return text(rows[0], continued(scorer, session.stream(), rows[0]))
    continue_together(scorer, rows, lambda row: has_stopped(codec, row.made, stop_texts))
    return ["".join(text(row, row.made)) for row in rows]


def generate_ids(
    session: Session,
    prompt: Prompt | Sequence[Prompt],
    *,
    max_tokens: int = 200,
    stop: Stops = (),
    tokenizer: PathLike | None = None,
    **sampling: Any,
) -> Iterable[Any]:
    """Like `generate`, but yields token ids, or for a list of prompts gives a list of ids for each.

    With ids for the prompts and the stops, it needs no tokenizer.
    """
    stop_ids, stop_texts = split_stops(stop)
    codec = None
    if stop_texts or any(isinstance(each, str) for each in _each(prompt)):
        codec = Tokenizer(tokenizer or tokenizer_path(session.path))
        stop_ids |= {codec.single_id(text) for text in stop_texts}
    scorer = Scorer(session, codec)
    rows = _rows(scorer, codec, prompt, max_tokens, stop_ids, sampling)
    if not _is_batch(prompt):
        return continued(scorer, session.stream(), rows[0])
    continue_together(scorer, rows, lambda row: False)
    return [row.made for row in rows]


def _is_batch(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return any(isinstance(item, Sequence) or getattr(item, "ndim", 0) for item in prompt)
    return getattr(prompt, "ndim", 0) == 2


def _each(prompt: Any) -> list[Any]:
    return list(prompt) if _is_batch(prompt) else [prompt]


def _rows(
    scorer: Scorer, codec: Tokenizer | None, prompts: Any, max_tokens: int, stops: set[int], sampling: dict[str, Any]
) -> list[Row]:
    """Each row of a batch takes the next seed, so that equal prompts give different samples."""
    require_count(max_tokens)
    rows, seed = [], sampling.get("seed")
    for index, prompt in enumerate(_each(prompts)):
        sampler = Sampler(**sampling | ({"seed": seed + index} if index and seed is not None else {}))
        ids = codec.encode(prompt) if codec and isinstance(prompt, str) else prompt
        ids = scorer.checked(ids, f"The prompt at index {index}" if _is_batch(prompts) else "The prompt")
        rows.append(new_row(scorer, ids, sampler, max_tokens, stops))
    return rows
