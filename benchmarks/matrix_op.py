"""Loops over a matrix state on one thread: the exported loop beside ONNX Runtime's LinearAttention and eager PyTorch.

Our time includes every node that the loop becomes, such as the exponential of the decay.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from timing import Row, race, report

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from op_graphs import bound_call, open_session

import seqx
from seqx.models import linear_attention

STEPS = 256
IN_ONNX_RUNTIME = ("gated", "gated_delta")
# The rule, whether each key has its own decay, heads, depth, width, and the target.
CASES = {
    "gated delta rule": ("gated_delta", False, 16, 128, 128, 1.5),
    "KDA": ("gated_delta", True, 16, 128, 128, None),
    "gated linear attention": ("gated", True, 4, 128, 256, None),
    "retention": ("gated", False, 4, 256, 512, None),
    "RWKV-6": ("rwkv6", True, 16, 64, 64, None),
    "RWKV-7": ("rwkv7", True, 16, 64, 64, None),
    "a narrow delta rule": ("gated_delta", False, 12, 48, 40, None),
}


class Loop(torch.nn.Module):
    def __init__(self, rule: str) -> None:
        super().__init__()
        self.rule = rule

    def forward(self, q, k, v, decay, beta):
        if self.rule == "gated":
            return linear_attention.gated_linear_attention(q, k, v, decay)[0]
        if self.rule == "rwkv6":
            return linear_attention.rwkv6(q, k, v, decay, torch.full(k.shape[2:], 0.5))[0]
        if self.rule == "rwkv7":
            return linear_attention.rwkv7(q, k, v, decay, -k, k * beta)[0]
        return linear_attention.delta_rule(q, k, v, beta, decay)[0]


def drawn(per_key, heads, depth, width):
    q, k = torch.nn.functional.normalize(torch.randn(2, 1, STEPS, heads, depth), dim=-1)
    decay = torch.nn.functional.logsigmoid(torch.randn(1, STEPS, heads, depth if per_key else 1) + 2)
    return {
        "q": q,
        "k": k,
        "v": torch.randn(1, STEPS, heads, width),
        "decay": decay,
        "beta": torch.rand_like(k[..., :1]),
    }


def in_seqx(model, given, past, path):
    (state,) = seqx.export(model, {name: x[:, :8] for name, x in given.items()}, path).manifest.states
    session = open_session(ir.load(path), kernels=True, threads=1)
    return bound_call(session, {name: x.numpy() for name, x in given.items()} | {state.past: past})


def in_onnx_runtime(rule, given, past):
    q, k, v, decay, beta = (x.flatten(2).numpy() for x in given.values())
    feeds = {"q": q, "k": k, "v": v, "past": past, "decay": decay} | ({"beta": beta} if "delta" in rule else {})
    inputs = [ir.val(name, ir.DataType.FLOAT, ir.Shape(x.shape)) for name, x in feeds.items()]
    attributes = {"q_num_heads": past.shape[1], "kv_num_heads": past.shape[1], "update_rule": rule, "scale": 1.0}
    node = ir.node("LinearAttention", inputs, attributes, domain="com.microsoft", num_outputs=2)
    for value, name in zip(node.outputs, ("y", "present"), strict=True):
        value.name, value.dtype = name, ir.DataType.FLOAT
    graph = ir.Graph(inputs, node.outputs, nodes=[node], opset_imports={"": 17, "com.microsoft": 1}, name=rule)
    return bound_call(open_session(ir.Model(graph, ir_version=8), kernels=False, threads=1), feeds)


def rivals(name, folder):
    rule, per_key, heads, depth, width, _ = CASES[name]
    model, given, past = Loop(rule), drawn(per_key, heads, depth, width), np.zeros((1, heads, depth, width), np.float32)
    calls = {
        "seqx": in_seqx(model, given, past, Path(folder, "loop.onnx")),
        "eager PyTorch": lambda: [model(**given).numpy()],
    }
    if rule in IN_ONNX_RUNTIME:
        calls["LinearAttention"] = in_onnx_runtime(rule, given, past)
    for call in calls.values():
        np.testing.assert_allclose(call()[0].ravel(), calls["seqx"]()[0].ravel(), atol=1e-4)
    return calls


def rows(name, calls):
    seconds, (_, _, heads, depth, width, target) = race(calls, rounds=3), CASES[name]
    work, ours = f"{name}, {heads} heads of {depth} x {width}", seconds.pop("seqx") / STEPS
    targets = {"LinearAttention": target, "eager PyTorch": 10}
    return [Row(work, ours, peer, time / STEPS, targets[peer]) for peer, time in seconds.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        found = [row for name in parser.parse_args().cases for row in rows(name, rivals(name, folder))]
    sys.exit(not report(f"One of {STEPS} steps, one thread", found))


if __name__ == "__main__":
    main()
