"""What a quantisation did."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from seqx.parity.criteria import Budget
from seqx.quantization.evaluation import Errors

_FORMATS = {4: "4 bits", 6: "6 bits", 8: "8 bits", 16: "float16", 32: "float32"}


@dataclass(frozen=True)
class Change:
    before: float
    after: float

    @property
    def ratio(self) -> float:
        return self.after / self.before


@dataclass(frozen=True)
class Accuracy:
    held_out: Errors
    random: Errors
    drift: tuple[Errors, ...]  # over each quarter of one long sequence
    drift_steps: int
    other_text: Errors | None = None  # for a language model that was given data: on text that it wrote itself
    other_spectra: Errors | None = None  # for a model of signals: the worst of the held-out ones with a half made quiet


@dataclass(frozen=True)
class QuantizationReport:
    path: Path
    mode: str
    budget: Budget
    data: str  # what it was calibrated and measured on
    size: Change  # in bytes
    prefill: Change  # in tokens a second
    decode: Change | None
    accuracy: Accuracy
    perplexity: Change | None
    bits: dict[str, int]  # of each layer
    promoted: tuple[str, ...]  # the layers that were given more bits to meet the budget

    def summary(self) -> str:
        accuracy, speeds = self.accuracy, {"prefill": self.prefill, "decode": self.decode}
        drift = (errors.relative if errors.kl is None else errors.kl for errors in accuracy.drift)
        counts = [list(self.bits.values()).count(bits) for bits in _FORMATS]
        lines = {
            "Size": f"{_megabytes(self.size.after)}, {self.size.ratio:.1%} of {_megabytes(self.size.before)}",
            "Speed": ", ".join(f"{k} {s.after:,.0f} tokens/s ({s.ratio:.2f}x)" for k, s in speeds.items() if s),
            "Layers": ", ".join(f"{n} at {name}" for n, name in zip(counts, _FORMATS.values(), strict=True) if n),
            "Budget": f"{self.budget.amount}, met",
            "Held out": f"{accuracy.held_out}, on {self.data}",
            **({"Other text": f"{accuracy.other_text}, on the model's own"} if accuracy.other_text else {}),
            **({"Other spectra": str(accuracy.other_spectra)} if accuracy.other_spectra else {}),
            "Random inputs": str(accuracy.random),
            "Drift": f"{', '.join(f'{error:.2g}' for error in drift)}, by quarter of {accuracy.drift_steps} steps",
        }
        if change := self.perplexity:
            lines["Perplexity"] = f"{change.after:.5g} against {change.before:.5g} ({change.ratio - 1:+.2%})"
        kept = [f"  {name}: {_FORMATS[self.bits[name]]}" for name in self.promoted]
        heading = ["Kept at higher precision to meet the budget:"] if kept else []
        return "\n".join([*(f"{name:<14} {text}" for name, text in lines.items()), *heading, *kept])

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str, indent=2)


def _megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB" if count >= 1e8 else f"{count / 1e6:.3g} MB"
