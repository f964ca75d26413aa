"""seqx chat"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Option

from seqx.cli import sampling
from seqx.cli.options import Device, ModelPath, Tf32, Threads
from seqx.cli.terminal import complain, say
from seqx.errors import InputError

if TYPE_CHECKING:
    from seqx.runtime.chat import Chat

_CUT_SHORT = {
    "max_tokens": "The reply was cut short. Raise --max-tokens for longer ones.",
    "length limit": "The reply was cut short by the model's length limit. Start a new conversation. "
    "If the limit came from --max-length, export with a larger one.",
}


def chat(
    model: ModelPath,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")] = None,
    max_tokens: sampling.MaxTokens = 1024,
    temperature: sampling.Temperature = None,
    top_k: sampling.TopK = None,
    top_p: sampling.TopP = None,
    min_p: sampling.MinP = None,
    repetition_penalty: sampling.Penalty = None,
    seed: sampling.Seed = None,
    stop: sampling.Stop = None,
    stop_id: sampling.StopId = None,
    tokenizer: sampling.TokenizerFile = None,
    device: Device = "cpu",
    tf32: Tf32 = False,
    threads: Threads = None,
) -> None:
    """Hold a conversation with a language model, a turn for each line of standard input.

    Sampling is by default as the model's folder asked for it.
    """
    from seqx.runtime.chat import Chat

    conversation = Chat(
        sampling.generation_session(model, device, threads, tf32),
        system,
        max_tokens=max_tokens,
        stop=(*(stop or ()), *(stop_id or ())),
        tokenizer=tokenizer,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    if sys.stdin.isatty():
        _converse_in_terminal(conversation)
    else:
        for line in filter(str.strip, _piped_lines()):
            _answer(conversation, line)


def _converse_in_terminal(conversation: "Chat") -> None:
    """A message that cannot be used, or a reply that is interrupted, does not lose the conversation."""
    with suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` a history and editing keys)
    complain("Ctrl-C stops a reply, and Ctrl-D ends the conversation.")
    with suppress(EOFError):
        while True:
            if (line := input("> ") if sys.stdout.isatty() else input()).strip():
                try:
                    with suppress(KeyboardInterrupt):
                        _answer(conversation, line)
                except InputError as error:
                    complain(f"Error: {error}")
    complain("")


def _piped_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            text = line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise InputError(f"Line {number} of standard input is not UTF-8 text.")
        yield text


def _answer(conversation: "Chat", text: str) -> None:
    pieces = conversation.stream(text)
    try:
        for piece in pieces:
            say(piece, newline=False)
    finally:
        say()
    if conversation.cut_by:
        complain(_CUT_SHORT[conversation.cut_by])
