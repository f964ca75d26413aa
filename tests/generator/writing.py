"""Writes a whole model from its seed: up to three layers from [batch, time, 4] to the same, and perhaps an ending."""

import re
from dataclasses import dataclass

from generator import fusions, loops, tensors
from generator.draft import Draft, lines, under

LAYERS = {  # with how often each is drawn
    loops.plain_loop: 5,
    loops.loop_of_another_shape: 3,
    loops.loop_with_python_state: 3,
    loops.loop_with_a_branch: 2,
    loops.loop_with_a_fixed_count: 2,
    loops.loop_over_the_batch: 2,
    tensors.branch: 3,
    tensors.shift: 3,
    tensors.write_through_an_alias: 3,
    tensors.operation: 5,
    tensors.softmax_attention: 1,
    fusions.selective_scan: 2,
    fusions.parallel_scan: 1,
    fusions.convolution: 2,
    fusions.norm: 1,
    fusions.log_space_scan: 1,
    fusions.geometric_attention: 2,
}
QUADRATIC = {tensors.softmax_attention, fusions.geometric_attention}
PARTS = {
    "w": "nn.Parameter(torch.randn(4))",
    "table": "nn.Parameter(torch.randn(2000, 4))",
    "mix": "nn.Linear(4, 4)",
    "gate": "nn.Linear(4, 4)",
    "states": "nn.Linear(4, 6)",
    "depthwise": "nn.Conv1d(4, 4, 3, groups=4)",
    "dense": "nn.Conv1d(4, 4, 3)",
    "cell": "nn.GRUCell(4, 4)",
    "gru": "nn.GRU(4, 4, batch_first=True)",
    "lstm": "nn.LSTM(4, 4, batch_first=True)",
}
IMPORTS = """\
import collections, copy, itertools, math, types
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from seqx.models import geometric_weights"""


@dataclass(frozen=True)
class Written:
    seed: int
    source: str  # a module with a class `Model`
    kinds: tuple[str, ...]
    ordinary: bool
    takes_integers: bool
    largest_count: int
    options: dict  # for `seqx.export`


def write(seed):
    draft = Draft(seed)
    depth, integers = draft.pick(1, 1, 1, 2, 2, 3), draft.chance(0.06)
    layers = [tensors.integer_operation] * depth
    if not integers:
        layers = draft.random.choices(list(LAYERS), list(LAYERS.values()), k=depth)
    ends = not integers and draft.chance(0.2)
    if ends:
        layers[-1] = draft.pick(loops.list_of_steps, loops.list_of_steps, tensors.tensor_slice)
    if QUADRATIC.intersection(layers):
        draft.count_limit = 300
    names = [draft.define(layer.__name__, under("def NAME(m, x):", layer(draft))) for layer in layers]
    used = set(re.findall(r"\bm\.(\w+)", "\n".join(draft.definitions)))
    parts = [f"self.{name} = {part}" for name, part in PARTS.items() if name in used]
    model = under(
        "class Model(nn.Module):",
        under("def __init__(self):", "super().__init__()", f"torch.manual_seed({seed})", *parts),
        under("def forward(self, x):", *(f"x = {name}(self, x)" for name in names), "return x"),
    )
    options = draft.pick(*[{}] * 7, {"stateless": True}, {"inline": True}, {} if ends else {"last_only": True})
    return Written(
        seed,
        lines("\n\n".join([IMPORTS, *draft.definitions, model])) + "\n",
        tuple(layer.__name__ for layer in layers),
        draft.ordinary,
        integers,
        draft.largest_count,
        options,
    )
