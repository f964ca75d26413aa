"""seqx bench"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from seqx.cli.options import (
    AsJson,
    Device,
    Kernels,
    ModelPath,
    OptionalSource,
    SourceFlags,
    Tf32,
    Threads,
    with_source_flags,
)
from seqx.cli.terminal import in_bytes, in_seconds, say, say_table, working

if TYPE_CHECKING:
    import numpy as np
    from torch import nn

    from seqx.runtime.measurement import Measurement
    from seqx.runtime.session import Session

DEFAULT_LENGTH = 512


@with_source_flags
def bench(
    model: ModelPath,
    source: OptionalSource = None,
    *,
    length: Annotated[int | None, Option(min=1, metavar="N", help=f"Steps in a prefill [{DEFAULT_LENGTH}].")] = None,
    batch: Annotated[int | None, Option(min=1, metavar="N", help="Rows in a call [1].")] = None,
    seconds: Annotated[float, Option(min=0, max=3600, metavar="X", help="Time to spend on each measurement.")] = 1.0,
    device: Device = "cpu",
    tf32: Tf32 = False,
    threads: Threads = None,
    kernels: Kernels = True,
    as_json: AsJson = False,
    flags: SourceFlags,
) -> None:
    """Measure prefill speed, step latency and memory.

    With a SOURCE, PyTorch is timed on the same inputs.
    """
    from seqx.parity.probes import draw
    from seqx.parity.report import replay_in_words
    from seqx.parity.torchscript import open_session
    from seqx.runtime.inputs import require_batch, require_whole_length
    from seqx.runtime.measurement import measure

    flags.require_source(source)
    with working(f"Timing {model}") as progress:
        session = open_session(model, device=device, threads=threads, kernels=kernels, tf32=tf32)
        manifest = session.manifest
        length = length or manifest.fitted_length(DEFAULT_LENGTH)
        batch = batch or manifest.fitted_batch(1)
        require_batch(manifest, batch)
        require_whole_length(manifest, length)
        inputs = draw(manifest, batch, length)
        # Before PyTorch is loaded, so that the memory is the file's own.
        measurement, pytorch_seconds = measure(session, inputs, seconds), None
        if source:
            progress(f"Timing {source} in PyTorch")
            with flags.opened(source) as loaded:
                pytorch_seconds = time_pytorch(loaded.model, session, inputs, seconds, threads)
    if as_json:
        figures: dict[str, Any] = asdict(measurement) | {
            "prefill_tokens_per_second": measurement.prefill_tokens_per_second,
            "pytorch_prefill_seconds": pytorch_seconds,
            "tf32": tf32,
            "cuda_graph": session.no_replay_reason is None,
        }
        say(json.dumps({"device": device, "threads": threads, "kernels": session.kernels} | figures))
    else:
        say(f"{model} on {device}, {'with' if session.kernels else 'without'} kernels")
        if session.device.is_gpu:
            say(f"TF32 is {'on' if tf32 else 'off'}. One step {replay_in_words(session.no_replay_reason)}.")
        say_measurement(measurement, pytorch_seconds, device)


def time_pytorch(
    model: "nn.Module", session: "Session", inputs: "tuple[np.ndarray, ...]", seconds: float, threads: int | None = None
) -> float:
    import torch

    from seqx.parity.across_devices import moved
    from seqx.parity.original import Original
    from seqx.parity.tf32 import torch_tf32
    from seqx.runtime.measurement import median_seconds

    if threads:
        torch.set_num_threads(threads)
    original = moved(Original(model, session.manifest), session.device)
    with torch_tf32(session.device.tf32):
        return median_seconds(lambda: original(*inputs), seconds)


def say_measurement(measured: "Measurement", pytorch_seconds: float | None, device: str = "cpu") -> None:
    tokens = measured.batch * measured.length

    def speed(seconds: float, count: int) -> tuple[str, str]:
        return in_seconds(seconds), f"{count / seconds:,.0f} tokens/s"

    rows = [(f"prefill of {measured.batch} x {measured.length}", *speed(measured.prefill_seconds, tokens), "")]
    if pytorch_seconds is not None:
        ratio = f"seqx is {pytorch_seconds / measured.prefill_seconds:.1f}x as fast"
        rows.append(
            (
                f"the same in PyTorch, on {'the CPU' if device == 'cpu' else device}",
                *speed(pytorch_seconds, tokens),
                ratio,
            )
        )
    if measured.step_seconds is not None and measured.step_p99_seconds is not None:
        slow = f"99% within {in_seconds(measured.step_p99_seconds)}"
        rows.append(("one step", *speed(measured.step_seconds, measured.batch), slow))
        rows.append(("state", in_bytes(measured.state_bytes), "", ""))
    if measured.peak_memory_bytes is not None:
        rows.append(("peak memory of the process", in_bytes(measured.peak_memory_bytes), "", ""))
    say_table(rows, indent="  ")
