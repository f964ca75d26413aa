"""Decode of Mamba-130M in int8 for several streams at once, beside one stream. It uses the files of peers.py."""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
from peer_files import PeerFiles
from timing import Row, race, report

import seqx

TARGETS = {2: None, 4: 2.8, 8: None, 16: 7}  # for each batch, its tokens a second over those of batch 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/peers"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    session = seqx.Session(PeerFiles(options.folder, "mamba", options.threads).onnx("int8"), threads=options.threads)
    ids = np.random.default_rng(0).integers(0, 50000, (max(TARGETS), 1))
    steps = {str(batch): partial(session.stream(batch).feed, ids[:batch]) for batch in (1, *TARGETS)}
    seconds = race(steps, options.rounds, turn=0.1)
    rows = [
        Row(f"batch {batch}", seconds[str(batch)] / batch, "batch 1", seconds["1"], target)
        for batch, target in TARGETS.items()
    ]
    sys.exit(not report(f"One token of Mamba-130M in int8, {options.threads} threads", rows))


if __name__ == "__main__":
    main()
