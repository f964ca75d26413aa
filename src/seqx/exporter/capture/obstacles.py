"""Completes a refusal. A trace stops at its first obstacle, so the model is traced once more, going on past each."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from seqx.calling.preserving import WeightGuard
from seqx.errors import ExportError, InternalError
from seqx.exporter.capture.capture import capturing
from seqx.exporter.capture.opaque.translating import translate_opaque
from seqx.exporter.capture.recorder import Recorder, Way
from seqx.exporter.capture.unrolling import UnrollingLimit
from seqx.exporter.example import Example
from seqx.runtime.manifest import BATCH, TIME

_PLACE = re.compile(r"^(\S+):\d+", re.MULTILINE)
_MOST_LISTED = 20


@contextmanager
def listing_obstacles(
    model: torch.nn.Module, example: Example, keep: Sequence[str] | None, guard: WeightGuard, opset: int | None
) -> Iterator[None]:
    try:
        yield
    except InternalError:
        raise
    except ExportError as refusal:
        lines = [str(refusal)]
        # At fixed sizes, only what no limit could cure is met. Whatever goes wrong here, the refusal stands.
        with suppress(Exception), capturing(model):
            recorder = Recorder(model, example.fixing(frozenset(filter(example.varies, (BATCH, TIME)))), keep, guard)
            lines += _others(str(refusal), _survey(recorder, opset))
            lines += _in_packages("\n".join(lines), recorder.files)
        refusal.args = ("\n".join(lines),)
        raise


def _survey(recorder: Recorder, opset: int | None) -> list[str]:
    recorder.loop_plan.unroll_all()
    recorder.value_plan.whole_rows = True
    recorder.obstacles = obstacles = []
    try:
        with UnrollingLimit():
            trace = recorder.trace(Way(compiling=recorder.asks_if_compiling))
        translate_opaque(trace.graph, trace.tracer.sizes, opset)
    except ExportError as last:
        obstacles.append(str(last))
    return obstacles


def _others(refusal: str, obstacles: list[str]) -> list[str]:
    """One for each line of the model's that the refusal does not name yet."""
    named, others = {place[0] for place in _PLACE.finditer(refusal)}, []
    for line in "\n".join(obstacles).splitlines():
        if (place := _PLACE.match(line)) and place[0] not in named:
            named.add(place[0])
            others.append(line)
    unlisted = len(others) - _MOST_LISTED
    return others[:_MOST_LISTED] + [f"There are {unlisted} more."] * (unlisted > 0)


def _in_packages(refusal: str, files: set[Path]) -> list[str]:
    """The advice is to change a line, which takes a detour if that line is not the user's."""
    names, packages = set(_PLACE.findall(refusal)), {}
    for file in sorted(files):
        folders = [place for place, part in enumerate(file.parts) if part.endswith("-packages")]
        if file.name in names and folders:
            packages[file.name] = Path(file.parts[folders[-1] + 1]).stem
    return [
        f"{name} belongs to the package {package}. To change it, override that function before you export."
        for name, package in packages.items()
    ]
