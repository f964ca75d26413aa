"""Turns a conversation into token ids, by the model's own template."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from seqx.errors import InputError
from seqx.runtime.chat_settings import ChatSettings
from seqx.runtime.text import Tokenizer

Message = dict[str, Any]


class ChatTemplate:
    """Only the template can write a control token. In a message, such a token's name is text like any other.

    The names in messages are hidden while the template renders. Those that are then in its output get secret new names,
    which a copy of the tokenizer knows in place of the old ones.
    """

    def __init__(self, settings: ChatSettings, codec: Tokenizer, variables: Mapping[str, Any]) -> None:
        try:
            from seqx.runtime.sandbox import compile_template
        except ImportError as error:
            raise InputError("A chat needs the jinja2 package. Run `pip install jinja2`.") from error
        self._render, self._variables = compile_template(settings.template), {**settings.special_tokens, **variables}
        special, ordinary = codec.added_tokens(special=True), codec.added_tokens(special=False)
        # Some models mark their turns with tokens that are not special. Other added tokens are just words.
        written = "\n".join([settings.template, *settings.special_tokens.values()])
        control = special | {name: id_ for name, id_ in ordinary.items() if name[:1] in "<[" and name in written}
        secret = secrets.randbits(96)  # as digits, which no filter or normaliser changes
        aliases = {name: f"<{secret}:{index}>" for name, index in control.items()}
        hidden = {name: f"({secret}:{index})" for name, index in control.items()}
        self._codec, self._hide = codec.renamed(aliases), _replacer(hidden)
        # A template looks in a reply for the model's own marks, such as the end of its thoughts.
        self._hide_in_reply = _replacer({name: hidden[name] for name in special})
        self._finish = _replacer(aliases | {mark: name for name, mark in hidden.items()})

    def ids(self, messages: Sequence[Message]) -> list[int]:
        """The conversation, up to where the model's next reply begins."""
        return self._codec.encode(self._finish(self.text(messages)), special=False)

    def text(self, messages: Sequence[Message]) -> str:
        given = {"tools": None, "documents": None, "add_generation_prompt": True}
        return self._render(given | self._variables | {"messages": list(map(self._hidden, messages))})

    def _hidden(self, message: Message) -> Message:
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise InputError(f"A message is a dict whose role and content are text, not {message!r:.80}.")
        hide = self._hide_in_reply if message["role"] == "assistant" else self._hide
        return {key: hide(value) if isinstance(value, str) else value for key, value in message.items()}


def _replacer(replacements: Mapping[str, str]) -> Callable[[str], str]:
    """In one pass, and the longest first, as a tokenizer finds its added tokens."""
    pattern = re.compile("|".join(map(re.escape, sorted(replacements, key=len, reverse=True))) or "(?!)")
    return lambda text: pattern.sub(lambda found: replacements[found[0]], text)
