"""seqx beside llama.cpp, transformers, the stock ONNX export and mobius, at the shape of Mamba-130M and Mamba-2-130M.

    python benchmarks/peers.py [--chart docs/speed.svg]

All get the same random weights and threads, and take turns within one run. Prefill is a prompt of 512 tokens with
logits for the last. The files take some minutes and 6 GB to make, and are kept. The status is 1 if a target is missed.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
import transformers
from limits import READ_BYTES, one_layer, readers
from llama_peer import Llama
from peer_files import CONFIGS, STOCK_LENGTH, PeerFiles
from speed_chart import draw_chart
from timing import print_table, race

import seqx

PROMPT = 512
DECODE_TURNS = 10  # in a round; a shared machine's bandwidth moves within seconds, so few turns give a noisy ratio
MODES = ("fp32", "int8", "int4")
TARGETS = {  # what is measured, and its targets against llama.cpp for prefill and decode
    ("mamba", "fp32"): (3, 1.05),
    ("mamba", "int8"): (6, 1.8),
    ("mamba", "int4"): (4, 2),
    ("mamba2", "fp32"): (None, None),
    ("mamba2", "int8"): (2, None),
}
AGREEMENT = {"fp32": 1e-3, "int8": 0.2, "int4": 0.9}  # any further from float32, and it is not the same model


@dataclass(frozen=True)
class Tool:
    name: str
    prefill: Callable[[np.ndarray], np.ndarray]  # from the initial state, to the last logits
    decode: Callable[[np.ndarray], object] | None  # one more token
    prompt: int = PROMPT


@dataclass(frozen=True)
class Result:
    model: str
    mode: str
    work: str
    tool: str
    rate: float  # tokens a second
    limit: float
    error: float  # of its logits, against seqx in float32


def in_seqx(path: Path, threads: int) -> Tool:
    session = seqx.Session(path, threads=threads)
    if not session.kernels:
        raise SystemExit("The seqx kernels are not built.")
    return Tool("seqx", session.run, session.stream().feed)


def in_llama(path: Path, threads: int) -> Tool:
    model = Llama(path, threads, PROMPT)

    def prefill(ids: np.ndarray) -> np.ndarray:
        model.reset()
        return model.feed(ids[0].tolist())

    return Tool("llama.cpp", prefill, lambda ids: model.feed(ids[0].tolist()))


def in_transformers(folder: Path) -> Tool:
    model, caches = transformers.AutoModelForCausalLM.from_pretrained(folder).eval(), [None]

    @torch.inference_mode()
    def feed(ids: np.ndarray, cache: object = None) -> np.ndarray:
        result = model(torch.from_numpy(ids), cache_params=cache, use_cache=True, logits_to_keep=1)
        caches[0] = result.cache_params
        return result.logits.numpy()

    return Tool("transformers", feed, lambda ids: feed(ids, caches[0]))


def stock_session(path: Path, threads: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def in_stock_export(path: Path, threads: int) -> Tool:
    """It has no state, so it cannot decode."""
    session = stock_session(path, threads)
    return Tool("torch.onnx.export", lambda ids: session.run(None, {"input_ids": ids})[0], None, STOCK_LENGTH)


def in_mobius(path: Path, threads: int, one_step: bool) -> Tool:
    session = stock_session(path, threads)
    initial = {value.name: np.zeros([1, *value.shape[1:]], np.float32) for value in session.get_inputs()[1:]}
    state = dict(initial)

    def feed(ids: np.ndarray) -> np.ndarray:
        logits, *present = session.run(None, {"input_ids": ids, **state})
        state.update(zip(initial, present, strict=True))
        return logits[:, -1]

    def prefill(ids: np.ndarray) -> np.ndarray:
        state.update(initial)
        return [feed(part) for part in np.split(ids, ids.size if one_step else 1, axis=1)][-1]

    # Step by step, a short prompt gives the same rate as a long one.
    return Tool("mobius", prefill, feed, STOCK_LENGTH if one_step else PROMPT)


def rivals(files: PeerFiles, mode: str, peers: list[str]) -> Iterator[Tool]:
    yield in_seqx(files.onnx(mode), files.threads)
    if "llama.cpp" in peers:
        yield in_llama(files.gguf(mode), files.threads)
    if mode == "fp32" and "transformers" in peers:
        yield in_transformers(files.checkpoint)
    if mode == "fp32" and "stock" in peers:
        yield in_stock_export(files.stock(), files.threads)
    if mode == "fp32" and "mobius" in peers and find_spec("mobius"):
        yield in_mobius(files.mobius(), files.threads, one_step=files.name == "mamba")


def measure(files: PeerFiles, mode: str, peers: list[str], rounds: int) -> Iterator[Result]:
    ids = np.random.default_rng(0).integers(0, 50000, (1, PROMPT))
    tools, exact = list(rivals(files, mode, peers)), seqx.Session(files.onnx("fp32"), threads=files.threads)
    errors = {}
    for tool in tools:
        got, expected = (run(ids[:, :STOCK_LENGTH]).ravel() for run in (tool.prefill, exact.run))
        error = errors[tool.name] = float(np.linalg.norm(got - expected) / np.linalg.norm(expected))
        if not error <= AGREEMENT[mode]:
            raise SystemExit(f"{tool.name} is off by {error:.2g} on {files.name} in {mode}.")
    del exact
    tokens = itertools.cycle(np.split(ids, PROMPT, axis=1))
    steps = {tool.name: lambda tool=tool: tool.decode(next(tokens)) for tool in tools if tool.decode}
    prompts = {tool.name: lambda tool=tool: tool.prefill(ids[:, : tool.prompt]) for tool in tools}
    products, layers = one_layer(files.onnx(mode), PROMPT, files.threads)
    seconds = race(prompts | {"products": products}, rounds)
    limit = PROMPT / (layers * seconds["products"])
    yield from (
        Result(files.name, mode, "prefill", t.name, t.prompt / seconds[t.name], limit, errors[t.name]) for t in tools
    )
    seconds = race(steps | readers(files.threads), DECODE_TURNS * rounds, turn=0.1)
    limit = READ_BYTES / min(seconds[name] for name in readers(files.threads)) / files.onnx(mode).stat().st_size
    yield from (Result(files.name, mode, "decode", name, 1 / seconds[name], limit, errors[name]) for name in steps)


def table(results: list[Result]) -> Iterator[list[str]]:
    for (model, mode, work), group in itertools.groupby(results, lambda r: (r.model, r.mode, r.work)):
        ours, *peers = group
        for result in (ours, *peers):
            ratio, verdict = ours.rate / result.rate, ""
            if result.tool == "llama.cpp" and (target := TARGETS[model, mode][work == "decode"]):
                verdict = f"{target:g}x {'met' if ratio >= target else 'MISSED'}"
            lead = "" if result is ours else f"{ratio:.2f}x"
            share, error = f"{result.rate / result.limit:.0%}", f"{result.error:.2g}"
            yield [model, mode, work, result.tool, f"{result.rate:,.0f}", lead, verdict, share, error]


def main() -> None:
    every_peer = ["llama.cpp", "transformers", "stock", "mobius"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/peers"))
    parser.add_argument("--models", choices=CONFIGS, nargs="*", default=list(CONFIGS))
    parser.add_argument("--modes", choices=MODES, nargs="*", default=MODES)
    parser.add_argument("--peers", choices=every_peer, nargs="*", default=every_peer)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="draw Mamba's results into this SVG file")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = []
    for name in options.models:
        files = PeerFiles(options.folder, name, options.threads)
        modes = [mode for mode in options.modes if (name, mode) in TARGETS]
        results += [result for mode in modes for result in measure(files, mode, options.peers, options.rounds)]
    rows = list(table(results))
    headers = "model", "mode", "work", "tool", "tokens/s", "seqx is", "target", "of the limit", "error"
    print_table(f"130M parameters, batch 1, {options.threads} threads", headers, rows)
    print("The limit is the matrix products alone for prefill, and reading seqx's file at memory speed for decode.")
    print(f"torch.onnx.export has a fixed length of {STOCK_LENGTH}. mobius takes Mamba's prompt a token at a time.")
    (options.folder / "results.json").write_text(json.dumps([asdict(result) for result in results], indent=1))
    if options.chart:
        draw_chart(
            [(r.work, r.mode, r.tool, r.rate) for r in results if r.model == "mamba"], options.threads, options.chart
        )
    raise SystemExit(any("MISSED" in row[6] for row in rows))


if __name__ == "__main__":
    main()
