"""Softmax attention that is to read its keys from caches."""

from typing import Any

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.flow import MIXES_STEPS, Chunk, Flow, Streamed
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Type, Whole
from seqx.ops.signatures import SOFTMAX_ATTENTION

_CACHES = {"keys": ("k", "depth"), "values": ("v", "width")}


class AttendToCaches(Whole):
    """`SoftmaxAttention` with all its inputs but the caches. It has a meaning only in a stream."""

    attributes: tuple[tuple[str, Any], ...]
    finite_mask: tuple[float, str] | None  # with what to say if the scores outgrow it

    is_foldable = False

    @classmethod
    def of(cls, finite_mask: tuple[float, str] | None, /, **given: Any) -> Node:
        inputs = [given.pop(tensor.name) for tensor in SOFTMAX_ATTENTION.inputs[: -len(_CACHES)]]
        return cls(tuple(sorted(given.items())), finite_mask)(*inputs)

    def result(self, q: Node, *others: Node) -> Type:
        given = dict(self.attributes)
        return (*q.shape[:2], given["heads"] * given["width"]), q.dtype

    def stream(self, chunk: Chunk) -> Streamed:
        if chunk.flows[:3] != [Flow(1)] * 3:
            raise chunk.refusal(MIXES_STEPS)
        given = {tensor.name: arg for tensor, arg in zip(SOFTMAX_ATTENTION.inputs, chunk.args, strict=False)}
        attributes, caches = dict(self.attributes), []
        for kind, (name, channels) in _CACHES.items():
            by_head = build.reshape(given[name], (*given[name].shape[:2], attributes["groups"], attributes[channels]))
            caches.append(chunk.slots.cache(kind, build.move_axis(by_head, 1, 2), 2, attributes["window"] or None))
            given[f"past_{kind}"] = caches[-1].past
        out, peaks, *presents = build.results(ops.Fused.of(SOFTMAX_ATTENTION, **given, **attributes))
        for cache, present in zip(caches, presents, strict=True):
            cache.keep(present)
        if self.finite_mask:
            mask, message = self.finite_mask
            out = ops.Checked(message)(out, outweighs(peaks, mask))
        return Streamed(out, Flow(1))


def outweighs(peaks: Node, mask: float) -> Node:
    """Whether each query's best score is small enough for a finite mask to hide the others."""
    return ops.LogicalNot.of(ops.Lt.of(-mask / 4, ops.Abs.of(peaks)))
