"""A conversation with a language model, whose state is kept from turn to turn."""

import inspect
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from seqx.errors import InputError
from seqx.runtime.chat_settings import ChatSettings
from seqx.runtime.chat_template import ChatTemplate, Message
from seqx.runtime.decoding import Row, continued, new_row, require_count
from seqx.runtime.files import PathLike
from seqx.runtime.generation import GenerationSession
from seqx.runtime.sampling import Sampler
from seqx.runtime.scoring import Scorer
from seqx.runtime.session import Session
from seqx.runtime.state import StreamState
from seqx.runtime.stops import Stops, special_stops, split_stops
from seqx.runtime.text import Tokenizer, tokenizer_path, until

__all__ = ["Chat", "ChatSettings", "ConversationTooLong"]

_ANOTHER_TURN = ({"role": "assistant", "content": "a"}, {"role": "user", "content": "b"})


class ConversationTooLong(InputError):
    """The model has no room for a message. The conversation is as it was."""


class Chat:
    """`messages` is the conversation so far. It may be edited between turns."""

    def __init__(
        self,
        model: Session | PathLike,
        system: str | None = None,
        *,
        max_tokens: int = 1024,
        stop: Stops = (),
        tokenizer: PathLike | None = None,
        variables: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> None:
        """`variables` go to the template. The arguments of `Sampler`, unless None, overrule the file's defaults."""
        self.session = model if isinstance(model, Session) else GenerationSession(model)
        manifest = self.session.manifest
        if manifest.chat is None:
            raise InputError(
                f"{self.session.path} has no chat template. Export it from a folder that has one, or name such a "
                "folder with --tokenizer as you export. To continue plain text, use seqx generate."
            )
        require_count(max_tokens)
        self._max_tokens, (self._stop_ids, self._stop_texts) = max_tokens, split_stops(stop)
        known = inspect.signature(Sampler).parameters
        defaults = {name: value for name, value in manifest.chat.sampling.items() if name in known}
        self._sampler = Sampler(**defaults | {name: value for name, value in sampling.items() if value is not None})
        self._codec = Tokenizer(tokenizer or tokenizer_path(self.session.path))
        closing = manifest.chat.special_tokens.get("eos_token", "")
        self._stop_ids |= special_stops(manifest, self._codec, [*self._stop_texts, closing])
        self._scorer, self._stream = Scorer(self.session, self._codec), self.session.stream()
        self._template = ChatTemplate(manifest.chat, self._codec, variables or {})
        if system is not None:
            self._require_system_prompts()
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.cut_by: Literal["max_tokens", "length limit"] | None = None  # what cut the last reply short
        self._ids: list[int] = []  # the stream has seen a start of these
        self._kept: tuple[list[int], StreamState] | None = None  # a start of the conversation, and the state after it
        self._replying: Generator[str, None, None] | None = None

    def send(self, text: str) -> str:
        """The whole reply to a message."""
        return "".join(self.stream(text))

    def stream(self, text: str) -> Iterator[str]:
        """The reply to a message, in pieces as it is made. A reply that is left unfinished is kept as far as it got."""
        if self._replying:
            self._replying.close()
        messages = [*self.messages, {"role": "user", "content": text}]
        ids, limit = self._template.ids(messages), self.session.manifest.max_length
        if limit is not None and len(ids) > limit:
            raise ConversationTooLong(
                f"With this message the conversation has {len(ids)} tokens, and the model takes {limit}. "
                "Send a shorter message or start a new conversation. "
                "If the limit came from --max-length, export with a larger one."
            )
        ids = self._scorer.checked(ids, "The conversation")
        self._replying = self._reply(
            messages, new_row(self._scorer, ids, self._sampler, self._max_tokens, self._stop_ids)
        )
        return self._replying

    def reset(self) -> None:
        """Forget all but the system prompt."""
        self.messages = [message for message in self.messages[:1] if message["role"] == "system"]

    def _require_system_prompts(self) -> None:
        probe = "5550123"
        if probe not in self._template.text([{"role": "system", "content": probe}, _ANOTHER_TURN[1]]):
            raise InputError("This model's chat template drops a system prompt. Put its text in the first message.")

    def _reply(self, messages: list[Message], row: Row) -> Generator[str, None, None]:
        self._go_to(row.ids, self._lasting(messages, row.ids))
        reply = {"role": "assistant", "content": ""}
        self.messages += [messages[-1], reply]
        self.cut_by, stopped = None, True

        def tokens() -> Iterator[int]:
            nonlocal stopped
            yield from continued(self._scorer, self._stream, row)
            stopped = row.ended

        for piece in filter(None, until(self._codec.pieces(tokens()), self._stop_texts)):
            reply["content"] += piece
            yield piece
        if not stopped:
            self.cut_by = "max_tokens" if len(row.made) == self._max_tokens else "length limit"

    def _lasting(self, messages: list[Message], ids: list[int]) -> int:
        """How many of the ids the next turn is likely to begin with. The last may yet merge with the reply's first."""
        with suppress(InputError):
            return max(_shared(ids, self._template.ids([*messages, *_ANOTHER_TURN])) - 1, 0)
        return 0

    def _go_to(self, ids: list[int], lasting: int) -> None:
        """Make the stream hold a start of `ids`, and keep its state after the lasting ones.

        The next turn goes back there if the template rewrites this one, or if the reply's text gives other tokens than
        those that the model chose.
        """

        def leads_to_them(start: list[int]) -> bool:
            return len(start) < len(ids) and start == ids[: len(start)]

        if not leads_to_them(self._ids[: self._stream.steps[0]]):
            if self._kept and leads_to_them(self._kept[0]):
                self._stream.restore(self._kept[1])
            else:
                self._stream.reset()
        self._ids, seen = ids, int(self._stream.steps[0])
        if seen < lasting:
            self._scorer.after(self._stream, ids[seen:lasting])
            self._kept = ids[:lasting], self._stream.state()


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of their common start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))
