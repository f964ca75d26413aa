"""Quantised language models with no kernels, against llama.cpp.

python benchmarks/stock.py mamba/int8.onnx mamba/int8.gguf [MORE PAIRS]

`peers.py` makes such files. The status is 1 if a target is missed.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from peer_tools import in_llama, in_seqx
from timing import print_table, race

from seqx.runtime.generation import GenerationSession

THREADS, PROMPT, CONTEXT = 2, 512, 2048

# A process of its own, so that nothing else counts as its memory.
_LOAD = f"""
import sys, time
from seqx.runtime.generation import GenerationSession
began = time.perf_counter()
stream = GenerationSession(sys.argv[1], threads={THREADS}, kernels=False).stream()
print(time.perf_counter() - began)
stream.feed([[1] * {PROMPT}])
stream.feed([[1]])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def measured(path: Path, gguf: Path) -> list[tuple[str, str, str, bool]]:
    seconds, kibibytes = map(float, subprocess.check_output([sys.executable, "-c", _LOAD, path], text=True).split())
    megabytes, most = kibibytes * 1024 / 1e6, 3 * path.stat().st_size / 1e6 + 150
    rows = [
        ("load", f"{seconds:.2f} s", "2 s", seconds <= 2),
        ("peak memory", f"{megabytes:.0f} MB", f"{most:.0f} MB", megabytes <= most),
    ]
    tools = in_seqx(GenerationSession(path, threads=THREADS, kernels=False).stream()), in_llama(gguf, THREADS, CONTEXT)
    ids = np.random.default_rng(0).integers(1000, size=(1, PROMPT))
    for work, given, rounds, target in (("prefill", ids, 2, 2), ("decode", ids[:, :1], 8, 1.3)):
        ours, theirs = race({tool.name: partial(getattr(tool, work), given) for tool in tools}, rounds).values()
        rates = f"{given.size / ours:,.0f} against {given.size / theirs:,.0f} tokens/s: {theirs / ours:.2f}x"
        rows.append((work, rates, f"{target}x", theirs / ours >= target))
    return rows


def main() -> bool:
    paths, met = [Path(argument) for argument in sys.argv[1:]], True
    if not paths or len(paths) % 2:
        sys.exit(__doc__)
    for path, gguf in zip(paths[::2], paths[1::2], strict=True):
        rows = measured(path, gguf)
        cells = [(*row, "met" if passed else "MISSED") for *row, passed in rows]
        print_table(str(path), ("work", "measured", "target", ""), cells)
        met &= all(row[-1] for row in rows)
    return met


if __name__ == "__main__":
    sys.exit(not main())
