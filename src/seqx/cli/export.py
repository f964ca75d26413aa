"""seqx export"""

import shutil
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from seqx.cli.inspect import say_overview
from seqx.cli.options import SOURCE_HELP, SourceFlags, refuse_overwriting, with_source_flags
from seqx.cli.quantize import Budget, Data, Mode
from seqx.cli.terminal import say, working
from seqx.errors import InputError

if TYPE_CHECKING:
    from seqx.exporter.pipeline import ExportResult


class Format(StrEnum):
    onnx = "onnx"
    torchscript = "torchscript"


@with_source_flags
def export(
    source: Annotated[str, Argument(metavar="SOURCE", help=SOURCE_HELP)],
    *,
    out: Annotated[Path, Option("--out", "-o", metavar="OUT", help="The file to write.")],
    flags: SourceFlags,
    output: Annotated[list[str] | None, Option(metavar="NAME", help="Keep only this output. Repeats.")] = None,
    max_length: Annotated[
        int | None, Option(min=1, metavar="N", help="The longest sequence. A step file with attention needs it.")
    ] = None,
    sample_rate: Annotated[
        int | None, Option(min=1, metavar="HZ", help="The rate of the sound that the model takes, or else gives.")
    ] = None,
    step: Annotated[bool, Option("--step", help="One token a call: static shapes, standard ops, no loops.")] = False,
    batch: Annotated[int, Option(min=1, metavar="N", help="The fixed batch of a step file.")] = 1,
    stateless: Annotated[bool, Option("--stateless", help="Whole sequences only, with no state in or out.")] = False,
    last_only: Annotated[bool, Option("--last-only", help="Give outputs for the last step only.")] = False,
    format: Annotated[Format | None, Option(help="By default torchscript if OUT ends in .pt, else onnx.")] = None,
    opset: Annotated[int, Option(metavar="N", help="The ONNX opset.")] = 17,
    inline: Annotated[bool, Option("--inline", help="Standard ops only, for tools without ONNX functions.")] = False,
    tolerance: Annotated[
        float | None,
        Option(metavar="X", help="The check's limit, for a model that amplifies rounding. Kept in the file."),
    ] = None,
    quantize: Annotated[Mode | None, Option("--quantize", "--quantise", help="Quantise the checked file.")] = None,
    data: Data = None,
    budget: Budget = None,
) -> None:
    """Export a PyTorch model, and check the file against it."""
    if batch != 1 and not step:
        raise InputError("--batch goes with --step. Any other file takes every batch.")
    out = out.expanduser()
    refuse_overwriting(out, (Path(source), *flags.files, data))
    if quantize is None and (data, budget) != (None, None):
        raise InputError("--data and --budget are for quantisation. Choose a mode with --quantize.")
    kind = (format or (Format.torchscript if out.suffix.lower() == ".pt" else Format.onnx)).value
    tokenizer = None

    def write(path: Path) -> tuple["ExportResult", Path | None]:
        """The model lives only this long, so it is not in memory while the file is quantised."""
        nonlocal tokenizer
        with flags.opened(source) as loaded:
            from seqx.exporter import pipeline

            refuse_overwriting(out, (*loaded.files, loaded.tokenizer))
            example = flags.make_example(loaded.model, max_length)
            if sample_rate and example.sample_rate not in (None, sample_rate):
                raise InputError(
                    f"{flags.example} is sampled at {example.sample_rate} Hz, and not at {sample_rate} Hz."
                )
            result = pipeline.export(
                loaded.model,
                example.inputs,
                path,
                step=step,
                stateless=stateless,
                last_only=last_only,
                format=kind,
                opset=opset,
                time_axis=example.time_axis,
                max_length=max_length,
                batch=batch,
                outputs=output or example.outputs,
                carry=flags.carried,
                call_length=flags.call_length,
                sample_rate=sample_rate or example.sample_rate,
                inline=inline,
                tolerance=tolerance,
                notes=loaded.notes,
                synthetic=example.synthetic,
                end_tokens=loaded.end_tokens,
                chat=loaded.chat,
                progress=progress,
            )
        tokenizer = loaded.tokenizer
        return replace(result, report=loaded.credited(result.report)), tokenizer

    with working(f"Loading {source}") as progress:
        if quantize:
            from seqx.exporter.pipeline import export_quantized

            settings = {"data": data, "budget": budget, "inline": inline, "progress": progress}
            result = export_quantized(write, out, quantize.value, kind, **settings)
        else:
            result, _ = write(out)
    say_result(result)
    if any(spec.vocabulary for spec in result.manifest.inputs):
        _keep_tokenizer(tokenizer, out)


def say_result(result: "ExportResult") -> None:
    say("Wrote ", newline=False)
    say_overview(result.path)
    say(result.report.summary())
    if result.quantization:
        say(f"Then quantised it to {result.quantization.mode}.\n{result.quantization.summary()}")


def _keep_tokenizer(tokenizer: Path | None, model: Path) -> None:
    from seqx.runtime.files import replacing
    from seqx.runtime.text import tokenizer_path

    beside = tokenizer_path(model)
    if tokenizer is not None:
        with replacing(beside) as draft:
            shutil.copyfile(tokenizer, draft)
        say(f"Kept {tokenizer} as {beside}.")
    elif beside.exists():
        say(f"{beside} was already there, and seqx generate will use it. Remove it if it belongs to another model.")
