"""A recording as the example of a model that takes a waveform."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from seqx.errors import InputError
from seqx.runtime.manifest import BATCH, TIME, Shape
from seqx.runtime.sound import Recording
from seqx.runtime.waveforms import Layout


def sound_example(
    file: Path, shape: Shape | None, length: int | None, fault: Callable[[np.ndarray], str]
) -> tuple[Shape, np.ndarray, int]:
    """Its axes, its samples and their rate. `fault` says why the model fails on an array, if it does.

    With no `shape`, the usual ones are tried. Two rows come first, since a convolution takes one row for a channel.
    """
    recording = Recording(file)
    block = recording.loudest()
    block = block[: len(block) // length * length or None] if length else block
    if shape is not None:
        if not (layout := Layout.of("float32", shape)):
            raise InputError(f"{file} is a waveform, which does not fit the shape {list(shape)} of --input.")
        return shape, layout.arranged(recording.rows(block, layout)), recording.rate
    count, faults = recording.channels, []
    shapes: list[Shape] = [(BATCH, TIME), (BATCH, count, TIME), (BATCH, TIME, count), (BATCH, 1, TIME)]
    for copies in (2, 1):
        for shape in dict.fromkeys(shapes):
            layout = Layout(shape, count if count in shape else 1)
            rows = recording.rows(block, layout)[:1]
            faults.append(fault(layout.arranged(rows[:, :length].repeat(copies, 0))))
            if not faults[-1]:
                return shape, layout.arranged(rows), recording.rate
    raise InputError(
        f"The model takes {len(block[:length])} samples of {file} in none of the shapes [batch,time], "
        f"[batch,{count},time] and [batch,time,{count}]. On the first, it fails with {faults[0]}\n"
        "If it takes pieces of one length, give --call-length. If it takes features and not a waveform, "
        "give those in a .npz file."
    )
