"""A layer of nn.LSTM, nn.GRU or nn.RNN, in one direction: as a fused op where there is one, and else as ONNX's own."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from seqx.exporter.ir import build, states
from seqx.exporter.ir.dims import TIME, mentions
from seqx.exporter.ir.flow import Chunk, Flow, Streamed
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Type
from seqx.exporter.ir.ops.binary import Add
from seqx.exporter.ir.ops.loops import Several
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget
from seqx.ops import DOMAIN, gated
from seqx.ops.functions import append_script
from seqx.ops.signatures import FUSED_GRU, FUSED_LSTM, ONNX_GATES, PANEL, Signature

_FIRST_STATE = 5


class Network(Several):
    """Takes x [time, batch, in], PyTorch's four weights, and each state [batch, hidden]. Gives y, then each state."""

    onnx_name: ClassVar[str]
    onnx_options: ClassVar[dict[str, Any]] = {}
    signature: ClassVar[Signature | None] = None

    @staticmethod
    def parts(args: Sequence[Any]) -> tuple[Any, Sequence[Any], Sequence[Any]]:
        return args[0], args[1:_FIRST_STATE], args[_FIRST_STATE:]

    def kernel(self, node: Node) -> Signature | None:
        return self.signature if node.args[0].dtype is torch.float32 else None

    def result_types(self, node: Node) -> list[Type]:
        x, _, past = self.parts(node.args)
        return [((x.shape[0], *past[0].shape), x.dtype), *((state.shape, x.dtype) for state in past)]

    def stream(self, chunk: Chunk) -> Streamed:
        args = chunk.whole.args
        if any(chunk.flows) and not mentions(args[0].shape[0], TIME):  # time is among its rows
            return Streamed(chunk.node, chunk.flow_along([1, *[None] * (_FIRST_STATE - 1), 0, 0]))
        chunk.require_one_step_each(args[0].shape[0], [Flow(0) if arg.shape[0] == TIME else None for arg in args])
        carry = states.Carry(self.name, {place: place - _FIRST_STATE + 1 for place in range(_FIRST_STATE, len(args))})
        return Streamed(carry.continued(chunk), Flow(0))

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        x, weights, past = self.parts(node.args)
        hidden = past[0].shape[-1]
        if out.has_kernels and (kernel := self.kernel(node)):
            biases = build.concat([build.unsqueeze(bias, 1) for bias in weights[2:]], 1)
            inputs = out.translate([x, *(_in_panels(part, hidden) for part in (*weights[:2], biases)), *past])
            return out.writer.many(f"{DOMAIN}.{kernel.name}", inputs, 1 + len(past), hidden=hidden)
        order = ONNX_GATES.get(self.name, (0,))
        reordered = [
            build.concat([build.narrow(part, 0, gate * hidden, (gate + 1) * hidden) for gate in order], 0)
            for part in weights
        ]
        return self._standard(out, out.translate([x, *past]), reordered, past)

    def _standard(self, out: OnnxTarget, given: list[Any], weights: list[Node], past: Sequence[Node]) -> list[Any]:
        """`given` has the values of x and the states. Two weights mean that there is no bias."""
        writer, (w, r, *biases) = out.writer, weights
        values = out.translate(build.unsqueeze(part, 0) for part in (w, r, *past))
        bias = out.translate([build.unsqueeze(build.concat(biases, 0), 0)])[0] if biases else None
        inputs = [given[0], *values[:2], bias, None, *values[2:]]
        outputs = writer.many(self.onnx_name, inputs, 1 + len(past), hidden_size=past[0].shape[-1], **self.onnx_options)
        return [writer.op("Squeeze", value, writer.literal([int(value is outputs[0])])) for value in outputs]

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        x, weights, past = self.parts(args)
        layered = ", ".join(f"{state}.unsqueeze(0)" for state in past)
        layered = f"[{layered}]" if len(past) > 1 else layered
        return f"torch.{self.name}({x}, {layered}, [{', '.join(weights)}], True, 1, 0.0, False, False, False)"

    def result_source(self, results: str, index: int) -> str:
        return f"{results}[{index}][0]" if index else f"{results}[0]"


class Lstm(Network):
    onnx_name, signature = "LSTM", FUSED_LSTM

    def _standard(self, out: OnnxTarget, given: list[Any], weights: list[Node], past: Sequence[Node]) -> list[Any]:
        """The bias becomes a weight. `seqx.ops.gated` says why."""
        w, r, *biases = weights
        w = build.concat([w, build.unsqueeze(Add.of(*biases), 1)], 1)
        steps = append_script(out.writer.graph, gated.with_ones, given[:1], out.writer.fresh("bias"))
        return super()._standard(out, steps, [w, r], past)


class Gru(Network):
    onnx_name, onnx_options, signature = "GRU", {"linear_before_reset": 1}, FUSED_GRU

    def _standard(self, out: OnnxTarget, given: list[Any], weights: list[Node], past: Sequence[Node]) -> list[Any]:
        outputs = super()._standard(out, given, weights, past)
        return append_script(out.writer.graph, gated.with_nans, [*given, *outputs], out.writer.fresh("nans"))


class RnnTanh(Network):
    onnx_name, onnx_options = "RNN", {"activations": ["Tanh"]}


class RnnRelu(Network):
    onnx_name, onnx_options = "RNN", {"activations": ["Elu"], "activation_alpha": [0.0]}  # Relu would drop a NaN


def _in_panels(matrix: Node, hidden: int) -> Node:
    """From [gates x hidden, depth] to [panels, depth, gates, panel]."""
    gates, depth = matrix.shape[0] // hidden, matrix.shape[1]
    padded = build.pad(build.reshape(matrix, (gates, hidden, depth)), 1, 0, -hidden % PANEL)
    return build.view(build.reshape(padded, (gates, padded.shape[1] // PANEL, PANEL, depth)), [1, 3, 0, 2])
