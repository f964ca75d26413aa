"""The modes, and the error that each may cause."""

import math
from dataclasses import dataclass

from seqx.errors import InputError
from seqx.parity.criteria import Budget
from seqx.runtime.manifest import Manifest


@dataclass(frozen=True)
class Mode:
    name: str
    bits: int
    kl: float  # the default budgets
    relative: float


MODES = {
    mode.name: mode
    for mode in (Mode("fp16", 16, 0.001, 0.005), Mode("int8", 8, 0.01, 0.05), Mode("int4", 4, 0.1, 0.25))
}


def choose_mode(name: str, budget: float | None) -> Mode:
    if name not in MODES:
        raise InputError(f"The mode is int8, int4 or fp16, not {name!r}.")
    if budget is not None and (not isinstance(budget, int | float) or not 0 < budget < math.inf):
        raise InputError(f"The budget must be a finite number above 0, not {budget!r}.")
    return MODES[name]


def budget_for(manifest: Manifest, mode: Mode, given: float | None) -> Budget:
    """`given` is a mean KL if the model has logits, and otherwise a relative error."""
    if not any(spec.logits for spec in manifest.outputs):
        return Budget(mode.name, None, given or mode.relative)
    kl = given or mode.kl
    return Budget(mode.name, kl, mode.relative * math.sqrt(kl / mode.kl))
