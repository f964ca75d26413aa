"""seqx package"""

from pathlib import Path
from typing import Annotated

from typer import Option

from seqx.cli.options import ModelPath
from seqx.cli.terminal import in_bytes, say, say_table, working


def package(
    model: ModelPath,
    target: Annotated[
        str,
        Option(
            "--target", "-t", metavar="TARGET", help="linux-x86_64, linux-aarch64, onnxruntime, web, mobile or genai."
        ),
    ],
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="A folder that is new or empty.")],
) -> None:
    """Write a folder that runs the model on a device, with no PyTorch."""
    from seqx.deploy import packaging

    with working(f"Packaging {model}") as progress:
        notes = packaging.package(model, target, out, progress=progress)
    say(f"Wrote {out} for {target}. Its README.md says how to run it.")
    say_table([(file.name, in_bytes(file.stat().st_size)) for file in sorted(out.iterdir())], indent="  ")
    for note in notes:
        say(note)
