"""seqx beside llama.cpp, onnxruntime-genai and others, on Mamba, a transformer and three hybrids.

    python benchmarks/peers.py [--models smollm2 lfm2] [--chart docs/speed.svg]

All tools get the same weights and threads, and take turns within one run. Prefill is a prompt with logits for its last
token, and decode goes on from there. The files take about 15 minutes and 25 GB to make, and are kept: after a change
to the exporter or the quantiser, pass --fresh. The status is 1 if a target is missed.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import peer_tools
import torch
import transformers
from limits import PRODUCTS, READ_BYTES, multiplier, reader
from peer_files import PROBE, PeerFiles
from peer_models import MODELS
from peer_tools import Tool
from speed_chart import Bar, draw_chart
from timing import print_table, race

import seqx
from seqx.runtime.files import model_bytes

PROMPT = 512
# In each round. A shared machine's bandwidth moves within seconds, so few turns give a noisy ratio.
DECODE_TURNS, STEPS_IN_A_TURN = 5, 16
MODES = ("fp32", "int8", "int4")
PEERS = ("llama.cpp", "genai", "transformers", "stock", "mobius")
AGREEMENT = {"fp32": 1e-3, "int8": 0.2, "int4": 0.9}  # any further from float32, and it may be another model
BUILT_BY_GENAI = ("smollm2", "lfm2")  # its builder has no Mamba layer, and no Qwen3.5 without the vision model
CHARTED = ("mamba", "smollm2", "lfm2")


@dataclass(frozen=True)
class Case:
    model: str
    mode: str
    prefill: float | None = None  # the targets against llama.cpp
    decode: float | None = None
    memory: float | None = None  # the target for decode, as a share of memory speed
    prompt: int = PROMPT


CASES = (
    Case("mamba", "fp32", 3, 1.05),
    Case("mamba", "int8", 6, 1.8),
    Case("mamba", "int4", 4, 2),
    Case("mamba2", "fp32", None, 1.05),
    Case("mamba2", "int8", 7, 1.6),
    Case("smollm2", "int8", 4, 1.8),
    Case("smollm2", "int4", 2.5, 2),
    Case("smollm2", "int8", 4, 2, prompt=4096),
    *(
        Case(model, mode, prefill, 1.25, 0.8)
        for model in ("lfm2", "granite", "qwen3_5")
        for mode, prefill in (("int8", 4), ("int4", 2.2))
    ),
)


@dataclass(frozen=True)
class Result:
    case: Case
    work: str
    tool: str
    rate: float  # tokens a second
    limit: float
    error: float  # of its logits, against transformers in float32


def peers_of(case: Case, files: PeerFiles, wanted: list[str], context: int) -> list[Callable[[], Tool]]:
    """Makes the files of each peer that takes this case, and gives a way to open each."""
    openers, threads, plain = [], files.threads, case.mode == "fp32" and files.is_mamba
    if "llama.cpp" in wanted:
        openers.append(partial(peer_tools.in_llama, files.gguf(case.mode), threads, context))
    if "genai" in wanted and case.model in BUILT_BY_GENAI and find_spec("onnxruntime_genai"):
        openers.append(partial(peer_tools.in_genai, files.genai(case.mode), threads, context))
    if "transformers" in wanted and plain:
        openers.append(partial(peer_tools.in_transformers, files.checkpoint))
    if "stock" in wanted and plain:
        openers.append(partial(peer_tools.in_stock_export, files.stock(), threads))
    if "mobius" in wanted and plain and find_spec("mobius"):
        openers.append(partial(peer_tools.in_mobius, files.mobius(), threads, case.model == "mamba"))
    return openers


def error_of(tool: Tool, expected: np.ndarray) -> float:
    return float(np.linalg.norm(tool.prefill(PROBE).ravel() - expected) / np.linalg.norm(expected))


def measure(case: Case, files: PeerFiles, peers: list[str], rounds: int) -> Iterator[Result]:
    path, reference, turns = files.onnx(case.mode), files.reference(), DECODE_TURNS * rounds
    openers = peers_of(case, files, peers, case.prompt + turns * STEPS_IN_A_TURN + 8)
    session = seqx.Session(path, threads=files.threads)
    if not session.kernels:
        raise SystemExit("The seqx kernels are not built.")
    stream, ids = session.stream(), np.random.default_rng(0).integers(0, PROBE.max(), (1, case.prompt))
    tools = [peer_tools.in_seqx(stream), *(opened() for opened in openers)]
    errors = {tool.name: error_of(tool, reference["logits"]) for tool in tools}

    prompts = {tool.name: partial(tool.prefill, ids[:, : tool.longest]) for tool in tools}
    products = multiplier(case.mode != "fp32", files.threads)
    seconds = race(prompts | {"products": products}, rounds if case.prompt == PROMPT else 1)
    limit = PRODUCTS / seconds["products"] / int(reference["weights"])
    for tool in tools:
        rate = (tool.longest or case.prompt) / seconds[tool.name]
        yield Result(case, "prefill", tool.name, rate, limit, errors[tool.name])

    # Every tool takes as many steps, so that their caches grow alike.
    state_bytes = sum(value.nbytes for value in stream.state().values.values())
    tokens = itertools.cycle(np.split(ids, case.prompt, axis=1))
    steps = {tool.name: lambda tool=tool: tool.decode(next(tokens)) for tool in tools if tool.decode}
    seconds = race(steps | {"memory": reader(files.threads)}, turns, turn=0, calls=STEPS_IN_A_TURN)
    limit = READ_BYTES / seconds["memory"] / (model_bytes(path) + state_bytes)
    yield from (Result(case, "decode", name, 1 / seconds[name], limit, errors[name]) for name in steps)
    for tool in tools:
        tool.close()


def verdict(figure: float, target: float | None, form: str) -> str:
    return "" if target is None else f"{form.format(target)} {'met' if figure >= target else 'MISSED'}"


def table(results: list[Result]) -> Iterator[list[str]]:
    for (case, work), group in itertools.groupby(results, lambda result: (result.case, result.work)):
        ours, *peers = group
        for result in (ours, *peers):
            ratio, share = ours.rate / result.rate, result.rate / result.limit
            targets = {
                "seqx": verdict(share, case.memory if work == "decode" else None, "{:.0%}"),
                "llama.cpp": verdict(ratio, getattr(case, work), "{:g}x"),
            }
            figures = f"{result.rate:,.0f}", "" if result is ours else f"{ratio:.2f}x", f"{share:.0%}"
            labels = case.model, case.mode, str(case.prompt), work, result.tool
            agreement = "" if result.error <= AGREEMENT[case.mode] else f", MISSED {AGREEMENT[case.mode]}"
            yield [*labels, *figures, targets.get(result.tool, ""), f"{result.error:.2g}{agreement}"]


def report(results: list[Result], threads: int) -> bool:
    """Says whether every target was met."""
    headers = "model", "mode", "prompt", "work", "tool", "tokens/s", "seqx is", "of the limit", "target", "error"
    print_table(f"Batch 1, {threads} threads", headers, rows := list(table(results)))
    print("Prefill's limit is a model's matrix products alone, at the speed of one whose weights stay in the cache.")
    print("Decode's limit is reading seqx's file and its state after the prompt once, at memory speed.")
    print(f"torch.onnx.export has a fixed length of {PROBE.size}. mobius takes Mamba's prompt a token at a time.")
    return not any("MISSED" in cell for row in rows for cell in row)


def bars(results: list[Result]) -> list[Bar]:
    shown = (r for r in results if r.case.model in CHARTED and r.case.mode != "fp32" and r.case.prompt == PROMPT)
    return [Bar(MODELS[r.case.model].title, r.work, r.case.mode, r.tool, r.rate) for r in shown]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/peers"))
    parser.add_argument("--models", choices=MODELS, nargs="*", default=list(MODELS))
    parser.add_argument("--modes", choices=MODES, nargs="*", default=MODES)
    parser.add_argument("--prompts", type=int, nargs="*", default=sorted({case.prompt for case in CASES}))
    parser.add_argument("--peers", choices=PEERS, nargs="*", default=PEERS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fresh", action="store_true", help="make seqx's files again")
    parser.add_argument("--make", choices=("seqx", "peers"), help="make these files, and time nothing")
    parser.add_argument("--chart", type=Path, help=f"draw the results for {', '.join(CHARTED)} into this SVG file")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results: list[Result] = []
    for name in options.models:
        files = PeerFiles(options.folder, name, options.threads)
        if options.fresh:
            files.forget_onnx()
        for case in (c for c in CASES if c.model == name and c.mode in options.modes and c.prompt in options.prompts):
            if options.make == "seqx":
                files.onnx(case.mode)
            elif options.make == "peers":
                files.reference()
                peers_of(case, files, options.peers, case.prompt)
            else:
                results += measure(case, files, options.peers, options.rounds)
                (options.folder / "results.json").write_text(json.dumps(list(map(asdict, results)), indent=1))
    met = not results or report(results, options.threads)
    if results and options.chart:
        draw_chart(bars(results), options.threads, options.chart)
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
