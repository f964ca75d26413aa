"""Writes the recorded cases as `cases.bin`: inputs already drawn and cut into chunks, for any language to replay.

The layout is in templates/readme/files.md.
"""

import struct
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from seqx.deploy.model import Model
from seqx.errors import CheckError
from seqx.parity.cases import Case, Sample, recorded
from seqx.parity.checker import check
from seqx.parity.criteria import DEFAULT_TOLERANCE
from seqx.parity.runs import uneven_chunks
from seqx.runtime.hops import steps_given
from seqx.runtime.inputs import select
from seqx.runtime.manifest import TIME, Manifest, Output

VERSION = 1
_SAMPLE = np.dtype([("index", "<u4"), ("value", "<f4"), ("allowed", "<f4")])
# Rounding activations amplifies the last bits, so another CPU's error is as large as this one's, but not the same.
_QUANTIZED_MARGIN = 2


def write_cases(model: Model, path: Path) -> None:
    manifest, report = model.manifest, check(model.file.path)
    if not report.passed:
        raise CheckError(f"{model.file.path} fails its own recorded cases, so it was not packaged.\n{report.summary()}")
    slack = {
        spec.name: _QUANTIZED_MARGIN * max(row.error for row in report.rows if row.output == spec.name)
        for spec in (manifest.outputs if manifest.quantization else ())
    }
    cases, tolerance = recorded(manifest), manifest.tolerance or DEFAULT_TOLERANCE
    with path.open("wb") as file:
        file.write(struct.pack("<II", VERSION, len(cases)))
        for case in cases:
            chunks = list(_chunks(manifest, case.length)) if manifest.streamable else [range(case.length)]
            file.write(struct.pack("<II", case.batch, len(chunks)))
            for steps in chunks:
                file.write(struct.pack("<I", len(steps)))
                for array in select(manifest, case.inputs, slice(steps.start, steps.stop)) if steps else ():
                    file.write(array.tobytes())
                for spec, sample in zip(manifest.outputs, case.expected, strict=True):
                    samples = _samples_in(
                        _given(manifest, spec, steps), case, spec, sample, tolerance, slack.get(spec.name, 0)
                    )
                    file.write(struct.pack("<I", len(samples)) + samples.tobytes())


def _chunks(manifest: Manifest, length: int) -> Iterator[range]:
    """An empty one stands for the flush."""
    if manifest.hop:
        return chain((range(length)[steps] for steps in uneven_chunks(length, manifest.hop)), [range(length, length)])
    if manifest.step_batch:
        return (range(step, step + 1) for step in range(length))
    return (range(length)[steps] for steps in uneven_chunks(length))


def _given(manifest: Manifest, spec: Output, chunk: range) -> range:
    """The steps of an output that a chunk gives."""
    return range(steps_given(manifest, spec, chunk.start), steps_given(manifest, spec, chunk.stop, ended=not chunk))


def _samples_in(steps: range, case: Case, spec: Output, sample: Sample, tolerance: float, slack: float) -> np.ndarray:
    """Those samples of an output that fall in a chunk, indexed within that chunk's own output."""
    index, values = sample.index.ravel(), sample.values.ravel()
    if spec.shape.count(TIME) == 1:
        axis, shape = spec.shape.index(TIME), list(sample.shape)
        places = np.stack(np.unravel_index(index, shape))
        inside = (places[axis] >= steps.start) & (places[axis] < steps.stop)
        places[axis] -= steps.start
        shape[axis] = max(len(steps), 1)
        index, values = np.ravel_multi_index(tuple(places[:, inside]), shape), values[inside]
    elif steps.stop < case.length:  # it describes the whole sequence
        index, values = index[:0], values[:0]
    samples = np.zeros(len(index), _SAMPLE)
    samples["index"], samples["value"] = index, values
    scales = np.maximum(sample.scale, np.abs(np.nan_to_num(values, posinf=0, neginf=0)))
    samples["allowed"] = np.maximum(slack, tolerance * scales if np.dtype(spec.dtype).kind == "f" else 0)
    return samples
