"""Exports generated models and compares each with PyTorch.

    python tests/generated_models.py --count 2000 --first 0 --jobs 2

It exits with 1 if any is wrong or crashes, or if an ordinary one is refused. `--count 1` prints that model's source.
"""

import argparse
import multiprocessing
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

from generator.judging import judge


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--all", action="store_true", help="print the verdicts that are no failure too")
    options = parser.parse_args()
    tallies, failures = Counter(), defaultdict(list)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for verdict in pool.map(judge, range(options.first, options.first + options.count)):
            tallies[verdict.outcome] += 1
            if verdict.fails:
                failures[verdict.outcome].append(verdict.seed)
            if options.count == 1 or verdict.fails or options.all:
                print(verdict.with_source() if options.count == 1 else verdict, flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in tallies.most_common()))
    for outcome, seeds in failures.items():
        print(f"Seeds that fail as {outcome}:", *seeds)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
