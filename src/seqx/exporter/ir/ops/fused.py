"""The ops of the seqx domain. Each rule is read off an op's `Signature`, so a new one needs no code here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from seqx.exporter.ir import build, states
from seqx.exporter.ir.dims import BATCH, TIME, Dim, Shape, floor_div, is_static, mentions, product, tidy
from seqx.exporter.ir.flow import LOOKS_AHEAD, Chunk, Flow, Streamed
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Op, Sources, Type, Whole
from seqx.exporter.ir.ops.loops import NO_VALUE
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget
from seqx.ops import DOMAIN
from seqx.ops.signatures import GEOMETRIC_ATTENTION, GEOMETRIC_WEIGHTS, LINEAR_RECURRENCE, Signature, Tensor

# TorchScript files hold only these, since they have no kernels.
_IN_PYTORCH = {LINEAR_RECURRENCE.name: "torch_forms.blocked_recurrence", GEOMETRIC_ATTENTION.name: "geometric.attend"}
_IN_PYTORCH |= {"ComplexRecurrence": "torch_forms.complex_recurrence", "ModalScan": "torch_forms.modal_scan"}


class Fused(Whole):
    signature: Signature
    attributes: tuple[tuple[str, Any], ...]

    is_foldable = False

    @classmethod
    def of(cls, signature: Signature, /, **given: Any) -> Node:
        """Takes every input and attribute by its name."""
        inputs = [given.pop(tensor.name) for tensor in signature.inputs]
        if given.keys() != {*signature.integers, *signature.floats}:
            raise TypeError(f"{signature.name} takes {signature.integers + signature.floats}, not {tuple(given)}.")
        attributes = {key: float(value) if key in signature.floats else int(value) for key, value in given.items()}
        return cls(signature, tuple(sorted(attributes.items())))(*inputs)

    def __hash__(self) -> int:
        return hash((self.signature.name, self.attributes))

    def __str__(self) -> str:
        return self.signature.name + "".join(f" {key}={value}" for key, value in self.attributes)

    def named(self, args: Sequence[Node]) -> dict[str, Any]:
        """Its inputs and attributes, as `of` takes them."""
        inputs = {tensor.name: arg for tensor, arg in zip(self.signature.inputs, args, strict=True)}
        return inputs | dict(self.attributes)

    def sizes(self, args: Sequence[Node]) -> dict[str, Any]:
        """Each name that the signature's shapes use. One that stands for several axes has a tuple."""
        found: dict[str, Any] = dict(self.attributes)
        for name, (place, axis) in self.signature.sizes.items():
            axes, shape = self.signature.inputs[place].axes, args[place].shape
            found[name] = shape[: len(shape) - len(axes) + 1] if axes[axis] == f"*{name}" else shape[axis - len(axes)]
        return found

    def _types(self, args: Sequence[Node]) -> list[Type]:
        sizes = self.sizes(args)
        return [(_shape(tensor, sizes), getattr(torch, tensor.dtype)) for tensor in self.signature.outputs]

    def result(self, *args: Node) -> Type:
        return NO_VALUE if len(self.signature.outputs) > 1 else self._types(args)[0]

    def result_types(self, node: Node) -> list[Type]:
        return self._types(node.args) if len(self.signature.outputs) > 1 else []

    def source_axes(self, node: Node, axis: int) -> Sources:
        """An op computes each of its `*rows` alone."""
        axes = self.signature.outputs[0].axes
        if not axes[0].startswith("*") or axis > node.rank - len(axes):
            return None
        return [axis if tensor.axes[0] == axes[0] else None for tensor in self.signature.inputs]

    def reach(self, node: Node) -> int | None:
        return self.sizes(node.args).get(self.signature.reach)

    def stream(self, chunk: Chunk) -> Streamed:
        if (sources := self._side_by_side(chunk)) is not None:
            flow = chunk.flow_along(sources)
            return Streamed(chunk.node, replace(flow, axis=chunk.axis or 0))
        if self.signature.caches:
            return self._with_caches(chunk)
        if not self.signature.states:
            return chunk.step_by_step()
        flows = [Flow(t.axes.index("time")) if "time" in t.axes else None for t in self.signature.inputs]
        chunk.require_one_step_each(self.sizes(chunk.whole.args)["time"], flows)
        return Streamed(states.Carry(self.signature.state, self.signature.states).continued(chunk), Flow(0))

    def _side_by_side(self, chunk: Chunk) -> Sources:
        """Where time is among the rows or channels of a scan or an attention along another axis: that axis of each."""
        inputs, sizes = self.signature.inputs, self.sizes(chunk.whole.args)
        for name in ("batch", "channels") if self.signature.state else ("batch",):  # a norm mixes its channels
            if mentions(sizes.get(name), TIME) and all(name in tensor.axes for tensor in self.signature.outputs):
                return [tensor.axes.index(name) if name in tensor.axes else None for tensor in inputs]
        return None

    def _with_caches(self, chunk: Chunk) -> Streamed:
        given, caches = self.named(chunk.args), dict(self.signature.caches)
        flows = dict(zip(given, chunk.flows, strict=False))
        queries, *_ = given
        sequences_flow = all(flows[name] == Flow(1) for name in (queries, *caches))
        rows_flow = any(flows[tensor.name] for tensor in self.signature.inputs if len(tensor.axes) == 1)
        if not given["causal"] or not sequences_flow or rows_flow:
            raise chunk.refusal(f"is not causal, so it {LOOKS_AHEAD}")
        if build.fill_value(given["offset"]) != 0 or given[queries].shape[:2] != (BATCH, TIME):
            raise chunk.refusal("has queries that are not the keys' own steps")
        given |= {name: states.Cache(kind).continued(chunk.slots, given[name]) for name, kind in caches.items()}
        given["offset"] = build.broadcast(chunk.slots.position(), (BATCH,))
        return Streamed(self.of(self.signature, **given), Flow(1))

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        name, count = f"{DOMAIN}.{self.signature.name}", len(self.signature.outputs)
        values = out.writer.many(name, out.values(node.args), count, **dict(self.attributes))
        return values if count > 1 else values[0]

    @property
    def has_source(self) -> bool:
        return self.signature.name in _IN_PYTORCH

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        if not self.has_source:
            return super().source(node, out, args)
        numbers = (*self.signature.floats, "order")  # TorchScript takes no integer for a flag
        options = [f"{key}={value if key in numbers else bool(value)}" for key, value in self.attributes]
        return f"{_IN_PYTORCH[self.signature.name]}({', '.join([*args, *options])})"


def _shape(tensor: Tensor, sizes: Mapping[str, Any]) -> Shape:
    axes = "".join(f"{axis.replace('/', '//')}, " for axis in tensor.axes)
    shape = eval(f"({axes})", {}, dict(sizes))  # our own signatures, whose sums Python reads as C does
    return tuple(size if is_static(size) else tidy(size.replace(sympy.floor, _floor)) for size in shape)


def _floor(ratio: Dim) -> Dim:
    """Python's `//` on a formula is spelled otherwise than every other size."""
    return floor_div(*sympy.fraction(sympy.together(ratio)))


class GeometricWeights(Op):
    """Over the last two axes, with any before them. In ONNX it is a fused op."""

    order: int
    normalize: bool

    is_foldable = False

    def result(self, logits: Node) -> Type:
        return logits.shape, logits.dtype

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [axis] if axis < node.rank - (2 if self.order else 1) else None  # the prefix order ignores the query

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        return self(*args)

    def exact(self, node: Node) -> Node:
        logits = build.cast(node.args[0], torch.float32)
        shape = logits.shape if logits.rank == 4 else (product(logits.shape[:-2]), 1, *logits.shape[-2:])
        weights = Fused.of(GEOMETRIC_WEIGHTS, logits=build.reshape(logits, shape), **vars(self))
        return build.cast(build.reshape(weights, node.shape), node.dtype)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"geometric.weigh({args[0]}, {self.order}, {self.normalize})"
