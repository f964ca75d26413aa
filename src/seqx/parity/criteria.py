"""What counts as a match: a tolerance for an exact file, or the budget of a quantised one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqx.errors import InputError
from seqx.parity.comparison import SMALLEST_SCALE, Difference
from seqx.runtime.manifest import Manifest

DEFAULT_TOLERANCE = 1e-4

# A file is written only if it meets its budget, but on other inputs or another CPU its mean is a little different.
_LEEWAY = 2
_EARLY_LEEWAY = 5  # beyond that, for the shortest probes alone: a sequence's first steps are not typical of it
_ODDS = 1e4  # against failing a file by chance
_STAKES = 0.99 * 0.5 ** np.arange(10)


@dataclass(frozen=True)
class Tolerance:
    """The largest error, as a share of the largest expected value."""

    limit: float

    def __str__(self) -> str:
        return f"{self.limit:g}"

    def failures(self, differences: Sequence[Difference]) -> list[str]:
        """Why each difference fails, or nothing."""
        return [
            difference.problem
            if difference.problem or difference.within(self.limit)
            else f"the error is {difference.relative:.2g} of the largest output, and {self.limit:g} is allowed"
            for difference in differences
        ]


@dataclass(frozen=True)
class Budget:
    """Mean KL for logits, or else the norm of the error as a share of the output's norm."""

    mode: str
    kl: float | None  # for logits, if the model has any
    relative: float  # for the other outputs

    @classmethod
    def from_manifest(cls, record: dict[str, Any]) -> "Budget":
        mode, budget = str(record.get("mode", "quantisation")), record["budget"]
        if record["metric"] == "relative":
            return cls(mode, None, budget)
        # Noise of deviation s in the logits costs about s^2 / 2 nats, which gives other outputs a like allowance.
        return cls(mode, budget, record.get("relative_budget", math.sqrt(2 * budget)))

    def for_manifest(self) -> dict[str, str | float]:
        if self.kl is None:
            return {"mode": self.mode, "metric": "relative", "budget": self.relative}
        return {"mode": self.mode, "metric": "kl", "budget": self.kl, "relative_budget": self.relative}

    @property
    def amount(self) -> str:
        return f"a relative error of {self.relative:g}" if self.kl is None else f"a mean KL of {self.kl:g} nats"

    def __str__(self) -> str:
        return f"the {self.mode} budget, {self.amount}"

    def shares(self, differences: Sequence[Difference]) -> list[np.ndarray]:
        """What each position of one output spends. The budget is met if their mean is at most 1.

        A share grows as the square of the noise, so the shares that layers cause roughly add up.
        """
        if self.kl is not None and self.in_nats(differences):
            return [difference.kls / self.kl for difference in differences]
        size = max(sum(difference.squared_size for difference in differences), SMALLEST_SCALE**2)
        positions = sum(difference.positions for difference in differences)
        return [difference.squared_errors * (positions / size / self.relative**2) for difference in differences]

    def failures(self, differences: Sequence[Difference], leeway: float = _LEEWAY) -> list[str]:
        """Why each difference fails, or nothing. They are of one output and way of running, shortest probe first."""
        failures = [difference.problem for difference in differences]
        places = [place for place, d in enumerate(differences) if not d.problem and d.positions]
        sound = [differences[place] for place in places]
        shares = self.shares(sound)
        trials = [(len(shares), leeway), *((count, leeway * _EARLY_LEEWAY) for count in range(1, len(shares)))]
        for count, allowed in trials if shares else ():
            if _surely_over((pooled := np.concatenate(shares[:count])) / allowed):
                reason = self._excess(sound, pooled.mean(), "all" if count == len(shares) else "the shortest")
                for place, share in zip(places[:count], shares, strict=False):
                    failures[place] = reason if share.mean() > allowed else ""
                break
        return failures

    def in_nats(self, differences: Sequence[Difference]) -> bool:
        return self.kl is not None and all(difference.kl is not None for difference in differences)

    def figure(self, differences: Sequence[Difference], share: float) -> float:
        """A share of the budget as a KL or a relative error, whichever these differences are measured in."""
        return share * self.kl if self.kl and self.in_nats(differences) else math.sqrt(share) * self.relative

    def _excess(self, differences: Sequence[Difference], share: float, which: str) -> str:
        name = "mean KL" if self.in_nats(differences) else "relative error"
        mean, limit = self.figure(differences, share), self.figure(differences, 1)
        return f"the {name} is {mean:.2g} over {which} probes, and the {self.mode} budget is {limit:g}"


def _surely_over(shares: np.ndarray) -> bool:
    """Whether these show that the mean of their distribution is above 1, however heavy its tail.

    Stake a part of one's wealth on each share in turn, and get back that part times the share. If the mean is at most
    1 the game is at best fair, so by Markov's inequality wealth grows N-fold at most once in N games. One wild token
    wins one round; only many that are over the budget win the game.
    """
    wealth = [np.log1p(stake * (shares - 1)).sum() for stake in _STAKES]
    return bool(np.logaddexp.reduce(wealth) >= math.log(_ODDS * len(_STAKES)))


def criterion_for(manifest: Manifest, tolerance: float | None) -> Tolerance | Budget:
    if tolerance is not None:
        if not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
            raise InputError(f"The tolerance must be a finite number of at least 0, not {tolerance!r}.")
        return Tolerance(tolerance)
    if manifest.quantization is None:
        return Tolerance(manifest.tolerance or DEFAULT_TOLERANCE)
    return Budget.from_manifest(manifest.quantization)
