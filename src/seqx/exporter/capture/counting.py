"""Makes sizes of the values that a model computes."""

from typing import Any

import torch

from seqx.exporter.capture.location import user_line
from seqx.exporter.capture.loops.rows import RowLoop
from seqx.exporter.capture.sizes import SYMBOLIC, Sizes
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node


class Counting(Tracer):
    def __init__(self, sizes: Sizes, guesses: bool = False) -> None:
        super().__init__(sizes, guesses)
        self._counts: dict[Node, Node] = {}  # by the number that each one names

    def counted(self, number: torch.Tensor) -> Any:
        """The one value of a tensor of integers, as a size. The file fails where it is negative."""
        with self.building("count"):
            if self.is_constant(number):
                return int(self.real(number))
            if self.loop:
                raise Refusal("has a size that depends on values inside a loop. Use torch.where, or multiply by a mask")
            node = build.cast(build.reshape(self.read(number), ()), torch.int64)
            if (hint := int(self.real(number))) < 0:
                raise Refusal("takes a negative value from a tensor as a size or a place")
            counts = self.rows.counts if isinstance(self.rows, RowLoop) and self.rows.reads_row(node) else self._counts
            if node not in counts:
                checked = ops.Checked(f"{user_line()} takes a negative value as a size")(node, ops.Le.of(0, node))
                counts[node] = ops.Count(self.sizes.new_count(hint))(checked)
            return self.sizes.symint(counts[node].op.symbol)  # type: ignore[attr-defined]

    def nonzero(self, x: torch.Tensor) -> Any:
        if self.is_constant(x):
            return NotImplemented
        with self:
            mask = x if x.dtype is torch.bool else x != 0
        with self.building(self.ledger.running):  # so that a message names the model's call, not this sum
            ones = build.cast(self.read(mask), torch.int64)
            total = self.wrap(build.reshape(ops.Sum.over(ones, range(ones.rank)), ()), self.real(mask).sum())
        count = self.sizes.formula(self.counted(total))
        with self.building("nonzero"):
            places = ops.Nonzero(count)(self.read(mask)) if x.dim() else build.full(0, (count, 0), torch.int64)
            return self.wrap(places, self.real(x).nonzero())

    def real(self, value: Any) -> Any:
        if isinstance(value, SYMBOLIC) and value.node.hint is None:
            kind: Any = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)]
            return kind(self.sizes.hint(self.sizes.formula(value)))
        return super().real(value)

    def read_outputs(self, outputs: list[torch.Tensor]) -> tuple[Node, ...]:
        return ops.AfterCounts.around([self.read(output) for output in outputs], list(self._counts.values()))
