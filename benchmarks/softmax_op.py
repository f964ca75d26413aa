"""Softmax attention alone on two threads, beside PyTorch's fused attention."""

import argparse
import itertools
import sys
from functools import partial
from pathlib import Path

import torch
from timing import Row, race, report
from torch.nn.functional import scaled_dot_product_attention

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from op_graphs import aligned, op_model, open_session
from softmax_cases import PLAIN, op_name, softmax_inputs

PEER = "PyTorch"
SHAPES = {"SmolLM2": (9, 3, 64), "LFM2": (16, 8, 64), "Qwen3.5": (8, 2, 256), "Llama 3": (32, 8, 128)}
SHAPES |= {"Phi-2": (32, 32, 80), "small": (4, 4, 24)}
STEP_BYTES = 128 << 20  # a step takes its turn among so many bytes of caches, as it does among a model's layers


def in_place(session, inputs):
    inputs, binding = {name: aligned(value) for name, value in inputs.items()}, session.io_binding()
    for name, value in inputs.items():
        binding.bind_cpu_input(name, value)
    binding.bind_output("out")
    for name in ("keys", "values"):
        cache = inputs[f"past_{name}"]
        binding.bind_output(f"present_{name}", "cpu", 0, cache.dtype, cache.shape, cache.ctypes.data)
    return lambda kept_alive=inputs: session.run_with_iobinding(binding)


def in_turn(calls):
    cycle = itertools.cycle(calls)
    return lambda: next(cycle)()


def rows_for(name, queries, keys, causal=1):
    """The peer gets its heads laid out, and has no cache to write."""
    heads, groups, depth = SHAPES[name]
    settings = PLAIN | {"heads": heads, "groups": groups, "depth": depth, "width": depth, "scale": depth**-0.5}
    settings |= {"causal": causal, "cached": causal}

    def copies(element_bytes):
        return range(1 if queries > 1 else STEP_BYTES // (2 * element_bytes * groups * keys * depth))

    calls = {}
    for form, own in {
        "float32": settings,
        "quantised": settings | {"rounded": 1, "cache_type": 10 if causal else 1},
    }.items():
        inputs = softmax_inputs(own, 1, queries, starts=keys - queries, capacity=keys if causal else 1)
        session = open_session(op_model(op_name(own), **own), kernels=True, spin=True)
        calls[form] = in_turn([in_place(session, inputs) for _ in copies(inputs["past_keys"].itemsize)])
    q, pairs = torch.randn(1, heads, queries, depth), torch.randn(2, 1, groups, keys, depth)
    attend = partial(scaled_dot_product_attention, q, is_causal=bool(causal) and queries > 1, enable_gqa=True)
    peer = in_turn([partial(attend, *pairs.clone()) for _ in copies(4)])
    seconds = race(calls | {PEER: peer}, rounds=2)
    work = f"{name}, {queries} x {keys}{'' if causal else ', not causal'}"
    return [Row(f"{work}, {form}", seconds[form], PEER, seconds[PEER], 1) for form in calls]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help=f"of {', '.join(SHAPES)}")
    torch.set_num_threads(2)
    sizes = (512, 512), (2048, 2048), (512, 512, 0), (1, 512), (1, 4096)
    rows = [row for name in parser.parse_args().shapes for size in sizes for row in rows_for(name, *size)]
    return not report("Softmax attention, queries x keys, 2 threads", rows)


if __name__ == "__main__":
    sys.exit(main())
