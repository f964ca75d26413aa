"""The command line. Each command parses, calls and prints, and imports what is heavy only once it runs."""

import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Annotated

import typer

from seqx.cli import bench, chat, check, demo, export, generate, inspect, package, perplexity, quantize, run
from seqx.cli.terminal import complain, say
from seqx.errors import CheckError, SeqxError

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
if find_spec("seqx.exporter"):  # the wheel that `seqx package` writes for a device has none
    app.command()(demo.demo)
    app.command()(export.export)
    app.command()(quantize.quantize)
    app.command("quantise", hidden=True)(quantize.quantize)
    app.command()(package.package)
app.command()(check.check)
app.command()(inspect.inspect)
app.command()(bench.bench)
app.command()(run.run)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(perplexity.perplexity)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"seqx {version('seqx')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _overview(
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks, logs, and each pass's graph.")] = False,
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Export PyTorch sequence models to fast, stateful, verified ONNX.

    Exit status: 0 fine, 1 a check failed, 2 bad input or a model that cannot be exported.
    """


def execute(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    try:
        # --debug counts wherever it stands, so that it can be added to the end of a failed command.
        with _own_logs_shown() if "--debug" in arguments else nullcontext():
            app([word for word in arguments if word != "--debug"], prog_name="seqx")
    except SystemExit as stop:
        return int(stop.code or 0)
    except Exception as error:
        if "--debug" in arguments:
            traceback.print_exc()
        complain(f"Error: {_explain(error)}")
        return 1 if isinstance(error, CheckError) else 2
    return 0


@contextmanager
def _own_logs_shown() -> Iterator[None]:
    log, handler = logging.getLogger("seqx"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


def _explain(error: Exception) -> str:
    if isinstance(error, SeqxError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and str(error.name).startswith("seqx."):
        return "This needs the whole of seqx, and only its runtime for devices is installed."
    if isinstance(error, ModuleNotFoundError):
        return f"This needs the package {str(error.name).partition('.')[0]}, which is not installed."
    if isinstance(error, MemoryError):
        return "There is not enough memory."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    cause = "\n".join(str(error).strip().splitlines()[:3])
    return f"Unexpected {type(error).__name__}: {cause}\nAdd --debug to see where it came from."


def main() -> None:
    # A polite kill then cleans up drafts, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if "--debug" not in sys.argv:
        warnings.showwarning = lambda *args, **kwargs: None  # Libraries reset the filters as they are imported.
        logging.disable(logging.CRITICAL)
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.exit(execute(sys.argv[1:]))
