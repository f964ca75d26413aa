"""Continues a prompt with a language model, token by token."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from seqx.errors import InputError
from seqx.runtime.engine import Engine, OnnxEngine
from seqx.runtime.files import PathLike
from seqx.runtime.graph_edits import CAN_REFER_TO_FILES, with_last_step_head
from seqx.runtime.heads import find_heads
from seqx.runtime.inputs import read_chunk, require_ids, require_length
from seqx.runtime.manifest import BATCH, TIME, Manifest, concrete
from seqx.runtime.model_file import ModelFile
from seqx.runtime.sampling import Sampler
from seqx.runtime.session import Session
from seqx.runtime.text import Tokenizer, tokenizer_path, until

Prompt = str | Sequence[int] | np.ndarray
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")  # for a file that names none
Stops = int | str | Iterable[int | str]


class GenerationSession(Session):
    """A session for `generate`. Where the graph allows, it loads as a last-only file, so a prompt skips the head."""

    def _load(self, file: ModelFile, threads: int | None, kernels: bool) -> Engine:
        manifest = file.manifest
        index = logits_index(manifest)
        logits = manifest.outputs[index]
        usable = self.streamable and not manifest.step_batch and not file.torchscript and TIME in logits.shape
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
    prompt: Prompt,
    *,
    max_tokens: int = 200,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: Stops = (),
    tokenizer: PathLike | None = None,
) -> Iterator[str]:
    """The text after the prompt, in pieces that never split a character.

    It ends after `max_tokens`, at the model's length limit, or before one of its end tokens or a `stop` id or text.
    The tokenizer is by default NAME.tokenizer.json beside the model.
    """
    sampler, (stop_ids, stop_texts) = Sampler(temperature, top_k, top_p, seed), _split_stops(stop)
    codec = Tokenizer(tokenizer or tokenizer_path(session.path))
    ids = _prompt_ids(session, codec.encode(prompt) if isinstance(prompt, str) else prompt)
    stop_ids |= codec.special_ids([*stop_texts, *(() if session.manifest.end_tokens else _USUAL_END_TOKENS)])
    tokens = _continue(session, ids, _token_budget(session, ids, max_tokens), sampler, stop_ids, codec)
    pieces = codec.pieces(tokens, after=ids.tolist())
    return filter(None, until(pieces, stop_texts) if stop_texts else pieces)


def generate_ids(
    session: Session,
    prompt: Prompt,
    *,
    max_tokens: int = 200,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: Stops = (),
    tokenizer: PathLike | None = None,
) -> Iterator[int]:
    """Like `generate`, but yields token ids. With ids for the prompt and the stops, it needs no tokenizer."""
    sampler, (stop_ids, stop_texts) = Sampler(temperature, top_k, top_p, seed), _split_stops(stop)
    codec = None
    if isinstance(prompt, str) or stop_texts:
        codec = Tokenizer(tokenizer or tokenizer_path(session.path))
        prompt = codec.encode(prompt) if isinstance(prompt, str) else prompt
        stop_ids |= {codec.single_id(text) for text in stop_texts}
    ids = _prompt_ids(session, prompt)
    return _continue(session, ids, _token_budget(session, ids, max_tokens), sampler, stop_ids, codec)


def logits_index(manifest: Manifest) -> int:
    """Which output scores the next token."""
    tokens = manifest.inputs[0]
    if len(manifest.inputs) > 1 or np.dtype(tokens.dtype).kind not in "iu" or set(tokens.shape) - {BATCH} != {TIME}:
        names = ", ".join(f"{spec.name} ({spec.dtype})" for spec in manifest.inputs)
        raise InputError(f"Generation needs a model whose only input is token ids, and this one takes {names}.")
    for index, spec in enumerate(manifest.outputs):
        if spec.logits and all(size in (BATCH, TIME, 1) for size in spec.shape[:-1]):
            return index
    raise InputError("Generation needs a model that gives a score for each token of its vocabulary.")


def _split_stops(stop: Stops) -> tuple[set[int], list[str]]:
    stops: list[Any] = [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else list(stop)
    if not all(isinstance(item, int | np.integer) or (isinstance(item, str) and item) for item in stops):
        raise InputError(f"Each stop must be a token id or a text that is not empty, not {stop!r}.")
    return {int(item) for item in stops if not isinstance(item, str)}, [s for s in stops if isinstance(s, str)]


def _prompt_ids(session: Session, prompt: Any) -> np.ndarray:
    manifest = session.manifest
    logits_index(manifest)
    flat = replace(manifest, inputs=(replace(manifest.inputs[0], name="The prompt", shape=(TIME,)),))
    (ids,) = read_chunk(flat, [prompt], {}, None, 1).arrays
    require_ids(flat, [ids])
    require_length(manifest, len(ids))
    return ids


def _token_budget(session: Session, ids: np.ndarray, max_tokens: int) -> int:
    if not isinstance(max_tokens, int | np.integer) or max_tokens < 0:
        raise InputError(f"max_tokens must be a whole number of at least 0, not {max_tokens!r}.")
    limit = session.manifest.max_length
    return max_tokens if limit is None else min(max_tokens, limit - len(ids) + 1)  # the last token is never fed


def _continue(
    session: Session, ids: np.ndarray, count: int, sampler: Sampler, stops: set[int], codec: Tokenizer | None
) -> Iterator[int]:
    """Not itself a generator, so that a bad argument raises at the call and not at the first token."""
    manifest, stream = session.manifest, session.stream()
    spec, index, several = manifest.inputs[0], logits_index(manifest), len(manifest.outputs) > 1
    # A vocabulary is often padded with ids that the model cannot read or the tokenizer cannot print.
    usable = int(manifest.outputs[index].shape[-1])
    usable = min(usable, spec.vocabulary or usable)
    if codec:
        usable = codec.size_within(usable)
    # A step file has a fixed batch, which copies of the one row fill.
    prompt = np.broadcast_to(
        ids.reshape(concrete(spec.shape, 1, len(ids))), concrete(spec.shape, stream.batch, len(ids))
    )
    step = np.empty(concrete(spec.shape, stream.batch), spec.dtype)

    def tokens() -> Iterator[int]:
        for number in range(count):
            result = stream.feed(step) if number else stream.prefill(prompt)
            token = sampler((result[index] if several else result).ravel()[:usable])
            if token in stops or token in manifest.end_tokens:
                return
            yield token
            step.fill(token)

    return tokens()
