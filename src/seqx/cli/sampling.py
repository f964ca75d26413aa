"""Options of the commands that work on text."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from seqx.runtime.session import Session

MaxTokens = Annotated[int, Option("--max-tokens", "-n", min=0, metavar="N", help="The most tokens to add.")]
Temperature = Annotated[float | None, Option(metavar="X", help="0 always takes the likeliest token.")]
TopK = Annotated[int | None, Option(metavar="N", help="Sample among the N likeliest tokens.")]
TopP = Annotated[float | None, Option(metavar="X", help="Sample among the likeliest tokens that sum to X.")]
MinP = Annotated[float | None, Option(metavar="X", help="Sample among tokens at least X times as likely as the best.")]
Penalty = Annotated[float | None, Option(metavar="X", help="Above 1, discourages tokens that came before.")]
Seed = Annotated[int | None, Option(min=0, metavar="N", help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="Stop at this text or special token. Repeats.")]
StopId = Annotated[list[int] | None, Option(metavar="N", help="Stop at this token. Repeats.")]
TokenizerFile = Annotated[Path | None, Option(metavar="FILE", help="By default NAME.tokenizer.json beside the model.")]


def generation_session(model: Path, device: str, threads: int | None, tf32: bool) -> "Session":
    from seqx.parity.torchscript import ScriptSession
    from seqx.runtime.generation import GenerationSession
    from seqx.runtime.model_file import read_model_file

    kind = ScriptSession if read_model_file(model).torchscript else GenerationSession
    return kind(model, device, threads, tf32=tf32)
