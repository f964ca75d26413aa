"""Arguments that several commands share."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from seqx.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from seqx.sources import Source
    from seqx.sources.examples import Example

SOURCE_HELP = "FILE.py:Name, package.module:Name, a Hugging Face folder or id, or a built-in architecture's checkpoint."

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A file written by seqx export.")]
OptionalSource = Annotated[str | None, Argument(metavar="SOURCE", help=SOURCE_HELP)]
Device = Annotated[str, Option(metavar="cpu|cuda", help="Where to run. cuda:N picks a GPU.")]
Tf32 = Annotated[bool, Option("--tf32", help="Let a GPU round the inputs of matrix products to 11 bits.")]
Threads = Annotated[int | None, Option(min=1, metavar="N", help="CPU threads. By default, one for each core.")]
Kernels = Annotated[bool, Option(help="Run fused ops on the kernels, or in ONNX Runtime alone.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class SourceFlags:
    """The options that go with a SOURCE. Every command that takes one takes them all, so they can be pasted."""

    arg: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="A constructor argument, or a field of its config. Repeats."),
    ] = None
    config: Annotated[Path | None, Option(metavar="FILE.json", help="Many --arg values, or a model's config.json.")] = (
        None
    )
    config_class: Annotated[
        str | None, Option(metavar="NAME", help="The class of the constructor's config object, if not annotated.")
    ] = None
    weights: Annotated[Path | None, Option(metavar="FILE", help="A checkpoint, or a folder of shards.")] = None
    weights_key: Annotated[
        str | None, Option(metavar="KEY", help="Which of several sets of weights in the checkpoint, such as ema.")
    ] = None
    ignore_extra_weights: Annotated[
        bool, Option("--ignore-extra-weights", help="Allow weights that the model has no place for.")
    ] = False
    adapter: Annotated[str | None, Option(metavar="FOLDER|ID", help="A LoRA adapter to merge, as PEFT saves it.")] = (
        None
    )
    ignore_adapter: Annotated[
        bool, Option("--ignore-adapter", help="Leave out the adapter that lies beside the weights.")
    ] = False
    untrained: Annotated[bool, Option("--untrained", help="Use seeded random weights.")] = False
    trust_code: Annotated[
        bool, Option("--trust-code", help="Run code that is pickled in a checkpoint or shipped in a model folder.")
    ] = False
    tokenizer: Annotated[
        str | None, Option(metavar="FILE|FOLDER|ID", help="The tokenizer.json to keep beside the exported file.")
    ] = None
    input: Annotated[
        list[str] | None,
        Option(
            metavar="'NAME:DTYPE[batch,time,64]'",
            help="An input of forward, or NAME=VALUE for a fixed one. Inferred for token ids. Repeats.",
        ),
    ] = None
    example: Annotated[
        Path | None, Option(metavar="INPUTS.npz|SOUND.wav", help="Real inputs, for masks, lengths and sound.")
    ] = None
    time_axis: Annotated[
        str,
        Option(metavar="N|none", help="The time axis of inputs that no --input describes. With none, they have none."),
    ] = "1"
    carry: Annotated[
        list[str] | None,
        Option(metavar="NAME[=OUTPUT]", help="An argument of forward that takes what the last call returned. Repeats."),
    ] = None
    call_length: Annotated[
        int | None, Option(min=1, metavar="N", help="Call the model on pieces of this many steps, one after another.")
    ] = None

    @property
    def carried(self) -> dict[str, str | None]:
        return {name: output or None for name, _, output in (text.partition("=") for text in self.carry or ())}

    def make_example(self, model: "nn.Module", max_length: int | None = None) -> "Example":
        from seqx.sources import make_example

        return make_example(
            model,
            self.input or (),
            self.example,
            time_axis=self.axis_of_time,
            max_length=max_length,
            carried=list(self.carried),
            call_length=self.call_length,
        )

    @property
    def axis_of_time(self) -> int | None:
        if not self.time_axis.isdecimal() and self.time_axis.lower() != "none":
            raise InputError(f"--time-axis is an axis, counted from 0, or none. It cannot be {self.time_axis!r}.")
        return int(self.time_axis) if self.time_axis.isdecimal() else None

    @property
    def files(self) -> tuple[Path | None, ...]:
        return self.config, self.weights, self.example

    def require_source(self, source: str | None) -> None:
        """Without this, `check MODEL --weights FILE` would pass without ever reading that file."""
        given = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        if source is None and given:
            raise InputError(f"--{given[0].replace('_', '-')} goes with a SOURCE. Name one after the model file.")

    @contextmanager
    def opened(self, source: str) -> Iterator["Source"]:
        """The loaded source. The stand-ins last for the block, since `forward` may import them too."""
        from seqx.idioms import stand_ins
        from seqx.sources import SourceOptions, load_source
        from seqx.sources.arguments import parse_arguments, suspecting

        options = SourceOptions(
            arguments=parse_arguments(self.arg or ()),
            config=self.config and self.config.expanduser(),
            config_class=self.config_class,
            weights=self.weights and self.weights.expanduser(),
            weights_key=self.weights_key,
            ignore_extra_weights=self.ignore_extra_weights,
            adapter=self.adapter,
            ignore_adapter=self.ignore_adapter,
            untrained=self.untrained,
            trust_code=self.trust_code,
            tokenizer=self.tokenizer,
        )
        with stand_ins.installed():
            loaded = load_source(source, options)
            with suspecting(options.with_config_as_arguments().arguments):
                yield loaded


def with_source_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of SourceFlags in place of the command's keyword-only parameter `flags`."""
    shared = inspect.signature(SourceFlags).parameters

    @functools.wraps(command)
    def gather(**arguments: Any) -> None:
        flags = SourceFlags(**{name: arguments.pop(name) for name in shared})
        command(**arguments, flags=flags)

    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        replacements = shared.values() if parameter.name == "flags" else [parameter]
        parameters += [each.replace(kind=parameter.kind) for each in replacements]
    gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather


def refuse_overwriting(output: Path, inputs: Iterable[Path | None]) -> None:
    from seqx.runtime.files import weights_beside

    files = [file for path in inputs if path for file in (path, weights_beside(path))]
    if output.exists() and any(file.exists() and file.samefile(output) for file in files):
        raise InputError(f"{output} is one of this command's inputs. Choose another output path.")
