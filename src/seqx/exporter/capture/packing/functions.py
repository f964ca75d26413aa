"""The functions that take the place of PyTorch's own for packed sequences, in a trace and in the audit's real runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.utils import rnn

from seqx.calling.namespaces import Namespace, swapped
from seqx.exporter.capture.ledger import Ledger
from seqx.exporter.capture.location import user_line
from seqx.exporter.capture.packing.networks import run_padded
from seqx.exporter.capture.packing.parts import Lengths, Steps, refuse_packed
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.ir import ops

_PACK, _PAD = rnn.pack_padded_sequence, rnn.pad_packed_sequence


def packs(code: Iterable[tuple[CodeType, Namespace]]) -> bool:
    return any(part is _PACK.__code__ for part, _ in code)


@contextmanager
def keeping_padding(
    model: nn.Module, namespaces: Sequence[Namespace], ledger: Ledger, tracer: Tracer | None
) -> Iterator[None]:
    with ExitStack() as stack:
        packing = _Packing(ledger, tracer, stack)
        for old, new in ((_PACK, packing.pack), (_PAD, packing.pad)):
            stack.enter_context(swapped(model, [*namespaces, vars(rnn)], old, new))
        yield


class _Packing:
    def __init__(self, ledger: Ledger, tracer: Tracer | None, scope: ExitStack) -> None:
        self._tracer, self._scope, self._has_packed = tracer, scope, False
        self._checked = ledger.as_one("check", self._with_check)
        self._size: Callable[[Tensor], Any] = getattr(tracer, "size", Tensor.item)

    def pack(
        self, input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
    ) -> rnn.PackedSequence:
        if not self._has_packed:  # so other models leave PyTorch's classes as they are
            self._has_packed = True
            for kind in (nn.LSTM, nn.GRU, nn.RNN):
                self._scope.enter_context(patch.object(kind, "forward", partialmethod(_forward, kind.forward)))
        padded = input.transpose(0, 1) if batch_first else input
        given = torch.as_tensor(lengths).to(padded.device, torch.int64).view(padded.shape[1])
        within = given.clamp(1, padded.shape[0])
        within = self._checked(within, within == given, "needs lengths from 1 to that of the padded tensor")
        rows = Lengths(within, padded.shape[0], enforce_sorted)
        return _packed(rows.masked(padded), rows, self._tracer)

    def pad(
        self, sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
    ) -> tuple[Tensor, Tensor]:
        if not isinstance(sequence.data, Steps):
            return _PAD(sequence, batch_first, padding_value, total_length)
        padded, rows = _unpacked(sequence)
        padded, steps = rows.masked(padded, padding_value), padded.shape[0]
        if total_length is None:
            padded = padded.narrow(0, 0, self._size(rows.lengths.amax()))
        elif not statically_known_true(total_length == steps):
            places = torch.arange(total_length, device=padded.device).clamp(max=steps)
            padded = torch.cat([padded, torch.full_like(padded[:1], padding_value)]).index_select(0, places)
            padded = self._checked(padded, rows.lengths <= total_length, "needs lengths up to its total_length")
        return padded.transpose(0, 1) if batch_first else padded, rows.lengths.cpu().clone()

    def _with_check(self, value: Tensor, valid: Tensor, need: str) -> Tensor:
        """The file checks, if the value is used. The audit only follows the operations."""
        if (tracer := self._tracer) is None:
            return value.clone()
        with tracer.building("packed sequence"):
            node = ops.Checked(f"{user_line()} {need}")(tracer.read(value), tracer.read(valid))
            return tracer.wrap(node, tracer.real(value).clone())


def _packed(padded: Tensor, rows: Lengths, tracer: Tracer | None) -> rnn.PackedSequence:
    return rnn.PackedSequence(Steps(padded.flatten(0, 1), rows, tracer), rows, rows.order, rows.order)  # type: ignore[arg-type]


def _unpacked(sequence: Any) -> tuple[Tensor, Lengths]:
    steps, rows, *indices = sequence
    if rows is not steps.lengths or any(order is not rows.order for order in indices):
        refuse_packed("takes a packed sequence that was rebuilt without its own `batch_sizes` and both its indices")
    return steps.rows.unflatten(0, rows.is_kept.shape), rows


def _forward(network: nn.RNNBase, original: Any, input: Any, hx: Any = None) -> Any:
    if not isinstance(input, rnn.PackedSequence) or not isinstance(input.data, Steps):
        return original(network, input, hx)
    padded, rows = _unpacked(input)
    outputs, last = run_padded(network, padded, rows, hx)
    return _packed(outputs, rows, input.data.tracer), last
