import torch
from small_graphs import loop, sequence, weight

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH
from seqx.exporter.ir.node import Origin, coming_from
from seqx.exporter.ir.printer import show
from seqx.exporter.ir.rewrite import Graph, StateSlot

TEXT = """\
%0: float32[batch, time, 3] = input `x`
%1: float32[batch, 2] = input `past.h`
%2: float32[batch, time, 2] = matmul (%0, constant float32[3, 2])  # model.py:12 (in cell)
%3: float32[time, batch, 2] = view axes=(1, 0, 2) (%2)
%4 = scan count=time (%1, %3)
    carries %5; items %6
    %7: float32[batch, 2] = mul (%5, 0.5)
    %8: float32[batch, 2] = add (%7, %6)
    next %8; outputs %8
%9: float32[time, batch, 2] = result index=1 (%4)
%10: float32[batch, time, 2] = view axes=(1, 0, 2) (%9)
%11: float32[batch, 2] = result index=0 (%4)
return %10
keep h = %11
"""


def test_a_graph_with_weights_a_loop_and_a_state():
    x, past = sequence(3), build.graph_input("past.h", (BATCH, 2), torch.float32)
    with coming_from(Origin("cell", "model.py:12")):
        projected = build.matmul(x, build.transpose(weight(2, 3)))
    every, present = loop(lambda h, item: [ops.Add.of(ops.Mul.of(h, 0.5), item)] * 2, [past], projected)
    assert show(Graph((x,), (every,), (StateSlot("h", past, present),))) == TEXT.rstrip()
