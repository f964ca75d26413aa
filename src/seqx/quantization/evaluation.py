"""How far a quantised model's outputs are from the float model's."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from seqx.errors import InputError
from seqx.parity.comparison import Difference, compare
from seqx.parity.criteria import Budget
from seqx.parity.perplexity import losses
from seqx.parity.runs import run_simply
from seqx.parity.schedule import Probe
from seqx.quantization.passes import Piece
from seqx.runtime.inputs import along
from seqx.runtime.manifest import TIME, Manifest
from seqx.runtime.session import Session

_COMPARED_VALUES = 1 << 25  # of one output; beyond that, evenly spaced steps stand for the rest


@dataclass(frozen=True)
class Errors:
    """Of the worst output of each kind."""

    share: float  # of the budget; above 1 is over it
    kl: float | None = None  # the mean over positions, in nats
    top1: float | None = None
    relative: float | None = None  # of outputs that are not logits: the error's norm over the output's

    def __str__(self) -> str:
        kl = [] if self.kl is None else [f"KL {self.kl:.2g}, top-1 agreement {self.top1:.1%}"]
        return ", ".join(kl + ([] if self.relative is None else [f"relative error {self.relative:.2g}"]))


def errors_along(
    manifest: Manifest,
    budget: Budget,
    got: Iterable[Piece],
    expected: Iterable[Piece],
    size: tuple[int, int],
    parts: int = 1,
) -> list[Errors]:
    """For each of some equal parts of the length. `size` is the batch and the length."""
    batch, length = size
    found: list[list[list[Difference]]] = [[[] for _ in manifest.outputs] for _ in range(parts)]
    for ours, theirs in zip(got, expected, strict=True):
        steps = np.array(ours.steps)
        for index, spec in enumerate(manifest.outputs):
            pair = ours.values[index], theirs.values[index]
            if manifest.hop and not pair[0].size:
                continue
            if spec.shape.count(TIME) != 1 or manifest.hop:
                found[steps[-1] * parts // length][index].append(compare(*pair, spec.shape, spec.logits))
                continue
            stride = 1 + pair[0].size // len(steps) // len(ours.rows) * batch * length // _COMPARED_VALUES
            for part in np.unique(steps * parts // length):
                chosen = np.flatnonzero((steps * parts // length == part) & (steps % stride == 0))
                cut = along(spec.shape, chosen)  # type: ignore[arg-type]
                found[part][index].append(compare(pair[0][cut], pair[1][cut], spec.shape, spec.logits))
    for index, spec in enumerate(manifest.outputs):
        differences = [difference for outputs in found for difference in outputs[index]]
        if any(d.nans for d in differences) and not any(d.finite for d in differences):
            raise InputError(f"The float model's {spec.name} is all NaN on the sample inputs. Give real ones as data.")
    return [_pooled(outputs, budget) for outputs in found if any(outputs)]


def _pooled(outputs: Sequence[Sequence[Difference]], budget: Budget) -> Errors:
    shares, kls, agreements, relatives = [0.0], [], [], []
    for differences in outputs:
        if any(difference.problem for difference in differences):
            shares.append(math.inf)
            relatives.append(math.inf)
        elif compared := [d for d in differences if d.positions]:
            shares.append(float(np.concatenate(budget.shares(compared)).mean()))
            if budget.in_nats(compared):
                kls.append(budget.figure(compared, shares[-1]))
                agreements.append(
                    float(np.average([d.top1 or 0 for d in compared], weights=[d.positions for d in compared]))
                )
            else:
                relatives.append(budget.figure(compared, shares[-1]))
    return Errors(max(shares), max(kls, default=None), min(agreements, default=None), max(relatives, default=None))


def fails_the_check(session: Session, probes: Sequence[Probe], budget: Budget) -> str:
    """Why `seqx check` might fail the file on its own probes, or nothing. The check's leeway is left unspent."""
    specs = session.manifest.outputs
    found: list[list[Difference]] = [[] for _ in specs]
    for probe in probes:
        outputs = run_simply(session, *probe.inputs)
        for spec, differences, got, expected in zip(specs, found, outputs, probe.expected, strict=True):
            differences.append(compare(got, expected, spec.shape, spec.logits))
    return next((reason for differences in found for reason in budget.failures(differences, leeway=1) if reason), "")


def perplexity(results: Iterable[Piece], output: int, targets: np.ndarray) -> float:
    """A piece whose logits are for its last step alone counts for that step."""
    found = []
    for piece in results:
        logits = piece.values[output]
        found.append(losses(logits, targets[piece.rows, piece.steps.stop - logits.shape[1] : piece.steps.stop]).ravel())
    return float(np.exp(np.concatenate(found).mean(dtype=np.float64)))
