"""seqx generate"""

from typing import Annotated, Any

from typer import Option

from seqx.cli import sampling
from seqx.cli.options import Device, ModelPath, Tf32, Threads
from seqx.cli.terminal import say
from seqx.errors import InputError


def generate(
    model: ModelPath,
    prompt: Annotated[str | None, Option("--prompt", "-p", metavar="TEXT", help="The text to continue.")] = None,
    ids: Annotated[
        str | None, Option(metavar="1,2,3", help="Continue token ids and print ids. Needs no tokenizer.")
    ] = None,
    max_tokens: sampling.MaxTokens = 200,
    temperature: sampling.Temperature = 0.0,
    top_k: sampling.TopK = None,
    top_p: sampling.TopP = None,
    min_p: sampling.MinP = None,
    repetition_penalty: sampling.Penalty = 1.0,
    seed: sampling.Seed = None,
    stop: sampling.Stop = None,
    stop_id: sampling.StopId = None,
    tokenizer: sampling.TokenizerFile = None,
    device: Device = "cpu",
    tf32: Tf32 = False,
    threads: Threads = None,
) -> None:
    """Continue a prompt with a language model, printing as it goes."""
    from seqx.runtime import generation

    if (prompt is None) == (ids is None):
        raise InputError("Give either --prompt TEXT or --ids 1,2,3.")
    session = sampling.generation_session(model, device, threads, tf32)
    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "stop": (*(stop or ()), *(stop_id or ())),
        "tokenizer": tokenizer,
    }
    if prompt is not None:
        shown, pieces = prompt, iter(generation.generate(session, prompt, **options))
    else:
        start = _parse_ids(ids or "")
        shown = ",".join(map(str, start))
        pieces = (f",{token}" for token in generation.generate_ids(session, start, **options))
    say(shown + next(pieces, ""), newline=False)  # Any error comes before the prompt is echoed.
    try:
        for piece in pieces:
            say(piece, newline=False)
    finally:
        say()


def _parse_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError as error:
        raise InputError(f"--ids takes whole numbers, such as 1,2,3, not {text!r}.") from error
