"""seqx quantize"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from seqx.cli.options import AsJson, ModelPath, Threads
from seqx.cli.terminal import say, working


class Mode(StrEnum):
    int8 = "int8"
    int4 = "int4"
    fp16 = "fp16"


Data = Annotated[
    Path | None,
    Option(metavar="FILE", help="UTF-8 text, a recording or a .npz of inputs, to calibrate and measure on."),
]
Budget = Annotated[
    float | None,
    Option(metavar="KL", help="The largest mean KL in nats, or relative error if there are no logits."),
]


def quantize(
    model: ModelPath,
    *,
    out: Annotated[Path, Option("--out", "-o", metavar="OUT", help="The file to write.")],
    mode: Annotated[Mode, Option(help="How the weights are stored.")] = Mode.int8,
    data: Data = None,
    budget: Budget = None,
    tokenizer: Annotated[
        Path | None, Option(metavar="FILE.json", help="For text data. By default, the one beside the model.")
    ] = None,
    inline: Annotated[bool, Option("--inline", help="Standard ops only, for tools without ONNX functions.")] = False,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Make a file smaller and faster, and measure what that costs.

    Sensitive layers keep more bits, to meet the budget. If it cannot be met, nothing is written and the status is 1.
    """
    from seqx.quantization import pipeline

    with working(f"Loading {model}") as progress:
        report = pipeline.quantize(
            model,
            out.expanduser(),
            mode.value,
            data=data,
            budget=budget,
            tokenizer=tokenizer,
            inline=inline,
            threads=threads,
            progress=progress,
        )
    say(report.to_json() if as_json else f"Wrote {report.path} in {report.mode}.\n{report.summary()}")
