"""Size and accuracy of a published model in int8 and int4, beside llama.cpp's Q8_0 and Q4_0.

    python benchmarks/real_weights.py novel.txt news.txt

seqx calibrates with its defaults, so no file has seen these texts. Files in the folder are kept between runs: remove
them after a change to seqx. The status is 1 if a target is missed.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from llama_peer import FORMATS, Llama, convert_to_gguf, quantize_gguf
from peer_files import published
from peer_models import SMOLLM2
from timing import print_table

import seqx
from seqx.cli import execute
from seqx.parity.perplexity import WINDOW, Window, text_windows
from seqx.runtime.files import replacing
from seqx.runtime.text import Tokenizer, read_text, tokenizer_path

MOST_INT8_RISE = 0.005  # of perplexity
MOST_INT4_KL = 0.5  # of Q4_0's
Runner = Callable[[list[int]], np.ndarray]


def files(source: str, folder: Path, threads: int) -> Iterator[tuple[str, Path]]:
    """The float32 ONNX file comes first."""
    full, full_gguf = folder / "fp32.onnx", folder / "fp32.gguf"
    if not full.exists() and execute(["export", source, "-o", str(full)]):
        raise SystemExit(2)
    yield "float32", full
    if not full_gguf.exists():
        with replacing(full_gguf) as draft:
            convert_to_gguf(published(source), draft, folder.parent)
    for mode in ("int8", "int4"):
        if not (path := folder / f"{mode}.gguf").exists():
            with replacing(path) as draft:
                quantize_gguf(full_gguf, draft, mode)
        yield FORMATS[mode], path
        if not (path := folder / f"{mode}.onnx").exists():
            print(seqx.quantize(full, path, mode, threads=threads).summary())
        yield mode, path


def runner(path: Path, threads: int) -> Runner:
    if path.suffix == ".onnx":
        session = seqx.Session(path, threads=threads)
        return lambda ids: session.run([ids])[0]
    model = Llama(path, threads, WINDOW)

    def run(ids: list[int]) -> np.ndarray:
        model.reset()
        return model.feed(ids, every_step=True)

    return run


def measured(runners: dict[str, Runner], windows: list[Window]) -> dict[str, np.ndarray]:
    """For each file, its loss and its KL from the first at each token: [2, tokens]."""
    found = defaultdict(list)
    for window in windows:
        targets, exact = torch.tensor(window.ids[window.context :])[:, None], None
        for name, run in runners.items():
            scores = torch.from_numpy(run(window.ids[:-1])[window.context - 1 :]).log_softmax(-1)
            exact = scores if exact is None else exact
            found[name].append(torch.stack([-scores.gather(1, targets)[:, 0], (exact.exp() * (exact - scores)).sum(1)]))
    return {name: torch.cat(parts, 1).double().numpy() for name, parts in found.items()}


def rows(text: str, figures: dict[str, np.ndarray], sizes: dict[str, int]) -> Iterator[list[str]]:
    for name, (losses, kls) in figures.items():
        extra = losses - figures["float32"][0]
        rise, error = np.expm1(extra.mean()), extra.std() / np.sqrt(len(extra))
        met = {
            "int8": abs(rise) <= MOST_INT8_RISE,
            "int4": kls.mean() <= MOST_INT4_KL * figures["Q4_0"][1].mean() and sizes[name] <= sizes["Q4_0"],
        }
        verdict = "" if name not in met else "met" if met[name] else "MISSED"
        change = f"{rise:+.2%} ± {error:.2%}"
        yield [
            text,
            name,
            f"{sizes[name] / 1e6:.1f}",
            f"{np.exp(losses.mean()):.2f}",
            change,
            f"{kls.mean():.3g}",
            verdict,
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default=SMOLLM2, help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--folder", type=Path, help="by default under build/real_weights")
    parser.add_argument("--max-tokens", type=int, default=2048, help="of each text")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    folder = options.folder or Path("build/real_weights", Path(options.model).name)
    paths = dict(files(options.model, folder, options.threads))
    runners = {name: runner(path, options.threads) for name, path in paths.items()}
    codec, table = Tokenizer(tokenizer_path(paths["float32"])), []
    for text in options.texts:
        figures = measured(runners, text_windows(codec, read_text(text), WINDOW, options.max_tokens))
        table += rows(text.name, figures, {name: path.stat().st_size for name, path in paths.items()})
    headers = "text", "file", "MB", "perplexity", "change, with its standard error", "KL", "target"
    print_table(f"{options.model}, on up to {options.max_tokens:,} tokens of each text", headers, table)
    raise SystemExit(any(row[-1] == "MISSED" for row in table))


if __name__ == "__main__":
    main()
