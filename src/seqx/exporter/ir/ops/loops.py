"""The ops that take one step after another. Each has several results, which `Result` picks from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from seqx.exporter.ir import build, states
from seqx.exporter.ir.dims import TIME, Dim, Shape, axes_with, common_shape, mentions
from seqx.exporter.ir.flow import SO_FAR, Chunk, Flow, NotStreamable, Streamed
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.ops.base import Op, Sources, Type, Whole
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget

NO_VALUE: Type = (), torch.bool  # of a node with several results


class Several(Whole):
    is_foldable = False

    def result(self, *args: Node) -> Type:
        return NO_VALUE

    def result_source(self, results: str, index: int) -> str:
        return f"{results}[{index}]"


class Group(Several):
    """Stands in for an op that a pass has replaced by a node for each result."""

    def result_types(self, node: Node) -> list[Type]:
        return [(arg.shape, arg.dtype) for arg in node.args]


@dataclass(frozen=True)
class _ResultFlows(Flow):
    """Of an op whose results do not all lie alike in time."""

    each: tuple[Flow | None, ...] = ()


class Result(Op):
    index: int

    def result(self, several: Node) -> Type:
        return several.op.result_types(several)[self.index]

    def simplified(self, several: Node) -> Node | None:
        return several.args[self.index] if several.is_(Group) else None

    def source_axes(self, node: Node, axis: int) -> Sources:
        return None

    def can_stack(self, node: Node, stacked: Sequence[bool]) -> bool:
        return node.args[0].is_(Scan)

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        scan = args[0].as_(Scan)
        is_output = scan is not None and self.index >= len(scan.body.carries)
        return build.move_axis(self(*args), 1, 0) if is_output else self(*args)

    def stream(self, chunk: Chunk) -> Streamed:
        (flow,) = chunk.flows
        if isinstance(flow, _ResultFlows):
            return Streamed(chunk.node, flow.each[self.index])
        return Streamed(chunk.node, SO_FAR if chunk.axis is None else replace(flow or Flow(0), axis=chunk.axis))

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.values(node.args)[0][self.index]

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        several = node.args[0].as_(Several)
        return several.result_source(args[0], self.index) if several else f"{args[0]}[{self.index}]"


@dataclass(frozen=True)
class Body:
    """One step of a scan, on variables of its own."""

    carries: tuple[Node, ...]
    items: tuple[Node, ...]
    fixed: tuple[Node, ...]
    nexts: tuple[Node, ...]
    outputs: tuple[Node, ...]
    why_unfused: str = ""  # for the user
    adds_logarithms: bool = False  # it is a `logcumsumexp`

    @property
    def parameters(self) -> tuple[Node, ...]:
        return self.carries + self.items + self.fixed

    @property
    def results(self) -> tuple[Node, ...]:
        return self.nexts + self.outputs

    def changed(self, parameters: Mapping[Node, Node], results: Sequence[Node]) -> "Body":
        carries, items, fixed = (
            tuple(parameters.get(old, old) for old in part) for part in (self.carries, self.items, self.fixed)
        )
        nexts, outputs = tuple(results[: len(carries)]), tuple(results[len(carries) :])
        return replace(self, carries=carries, items=items, fixed=fixed, nexts=nexts, outputs=outputs)


class Scan(Several):
    """Takes the initial carries, the sequences, then the fixed values. Gives the final carries, then the outputs.

    Sequences and outputs have the steps on axis 0.
    """

    body: Body
    count: Dim

    def __str__(self) -> str:
        return f"scan count={self.count}"

    @property
    def inner(self) -> Sequence[Node]:
        return self.body.results

    def parts(self, args: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """The initial carries, the sequences and the fixed values."""
        carries, sequences = len(self.body.carries), len(self.body.carries) + len(self.body.items)
        return args[:carries], args[carries:sequences], args[sequences:]

    def result_types(self, node: Node) -> list[Type]:
        finals = [(carry.shape, carry.dtype) for carry in self.body.carries]
        return finals + [((self.count, *output.shape), output.dtype) for output in self.body.outputs]

    def stream(self, chunk: Chunk) -> Streamed:
        if not mentions(self.count, TIME):
            return Streamed(chunk.node, self._flows_across(chunk))
        sees_all = any(axes_with(node.shape, TIME) or node.op.reads_length(node) for node in walk(self.inner))
        expected = [Flow(0) if parameter in self.body.items else None for parameter in self.body.parameters]
        chunk.require_one_step_each(None if sees_all else self.count, expected)
        carry = states.Carry("carry", {place: place for place in range(len(self.body.carries))})
        return Streamed(carry.continued(chunk), Flow(0))

    def _flows_across(self, chunk: Chunk) -> Flow | None:
        """For a loop along another axis, whose body then streams as a graph does."""
        carries, sequences, fixed = map(list, self.parts(chunk.flows))
        items = [flow and replace(flow, axis=flow.axis - 1) for flow in sequences]
        while True:
            flows = dict(zip(self.body.parameters, (*carries, *items, *fixed), strict=True))
            for node in walk(self.inner, stop=flows.__contains__):
                if node not in flows:
                    inner = Chunk(node, list(node.args), [flows[arg] for arg in node.args], _NoSlots(node))
                    flows[node] = inner.streamed().flow
            if SO_FAR in (flows[result] for result in self.inner):
                raise chunk.refusal("reads the last step inside a loop along another axis")
            ends = zip(carries, (flows[following] for following in self.body.nexts), strict=True)
            if carries == (joined := [_either(chunk, start, end) for start, end in ends]):
                break
            carries = joined
        outputs = (flows[output] for output in self.body.outputs)
        each = (*carries, *(flow and replace(flow, axis=flow.axis + 1) for flow in outputs))
        return _ResultFlows(0, each=each) if any(each) else None

    def magnifies(self, node: Node) -> Sequence[Node]:
        """Any value in a loop may come round to a magnifier in it."""
        return [node] if any(inner.op.magnifies(inner) for inner in walk(self.inner)) else []

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        initial, sequences, fixed = self.parts(out.values(node.args))
        items = list(self.body.items)
        if not items:  # ONNX's takes its length from a sequence
            sequences, items = out.translate([build.iota(self.count)]), [build.variable((), torch.int64)]
        step = out.subgraph(node, [*self.body.carries, *items], dict(zip(self.body.fixed, fixed, strict=True)))
        return out.writer.many("Scan", [*initial, *sequences], len(self.inner), body=step, num_scan_inputs=len(items))

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        if self.body.adds_logarithms:
            return f"torch_forms.running_log_sum_exp({', '.join(args)})"
        return out.loop(self, args)


def _either(chunk: Chunk, first: Flow | None, second: Flow | None) -> Flow | None:
    """The flow of a carry that has one before a step, and the other after it."""
    if first is None or second is None:
        return first or second
    return replace(chunk, flows=[first, second]).flow_along([first.axis] * 2, "mixes time with other axes")


@dataclass(frozen=True)
class _NoSlots:
    node: Node

    def carry(self, *args: Any, **options: Any) -> NoReturn:
        raise NotStreamable(self.node, "needs a state inside a loop along another axis, where seqx cannot keep one")

    cache = position = carry


class Recurrence(Several):
    """`h = a * h + b` along axis 0; gives every h, and the last. A pass makes a fused op of it before it is written."""

    wide_loop: Body | None = None  # the loop that it came from, if that had better stay whole than go unfused

    def __str__(self) -> str:
        return self.name

    def simplified(self, a: Node, b: Node, initial: Node) -> Node | None:
        shape: Shape = common_shape(a.shape, b.shape, (1, *initial.shape))
        full = build.expand(a, shape), build.expand(b, shape), build.expand(initial, shape[1:])
        return None if full == (a, b, initial) else self(*full)

    def result_types(self, node: Node) -> list[Type]:
        a, _, initial = node.args
        return [(a.shape, a.dtype), (initial.shape, initial.dtype)]

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch_forms.recurrence({', '.join(args)})"
