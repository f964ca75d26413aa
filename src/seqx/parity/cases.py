"""Samples of the original's outputs, kept in the file so that a device with no torch can check it.

A case holds the seed of its inputs, and for each output some flat indices with the values there. Logits are sampled
in groups from one position, half of them its best scores, so that KL among a group stands for KL over them all.
"""

import base64
import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seqx.errors import InputError
from seqx.parity.comparison import Difference, compare
from seqx.parity.draws import Draws
from seqx.parity.probes import draw
from seqx.parity.schedule import Effort, Reference, Schedule
from seqx.runtime.manifest import Manifest, Output

LIMIT = 32_000  # bytes of JSON, over all cases

_EFFORT = Effort(((1, 1), (3, 5)), (23, 131), seconds=2)
_SEED = 0
_GROUP = 16


@dataclass(frozen=True, eq=False)
class Sample:
    """Part of one expected output."""

    shape: tuple[int, ...]
    scale: float
    index: np.ndarray
    values: np.ndarray
    nans: int = 0  # in the whole output; none of them is sampled

    def compare(self, got: np.ndarray, spec: Output) -> Difference:
        if got.shape != self.shape:
            return Difference.failure(f"its shape is {list(got.shape)}, and the original's was {list(self.shape)}")
        if (nans := np.count_nonzero(np.isnan(got))) != self.nans:
            return Difference.failure(f"it holds NaN in {nans} places, and the original did in {self.nans}")
        sampled = got.reshape(-1)[self.index].astype(np.float32)
        difference = compare(sampled, self.values, logits=spec.logits and not self.nans, least_scale=self.scale)
        return replace(difference, nans=self.nans, scale=difference.scale if got.dtype.kind == "f" else 1.0)


@dataclass(frozen=True, eq=False)
class Case:
    batch: int
    length: int
    inputs: tuple[np.ndarray, ...]
    expected: tuple[Sample, ...]


def record(original: Reference, manifest: Manifest) -> tuple[dict[str, Any], ...]:
    """The value of `Manifest.cases`."""
    probes = Schedule(original, replace(manifest, context=None), _SEED).run(_EFFORT).probes
    # A single small output can be near zero by chance, so every case shares the largest scale.
    scales = [max(map(_scale, outputs)) for outputs in zip(*(probe.expected for probe in probes), strict=True)]
    count = 4096 // len(manifest.outputs)
    while probes:
        cases = tuple(
            {
                "seed": _SEED,
                "batch": probe.batch,
                "length": probe.length,
                "outputs": [
                    _sample(array, spec, scale, count // len(probes))
                    for array, spec, scale in zip(probe.expected, manifest.outputs, scales, strict=True)
                ],
            }
            for probe in probes
        )
        if len(json.dumps(cases)) <= LIMIT:
            return cases
        if count > _GROUP:
            count = count * 7 // 8
        else:
            probes = probes[1:]
    return ()


def recorded(manifest: Manifest) -> list[Case]:
    try:
        return [_case(case, manifest) for case in manifest.cases]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError("The manifest's recorded cases are damaged. Export the model again.") from error


def _case(case: dict[str, Any], manifest: Manifest) -> Case:
    samples = []
    for output, _ in zip(case["outputs"], manifest.outputs, strict=True):
        index, values = (
            np.frombuffer(base64.b64decode(output[key]), dtype).reshape(-1, output["group"])
            for key, dtype in (("index", "<u4"), ("values", "<f4"))
        )
        if index.shape != values.shape or (index >= np.prod(output["shape"])).any():
            raise ValueError("the samples do not fit the output")
        samples.append(
            Sample(tuple(output["shape"]), float(output["scale"]), index, values, int(output.get("nans", 0)))
        )
    batch, length = int(case["batch"]), int(case["length"])
    if not (0 < batch <= 1024 and 0 < length <= 1 << 20):
        raise ValueError("no export records a case of this size")
    return Case(batch, length, draw(manifest, batch, length, case["seed"]), tuple(samples))


def _scale(array: np.ndarray) -> float:
    sizes = np.abs(array.astype(np.float32))
    return float(sizes.max(initial=0, where=sizes < 1e4))  # larger values may be masks; the samples speak for them


def _sample(array: np.ndarray, spec: Output, scale: float, count: int) -> dict[str, Any]:
    draws = Draws("sample", *array.shape)
    nans = int(np.count_nonzero(np.isnan(array)))
    if nans:
        numbers = np.flatnonzero(~np.isnan(array))
        index = numbers[_spread(len(numbers), count, draws)][:, None]
    elif spec.logits and array.size:
        width = array.shape[-1]
        rows = array.reshape(-1, width)
        chosen = _spread(len(rows), count // min(width, _GROUP), draws)
        index = np.array([row * width + _candidates(rows[row], draws) for row in chosen])
    else:
        index = _spread(array.size, count, draws)[:, None]
    return {
        "shape": list(array.shape),
        "scale": scale,
        "group": index.shape[1],
        "index": base64.b64encode(index.astype("<u4").tobytes()).decode(),
        "values": base64.b64encode(array.reshape(-1)[index].astype("<f4").tobytes()).decode(),
    } | ({"nans": nans} if nans else {})


def _spread(size: int, count: int, draws: Draws) -> np.ndarray:
    """One index from each of `count` equal stretches, and the very last, which has seen the most state."""
    count = min(max(count, 1), size)
    index = ((np.arange(count) + draws.uniform((count,))) * (size / max(count, 1))).astype(np.int64)
    index[-1:] = size - 1
    return index


def _candidates(scores: np.ndarray, draws: Draws) -> np.ndarray:
    order = np.argsort(-scores, kind="stable")
    best, rest = order[: _GROUP // 2], np.sort(order[_GROUP // 2 :])
    return np.concatenate([best, rest[_spread(len(rest), _GROUP // 2, draws)]])
