"""How well a language model predicts a text, and how far it is on that text from another file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from seqx.errors import InputError
from seqx.parity.comparison import compare
from seqx.runtime.inputs import along
from seqx.runtime.manifest import TIME
from seqx.runtime.scoring import Scorer, logits_index
from seqx.runtime.session import Session
from seqx.runtime.text import Tokenizer

WINDOW = 512

_STEPS_AT_ONCE = 128  # each has a whole row of logits
_LEAK = 1e-3  # of the largest logit; rounding alone moves none so far


@dataclass(frozen=True)
class Window:
    ids: list[int]
    context: int  # how many of them are not scored


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    tokens: int  # that were scored
    reference: float | None = None  # the other file's perplexity
    kl: float | None = None  # the mean from the other file's distribution, in nats
    top1: float | None = None

    def summary(self) -> str:
        lines = [f"Perplexity {self.perplexity:.5g}, over {self.tokens:,} tokens."]
        if self.reference is not None:
            change = f"{self.perplexity / self.reference - 1:+.2%}"
            lines += [f"Against {self.reference:.5g}: {change}, KL {self.kl:.2g}, top-1 agreement {self.top1:.1%}."]
        return "\n".join(lines)


def losses(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The negative log-probability of each target."""
    shifted = logits - logits.max(-1, keepdims=True).astype(np.float32)
    return np.log(np.exp(shifted).sum(-1)) - np.take_along_axis(shifted, targets[..., None], -1)[..., 0]


def text_windows(codec: Tokenizer, text: str, steps: int, max_tokens: int | None = None) -> list[Window]:
    """Each takes up to `steps` steps. It begins with the tokenizer's start tokens, or else with the last one's end."""
    start, ids = codec.start_ids(), codec.encode(text, special=False)
    first, size = (0, steps + 1 - len(start)) if start else (1, steps)
    if size < 1:
        raise InputError(f"A window of {steps} has no room for text after the tokenizer's {len(start)} start tokens.")
    if len(ids) <= first or text.isspace():
        raise InputError("The text is too short: it has no token to predict.")
    ids = ids if max_tokens is None else ids[: first + max_tokens]
    return [Window(start + ids[at - first : at + size], len(start) or 1) for at in range(first, len(ids), size)]


def perplexity(session: Session, windows: list[Window], against: Session | None = None) -> Perplexity:
    sessions = [session] if against is None else [session, against]
    widths = {model.manifest.outputs[logits_index(model.manifest)].shape[-1] for model in sessions}
    if len(widths) > 1:
        raise InputError("The two files score different vocabularies, so they cannot be compared.")
    if (largest := max(max(window.ids) for window in windows)) >= int(min(widths)):
        raise InputError(f"The tokenizer gives the id {largest}, which this model lacks. It belongs to another model.")
    for model in sessions:
        _require_causal(model, windows[0].ids[:-1])
    sums, kl, agreeing, count = np.zeros(len(sessions)), 0.0, 0.0, 0
    for window in windows:
        runs = (_logits(model, window.ids[:-1]) for model in sessions)
        for number, pieces in enumerate(zip(*runs, strict=True)):
            at = number * _STEPS_AT_ONCE + 1
            scored = slice(max(window.context - at, 0), None)
            targets = np.array(window.ids[at : at + _STEPS_AT_ONCE][scored], np.int64)
            sums += [losses(piece[scored], targets).sum(dtype=np.float64) for piece in pieces]
            count += len(targets)
            if against is not None:
                difference = compare(pieces[0][scored], pieces[1][scored], (TIME, 0), logits=True)
                kl += len(targets) * (math.nan if difference.kl is None else difference.kl)
                agreeing += len(targets) * (difference.top1 or 0)
    own, *reference = np.exp(sums / count).tolist()
    return Perplexity(own, count, *([*reference, kl / count, agreeing / count] if reference else []))


def _logits(session: Session, ids: list[int]) -> Iterator[np.ndarray]:
    """[steps, vocabulary], a few steps at a time."""
    scorer = Scorer(session)
    spec = session.manifest.outputs[logits_index(session.manifest)]

    def first_row(result: np.ndarray) -> np.ndarray:
        return scorer.logits(result)[along(spec.shape, slice(None), slice(1))].reshape(-1, int(spec.shape[-1]))

    starts = range(0, len(ids), _STEPS_AT_ONCE)
    if session.streamable and not session.manifest.hop:
        stream, size = session.stream(), _STEPS_AT_ONCE if TIME in spec.shape else 1
        for piece in (ids[at : at + _STEPS_AT_ONCE] for at in starts):
            parts = (piece[at : at + size] for at in range(0, len(piece), size))
            yield np.concatenate([first_row(stream.feed(scorer.as_input(part))) for part in parts])
    elif TIME in spec.shape:
        padding = [0] * (_accepted_length(session, len(ids)) - len(ids))
        whole = first_row(session.run(scorer.as_input(ids + padding)))[: len(ids)]
        yield from (whole[at : at + _STEPS_AT_ONCE] for at in starts)
    else:
        raise InputError(f"{session.path} scores only a sequence's last step. Export it without --last-only.")


def _accepted_length(session: Session, length: int) -> int:
    """The shortest that the file takes from this one up, if there is one."""
    manifest = session.manifest
    return next(
        filter(manifest.takes_length, range(length, length + manifest.min_length + manifest.length_period)), length
    )


def _require_causal(session: Session, ids: list[int]) -> None:
    """A masked language model sees the token that it is asked for, and would seem far better than it is."""
    if not session.streamable or session.manifest.hop:
        ids = (ids * 8)[: min(8, session.manifest.max_length or 8)]
        ours, other = (next(_logits(session, row))[:-1] for row in (ids, [*ids[:-1], int(not ids[-1])]))
        if not compare(ours, other, (TIME, 0), logits=False).within(_LEAK):
            raise InputError(
                f"{session.path} looks ahead, so it does not predict the next token and has no perplexity."
            )
