"""How long `seqx export` takes from the command line, with its imports, its audit and its quick check."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peer_files import PeerFiles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="seqx.models:SelectiveLM", help="takes vocab_size, dim and n_layers")
    small = [parser.parse_args().source, "--untrained", "--arg=vocab_size=100", "--arg=dim=128", "--arg=n_layers=4"]
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        large = [PeerFiles(Path(folder), "mamba", threads=2).checkpoint]
        for name, source, target in (("100, 128, 4", small, 20), ("Mamba-130M folder", large, 60)):
            began = time.perf_counter()
            command = [Path(sys.executable).with_name("seqx"), "export", *source, "-o", Path(folder, "out", "m.onnx")]
            subprocess.run(command, check=True, capture_output=True)
            taken = time.perf_counter() - began
            missed |= taken > target
            print(f"{name}: {taken:.1f} s (target {target} s)")
    sys.exit(missed)


if __name__ == "__main__":
    main()
