"""seqx check"""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from seqx.cli.options import (
    AsJson,
    Device,
    ModelPath,
    OptionalSource,
    SourceFlags,
    Tf32,
    Threads,
    refuse_overwriting,
    with_source_flags,
)
from seqx.cli.terminal import say, say_table, working

if TYPE_CHECKING:
    from seqx.parity.report import Report


@with_source_flags
def check(
    model: ModelPath,
    source: OptionalSource = None,
    *,
    device: Device = "cpu",
    tf32: Tf32 = False,
    tolerance: Annotated[
        float | None, Option(metavar="X", help="The largest error, as a share of the largest output.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Run only the short check that export runs.")] = False,
    threads: Threads = None,
    as_json: AsJson = False,
    page: Annotated[
        Path | None, Option("--report", metavar="OUT.html", help="Also write a page of errors by time and layer.")
    ] = None,
    flags: SourceFlags,
) -> None:
    """Compare a file with PyTorch, or with its recorded cases.

    Without a SOURCE, the cases recorded at export are replayed, which needs no PyTorch.
    """
    from seqx.parity import checker
    from seqx.runtime.model_file import read_manifest

    flags.require_source(source)
    read_manifest(model)  # A wrong path should not wait for PyTorch to load.
    with working(f"Loading {source or model}") as progress, flags.opened(source) if source else nullcontext() as loaded:
        if page:
            refuse_overwriting(page, (model, *flags.files, *(loaded.files if loaded else ())))
        original, example = loaded.model if loaded else None, None
        if loaded and flags.example:
            example = flags.make_example(loaded.model).inputs
        report = checker.check(
            model,
            original,
            example_inputs=example,
            quick=quick,
            device=device,
            tolerance=tolerance,
            threads=threads,
            tf32=tf32,
            progress=progress,
        )
    report = loaded.credited(report) if loaded else report
    if as_json:
        say(report.to_json())
    else:
        say_report(report)
    if page:
        from seqx.parity.page import write_page

        write_page(report, page)
    if not report.passed:
        raise Exit(1)


def say_report(report: "Report") -> None:
    headers, rows = report.table()
    say_table([headers, *rows])
    say(f"\n{report.summary()}")
