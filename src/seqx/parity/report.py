"""The result of a check, as lines, a table or JSON."""

import json
from dataclasses import asdict, dataclass, field

from seqx.runtime.placement import Placement
from seqx.runtime.records import to_plain

ONE_PASS, CHUNKS = "one pass", "chunks"
EXAMPLE, SPECIAL, RESCALED = "the example", "special values", "values times "


@dataclass(frozen=True)
class Row:
    """One output, of one probe, run in one way."""

    batch: int
    length: int
    runner: str  # "kernels", "stock", "portable" or "torchscript"
    mode: str  # ONE_PASS or CHUNKS
    output: str
    error: float  # the largest absolute error
    relative: float  # the same, as a share of the largest expected value
    top1: float | None
    kl: float | None
    first_step: int | None  # the first that is over the tolerance
    failure: str
    inputs: str = ""  # their kind in words, unless they are ordinary probes

    @property
    def passed(self) -> bool:
        return not self.failure


@dataclass(frozen=True)
class Layer:
    """A module's output inside the graph, against the same module in PyTorch."""

    module: str
    runner: str
    relative: float
    first_step: int | None
    passed: bool


@dataclass(frozen=True)
class Curve:
    """The relative error along the longest probe. Each point is the largest over `stride` steps."""

    label: str
    stride: int
    errors: tuple[float, ...]


@dataclass(frozen=True)
class Pair:
    """Two of PyTorch and the file, on the CPU and on a GPU, against each other on one probe."""

    first: str
    second: str
    relative: float
    passed: bool


@dataclass(frozen=True)
class GpuRun:
    """How one runner used the GPU."""

    runner: str
    placement: Placement | None  # None for TorchScript
    no_replay_reason: str | None


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}".removesuffix(": ")


def replay_in_words(no_replay_reason: str | None) -> str:
    return f"is no CUDA graph: {no_replay_reason}" if no_replay_reason else "replays as a CUDA graph"


@dataclass
class Report:
    file: str
    device: str
    against: str
    criterion: str
    tolerance: float | None  # None where a budget decides
    rows: list[Row] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)  # in the order in which the modules return
    curves: list[Curve] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tf32: bool = False
    gpu_runs: list[GpuRun] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        verdicts = [row.passed for row in self.rows] + [pair.passed for pair in self.pairs]
        return bool(self.rows) and all(verdicts) and self.divergence is None

    def __bool__(self) -> bool:
        """So that `assert seqx.check(...)` can fail."""
        return self.passed

    def __repr__(self) -> str:
        return self.summary()

    @property
    def divergence(self) -> Layer | None:
        """The first module whose output is wrong."""
        return next((layer for layer in self.layers if not layer.passed), None)

    def summary(self) -> str:
        """A few plain lines: what was compared, or the cause of the failure."""
        return "\n".join([*(self._success() if self.passed else self._failure()), *self._gpu(), *self.notes])

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Headers, and a line for each probe with the worst figures over its outputs and ways of running."""
        logits = any(row.kl is not None for row in self.rows)
        headers = ["inputs", "batch", "length", "largest error", "relative", *(["top-1", "KL"] * logits), "result"]
        lines = []
        probes: dict[tuple[str, int, int], list[Row]] = {}
        for row in self.rows:
            probes.setdefault((row.inputs, row.batch, row.length), []).append(row)
        for (inputs, batch, length), rows in probes.items():
            line = [
                inputs or "fresh",
                str(batch),
                str(length),
                f"{max(r.error for r in rows):.1e}",
                f"{max(r.relative for r in rows):.1e}",
            ]
            if logits:
                top1, kl = [r.top1 for r in rows if r.top1 is not None], [r.kl for r in rows if r.kl is not None]
                line += [f"{min(top1):.1%}", f"{max(kl):.1e}"] if kl else ["", ""]
            failed = [row for row in rows if not row.passed]
            lines.append([*line, f"FAILED {_only(failed, rows)}".strip() if failed else "ok"])
        return headers, lines

    def to_json(self) -> str:
        plain = {"passed": self.passed, "summary": self.summary(), **asdict(self)}
        plain["rows"] = [{**asdict(row), "passed": row.passed} for row in self.rows]
        return json.dumps(to_plain(plain), allow_nan=False)

    def _success(self) -> list[str]:
        rows = self.rows
        lengths, batches = [row.length for row in rows], sorted({row.batch for row in rows})
        ways = [" and ".join(dict.fromkeys(getattr(row, key) for row in rows)) for key in ("mode", "runner")]
        modules = len({layer.module for layer in self.layers})
        kinds = list(dict.fromkeys(row.inputs for row in rows if row.inputs))
        factors = [kind.removeprefix(RESCALED) for kind in kinds if kind.startswith(RESCALED)]
        kinds = [kind for kind in kinds if not kind.startswith(RESCALED)]
        kinds += [f"{RESCALED}{factors[0]} to {factors[-1]}"] if factors else []
        ways = [f"lengths {min(lengths)} to {max(lengths)}"] * (min(lengths) < max(lengths)) + ways
        ways += [f"also on {', '.join(kinds)}"] if kinds else []
        return [
            f"Passed against {self.against} on {self.device}: the largest error is "
            f"{max(row.relative for row in rows):.1e} of the largest output, and the limit is {self.criterion}.",
            f"Compared at batch {', '.join(map(str, batches))}; "
            f"{'; '.join(ways)}{f'; the outputs of {modules} modules' if modules else ''}.",
        ]

    def _gpu(self) -> list[str]:
        lines = [f"TF32 is {'on' if self.tf32 else 'off'}, in PyTorch and for the file."] if self.gpu_runs else []
        for run in self.gpu_runs:
            if run.placement:
                lines.append(f"Nodes ({run.runner}): {run.placement}.")
            lines.append(f"One step ({run.runner}) {replay_in_words(run.no_replay_reason)}.")
        for pair in self.pairs:
            lines.append(f"{pair.second} against {pair.first}: {pair.relative:.1e}{'' if pair.passed else ', FAILED'}.")
        return lines

    def _failure(self) -> list[str]:
        lines = [f"The file does not match {self.against} on {self.device}."]
        failed = [row for row in self.rows if not row.passed]
        if failed:
            row = min(failed, key=lambda row: (bool(row.inputs), row.length, row.batch))
            lines.append(
                f"{row.output}, {row.inputs and f'on {row.inputs} '}at batch {row.batch} and length {row.length} "
                f"({row.runner}, {row.mode}){_from_step(row.first_step)}: {row.failure}."
            )
            lines.append(
                f"{len(failed)} of {len(self.rows)} comparisons failed {_only(failed, self.rows)}".strip() + "."
            )
        if layer := self.divergence:
            lines.append(
                f"The first module that diverges is {layer.module}{_from_step(layer.first_step)}: "
                f"its error is {layer.relative:.2g} of its largest output ({layer.runner})."
            )
        if failed and all(row.mode == CHUNKS for row in failed):
            lines.append("One pass is right, so the fault is in the state that is carried between chunks.")
        return lines


def _from_step(step: int | None) -> str:
    return "" if step is None else f", from step {step}"


def _only(failed: list[Row], rows: list[Row]) -> str:
    """What the failures have in common, such as "(only kernels, chunks)"."""
    shared = [
        getattr(failed[0], key)
        for key in ("runner", "mode")
        if len({getattr(row, key) for row in failed}) == 1 < len({getattr(row, key) for row in rows})
    ]
    return f"(only {', '.join(shared)})" if shared else ""
