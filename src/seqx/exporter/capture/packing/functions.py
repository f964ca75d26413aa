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
from seqx.exporter.capture.packing.listed import keeping_sources, source_of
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
    packing = _Packing(ledger, tracer)
    with ExitStack() as stack:
        stack.enter_context(keeping_sources(tracer))
        for kind in (nn.LSTM, nn.GRU, nn.RNN):
            stack.enter_context(patch.object(kind, "forward", partialmethod(_forward, kind.forward)))
        for old, new in ((_PACK, packing.pack), (_PAD, packing.pad)):
            stack.enter_context(swapped(model, [*namespaces, vars(rnn)], old, new))
        yield


class _Packing:
    def __init__(self, ledger: Ledger, tracer: Tracer | None) -> None:
        self._tracer = tracer
        self._checked = ledger.as_one("check", self._with_check)
        self._size: Callable[[Tensor], Any] = getattr(tracer, "size", Tensor.item)

    def pack(
        self, input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
    ) -> rnn.PackedSequence:
        padded = input.transpose(0, 1) if batch_first else input
        given = torch.as_tensor(source_of(lengths)).to(padded.device, torch.int64).view(padded.shape[1])
        within = self._checked(given, given, padded.shape[0], "the padded length").clamp(1, padded.shape[0])
        rows = Lengths(given.clone(), within, padded.shape[0], enforce_sorted)
        return _packed(rows.masked(padded), rows, self._tracer)

    def pad(
        self, sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
    ) -> tuple[Tensor, Tensor]:
        if not isinstance(sequence.data, Steps):
            return _PAD(sequence, batch_first, padding_value, total_length)
        padded, rows = _unpacked(sequence)
        padded, steps = rows.masked(padded, padding_value), padded.shape[0]
        # The model's own `lengths.max()` is the same node as this, and so the same size.
        length = self._size(rows.given.amax()) if total_length is None else total_length
        if not statically_known_true(length == steps):
            places = torch.arange(length, device=padded.device).clamp(max=steps)
            beyond = padded.new_full((1, *padded.shape[1:]), padding_value)
            padded = torch.cat([padded, beyond]).index_select(0, places)
        if total_length is not None:
            padded = self._checked(padded, rows.given, total_length, "its total_length")
        return padded.transpose(0, 1) if batch_first else padded, rows.given.cpu().clone()

    def _with_check(self, value: Tensor, lengths: Tensor, most: Any, what: str) -> Tensor:
        """The file checks the lengths, if the value is used. The audit only follows the operations."""
        if (tracer := self._tracer) is None:
            return value.clone()
        with tracer.building("pack_padded_sequence"):
            given = tracer.read(lengths)
            valid = ops.LogicalAnd.of(ops.Le.of(1, given), ops.Le.of(given, tracer.symbolic(most)))
            node = ops.Checked(f"{user_line()} needs lengths from 1 to {what}")(tracer.read(value), valid)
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
