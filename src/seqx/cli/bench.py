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
_SOUND_SECONDS = 4


@with_source_flags
def bench(
    model: ModelPath,
    source: OptionalSource = None,
    *,
    length: Annotated[int | None, Option(min=1, metavar="N", help=f"Steps in a prefill [{DEFAULT_LENGTH}].")] = None,
    batch: Annotated[int | None, Option(min=1, metavar="N", help="Rows in a call [1].")] = None,
    frame: Annotated[
        int | None, Option(min=1, metavar="N", help="Steps in each timed feed. By default, the model's hop.")
    ] = None,
    sample_rate: Annotated[
        float | None, Option(min=0.001, metavar="HZ", help="Input steps in a second, if the file does not say.")
    ] = None,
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
    from seqx.runtime.waveforms import steps_per_second, usual_frame

    flags.require_source(source)
    with working(f"Timing {model}") as progress:
        session = open_session(model, device=device, threads=threads, kernels=kernels, tf32=tf32)
        manifest = session.manifest
        rate = sample_rate or steps_per_second(manifest)
        frame = frame or usual_frame(manifest, rate)
        length = length or manifest.fitted_length(max(DEFAULT_LENGTH, round((rate or 0) * _SOUND_SECONDS), 8 * frame))
        batch = batch or manifest.fitted_batch(1)
        require_batch(manifest, batch)
        require_whole_length(manifest, length)
        inputs = draw(manifest, batch, length)
        # Before PyTorch is loaded, so that the memory is the file's own.
        measurement, pytorch_seconds = measure(session, inputs, seconds, frame), None
        if source:
            progress(f"Timing {source} in PyTorch")
            with flags.opened(source) as loaded:
                pytorch_seconds = time_pytorch(loaded.model, session, inputs, seconds, threads)
    if as_json:
        figures: dict[str, Any] = asdict(measurement) | {
            "prefill_tokens_per_second": measurement.prefill_tokens_per_second,
            "pytorch_prefill_seconds": pytorch_seconds,
            "real_time_factor": rate and measurement.real_time_factor(rate),
            "frame_real_time_factor": rate and measurement.frame_real_time_factor(rate),
            "tf32": tf32,
            "cuda_graph": session.no_replay_reason is None,
        }
        say(json.dumps({"device": device, "threads": threads, "kernels": session.kernels} | figures))
    else:
        say(f"{model} on {device}, {'with' if session.kernels else 'without'} kernels")
        if session.device.is_gpu:
            say(f"TF32 is {'on' if tf32 else 'off'}. One step {replay_in_words(session.no_replay_reason)}.")
        say_measurement(measurement, pytorch_seconds, device, rate)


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


def say_measurement(
    measured: "Measurement", pytorch_seconds: float | None, device: str = "cpu", rate: float | None = None
) -> None:
    """`rate` is the input's steps in a second, where it is sound."""
    tokens = measured.batch * measured.length

    def speed(seconds: float, count: int) -> tuple[str, str]:
        if rate:
            return in_seconds(seconds), f"real-time factor {seconds * rate * measured.batch / count:.3g}"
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
        name = "one step" if measured.frame == 1 else f"a frame of {measured.frame} steps"
        name += f" ({in_seconds(measured.frame / rate)} of sound)" if rate else ""
        rows.append((name, *speed(measured.step_seconds, measured.batch * measured.frame), slow))
        rows.append(("state", in_bytes(measured.state_bytes), "", ""))
    if measured.peak_memory_bytes is not None:
        rows.append(("peak memory of the process", in_bytes(measured.peak_memory_bytes), "", ""))
    say_table(rows, indent="  ")
