"""One layer and one direction of an LSTM, a GRU or a plain RNN, over a known number of steps."""

from collections.abc import Sequence

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.builder import Builder
from seqx.runtime.programs.graph import Node
from seqx.runtime.programs.instructions import Op
from seqx.runtime.programs.lowerings.loops import Turn
from seqx.runtime.programs.lowerings.registry import lowers
from seqx.runtime.programs.tensors import Tensor, Unsupported

# Below, weights are [depth, gates, hidden] and biases [2, gates, hidden], with the gates in ONNX's order.
_FROM_PYTORCH = {"FusedLSTM": [0, 3, 1, 2], "FusedGRU": [1, 0, 2]}


def _side_by_side(values: np.ndarray) -> Tensor:
    return t.constant(values.reshape(*values.shape[:-2], -1))


def _lstm(
    b: Builder, x: Tensor, w: np.ndarray, r: np.ndarray, bias: np.ndarray, past: Sequence[Tensor]
) -> list[Tensor]:
    hidden, recurrent = r.shape[0], _side_by_side(r)

    def step(states: list[Tensor], items: list[Tensor]) -> Turn:
        sums = b.matmul(states[0], recurrent, items[0])
        gates = b.map(Op.SIGMOID, t.narrow(sums, 1, 0, 3 * hidden))
        admit, emit, keep = (t.narrow(gates, 1, i * hidden, (i + 1) * hidden) for i in range(3))
        candidate = b.map(Op.TANH, t.narrow(sums, 1, 3 * hidden, None))
        cell = b.map(Op.FMA, admit, candidate, b.map(Op.MUL, keep, states[1]))
        return [y := b.map(Op.MUL, emit, b.map(Op.TANH, cell)), cell], [y]

    *present, y = b.loop(x.shape[0], past, [b.matmul(x, _side_by_side(w), _side_by_side(bias.sum(0)))], step)
    return [y, *present]


def _gru(b: Builder, x: Tensor, w: np.ndarray, r: np.ndarray, bias: np.ndarray, past: Sequence[Tensor]) -> list[Tensor]:
    hidden, recurrent, own_bias = r.shape[0], _side_by_side(r), _side_by_side(bias[1])

    def step(states: list[Tensor], items: list[Tensor]) -> Turn:
        both = items[0], b.matmul(states[0], recurrent, own_bias)
        gates = b.map(Op.SIGMOID, b.map(Op.ADD, *(t.narrow(sums, 1, 0, 2 * hidden) for sums in both)))
        keep, reset = t.narrow(gates, 1, 0, hidden), t.narrow(gates, 1, hidden, None)
        from_input, from_state = (t.narrow(sums, 1, 2 * hidden, None) for sums in both)
        candidate = b.map(Op.TANH, b.map(Op.FMA, reset, from_state, from_input))
        return [y := b.map(Op.FMA, keep, b.map(Op.SUB, states[0], candidate), candidate)], [y]

    *present, y = b.loop(x.shape[0], past, [b.matmul(x, _side_by_side(w), _side_by_side(bias[0]))], step)
    return [y, *present]


@lowers(*_FROM_PYTORCH, fused=True)
def in_panels(b: Builder, node: Node, x: Tensor, *given: Tensor) -> list[Tensor]:
    kind = node.op_type.replace("Quantized", "Fused")

    def unpacked(panels: Tensor) -> np.ndarray:
        by_gate = t.known(panels).transpose(1, 2, 0, 3)[:, _FROM_PYTORCH[kind]]
        return by_gate.reshape(*by_gate.shape[:2], -1)[..., : node.attributes["hidden"]]

    w, r, bias = map(unpacked, given[:3])
    return (_lstm if kind == "FusedLSTM" else _gru)(b, x, w, r, bias, given[3:])


@lowers("LSTM", "GRU")
def standard(
    b: Builder, node: Node, x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None, lengths: Tensor | None, *past: Tensor
) -> list[Tensor]:
    is_lstm, hidden = node.op_type == "LSTM", node.attributes["hidden_size"]
    plain = {"hidden_size": hidden} | ({} if is_lstm else {"linear_before_reset": 1})
    if node.attributes != plain or lengths or len(past) != 1 + is_lstm or not all(past):
        raise Unsupported("it has options")
    weights = [t.known(part)[0].T.reshape(part.shape[2], -1, hidden) for part in (w, r)]
    biases = t.known(bias).reshape(2, -1, hidden) if bias else np.zeros((2, 3 + is_lstm, hidden), t.FLOAT)
    y, *present = (_lstm if is_lstm else _gru)(b, x, weights[0], weights[1], biases, [t.select(s, 0, 0) for s in past])
    return [t.unsqueeze(y, 1), *(t.unsqueeze(state, 0) for state in present)]


@lowers("RNN")
def elman(
    b: Builder, node: Node, x: Tensor, w: Tensor, r: Tensor, bias: Tensor, lengths: None, past: Tensor
) -> list[Tensor]:
    options = {key: value for key, value in node.attributes.items() if key != "hidden_size"}
    if lengths or options not in ({"activations": ["Tanh"]}, {"activations": ["Elu"], "activation_alpha": [0.0]}):
        raise Unsupported("it has options")

    def step(states: list[Tensor], items: list[Tensor]) -> Turn:
        total = b.matmul(states[0], t.swap_last(t.select(r, 0, 0)), items[0])
        return [y := b.map(Op.MAX, total, 0.0) if "activation_alpha" in options else b.map(Op.TANH, total)], [y]

    inputs = b.matmul(x, t.swap_last(t.select(w, 0, 0)), t.constant(t.known(bias).reshape(2, -1).sum(0)))
    present, y = b.loop(x.shape[0], [t.select(past, 0, 0)], [inputs], step)
    return [t.unsqueeze(y, 1), t.unsqueeze(present, 0)]
