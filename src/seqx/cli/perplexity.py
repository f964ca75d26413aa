"""seqx perplexity"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from seqx.cli.options import AsJson, Device, ModelPath, Tf32, Threads
from seqx.cli.sampling import TokenizerFile
from seqx.cli.terminal import say, working
from seqx.errors import InputError

_MOST_CHARACTERS = 64  # for each token that is asked for, so that a sample of a huge file is quick


def perplexity(
    model: ModelPath,
    text: Annotated[Path, Argument(metavar="TEXT", help="A file of UTF-8 text.")],
    against: Annotated[
        Path | None, Option(metavar="MODEL", help="Also compare with this file, such as the float32 one.")
    ] = None,
    window: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Start afresh every N tokens. By default 512, or the model's limit."),
    ] = None,
    max_tokens: Annotated[
        int | None, Option("--max-tokens", "-n", min=1, metavar="N", help="Score only the first N tokens.")
    ] = None,
    tokenizer: TokenizerFile = None,
    device: Device = "cpu",
    tf32: Tf32 = False,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Measure how well a language model predicts a text."""
    from seqx.parity import perplexity as scoring
    from seqx.parity.torchscript import open_session
    from seqx.runtime.records import to_plain
    from seqx.runtime.scoring import logits_index
    from seqx.runtime.text import Tokenizer, read_text, tokenizer_path

    content = read_text(text, _MOST_CHARACTERS * (max_tokens + 1) if max_tokens else -1)
    with working(f"Scoring {text}"):
        session, *other = (open_session(path, device, threads, tf32=tf32) for path in (model, against) if path)
        logits_index(session.manifest)
        limits = [limit for each in (session, *other) if (limit := each.manifest.max_length)]
        if window and window > min(limits, default=window):
            raise InputError(f"The model takes at most {min(limits)} steps. Give a --window of no more than that.")
        codec = Tokenizer(tokenizer or tokenizer_path(session.path))
        windows = scoring.text_windows(codec, content, window or min([scoring.WINDOW, *limits]), max_tokens)
        result = scoring.perplexity(session, windows, *other)
    say(json.dumps(to_plain(asdict(result)), indent=2) if as_json else result.summary())
