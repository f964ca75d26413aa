"""Times rivals in turn, so that drift on the machine touches them alike, and prints ratios beside their targets."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

# ONNX Runtime's idle threads spin for about 50 ms, and would take a core from the next rival.
SETTLE_SECONDS = 0.1


def race(
    rivals: Mapping[str, Callable[[], object]], rounds: int = 5, turn: float = 0.05, calls: int = 1
) -> dict[str, float]:
    """Each rival's median seconds for a call. A turn lasts for `turn` seconds, and at least `calls` calls."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for call in rivals.values():
        call()
    for _ in range(rounds):
        for name, call in rivals.items():
            time.sleep(SETTLE_SECONDS)
            now = time.perf_counter()
            end, wanted = now + turn, len(samples[name]) + calls
            while now < end or len(samples[name]) < wanted:
                call()
                began, now = now, time.perf_counter()
                samples[name].append(now - began)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


@dataclass(frozen=True)
class Row:
    work: str
    seconds: float
    peer: str
    peer_seconds: float
    target: float | None = None  # the least acceptable ratio

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def met(self) -> bool:
        return self.target is None or self.ratio >= self.target


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*headers, title=title, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=160, markup=False).print(table)


def report(title: str, rows: list[Row]) -> bool:
    """Print the rows as a Markdown table, and say whether every target was met."""
    cells = []
    for row in rows:
        target = "" if row.target is None else f"{row.target:g}x {'met' if row.met else 'MISSED'}"
        times = duration(row.seconds), row.peer, duration(row.peer_seconds)
        cells.append((row.work, *times, f"{row.ratio:,.2f}x", target))
    print_table(title, ("work", "seqx", "peer", "peer's time", "ratio", "target"), cells)
    return all(row.met for row in rows)
