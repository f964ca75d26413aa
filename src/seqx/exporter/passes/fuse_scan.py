"""Recurrences become fused ops.

`sum_n(h * C)` over `h = exp(dt * A) * h + dt * x * B` becomes `SelectiveScan`, or `MultiHeadScan` where a head's
channels share their decay. The factors are told apart by the axes that they vary along, so their order, grouping and
layout in the source do not matter. Any other recurrence becomes `LinearRecurrence`.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import is_static, product
from seqx.exporter.ir.node import Node, coming_from
from seqx.exporter.ir.rewrite import Graph
from seqx.ops.signatures import LINEAR_RECURRENCE, MULTI_HEAD_SCAN, SELECTIVE_SCAN

# From a recurrence, the axis that is summed over and the other factor: that sum, and the last state.
Fusion = Callable[[Node, int, Node], tuple[Node, Node] | None]


def fuse_selective_scans(graph: Graph) -> Graph:
    return fuse_readouts(graph, _fuse)


def fuse_readouts(graph: Graph, fuse: Fusion) -> Graph:
    found: dict[Node, Node] = {}
    for node in graph.nodes():
        found |= _match_readout(node, fuse)
    return graph.replacing(found.get)


def fuse_linear_recurrences(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        if not node.is_(ops.Recurrence):
            return None
        a, b, initial = node.args
        # Keep the other axes in the order in which `b` lies in memory.
        memory = build.unviewed(b)[1]
        layout = Layout(b.shape)
        rows = layout.rows
        channels = sorted(set(range(1, b.rank)) - {*rows}, key=lambda axis: memory[axis] or 0)
        decays, drives = (layout.gather(x, rows, [0], channels) for x in (a, b))
        state = layout.gather(build.unsqueeze(initial, 0), rows, channels)
        states, last = build.results(ops.Fused.of(LINEAR_RECURRENCE, a=decays, b=drives, past=state))
        return ops.Group()(layout.scatter(states, [*rows, 0, *channels]), layout.scatter_state(last, rows + channels))

    return graph.rewrite(rule)


class Layout:
    """Converts between a recurrence's own axes (time first) and those of an op."""

    def __init__(self, shape: tuple[object, ...]) -> None:
        self.shape = shape
        # The op's batch. A recurrence along a fixed axis, such as frequency, has time among its rows.
        self.rows = [axis for axis, size in enumerate(shape) if axis and not is_static(size)]

    def gather(self, x: Node, *groups: Sequence[int]) -> Node:
        """One axis for each group of axes, at their full sizes."""
        axes = [axis for group in groups for axis in group]
        full = build.expand(build.view(x, axes), tuple(self.shape[axis] for axis in axes))
        return build.reshape(full, tuple(product(self.shape[axis] for axis in group) for group in groups))

    def scatter(self, x: Node, axes: Sequence[int]) -> Node:
        split = build.reshape(x, tuple(self.shape[axis] for axis in axes))
        return build.undo_view(split, tuple(axes), len(self.shape))

    def scatter_state(self, x: Node, axes: Sequence[int]) -> Node:
        return build.squeeze(self.scatter(x, axes), 0)


def _split(node: Node) -> list[Node]:
    """The two sides of a product, in the node's layout. Nothing for any other node."""
    if node.is_(ops.View):
        return [node.op(part) for part in _split(node.args[0])]
    if node.is_(ops.Neg):
        return [node.args[0], build.full(-1, (1,) * node.rank, node.dtype)]
    return list(node.args) if node.is_(ops.Mul, ops.Expand) else []


def factors_of(node: Node, opens: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    parts = _split(node)
    return [f for part in parts for f in factors_of(part, opens)] if parts and opens(node) else [node]


def _support(*nodes: Node) -> set[int]:
    return {axis for node in nodes for axis, size in enumerate(node.shape) if size != 1}


def product_of(factors: Sequence[Node], rank: int) -> Node:
    return reduce(ops.Mul.of, factors, build.full(1, (1,) * rank, torch.float32))


def _is_states(node: Node) -> bool:
    loop = build.producer(build.unviewed(node)[0], 0)
    return loop is not None and loop.is_(ops.Recurrence)


def _match_readout(node: Node, fuse: Fusion) -> dict[Node, Node]:
    """Replacements for a contraction of a recurrence's states, and for its last state."""
    if (total := node.as_(ops.Sum)) and len(total.axes) == 1:
        terms, (axis,) = [node.args[0]], total.axes
    elif node.is_(ops.Matmul) and 1 in node.shape[-2:]:
        a, b = node.args[0], build.to_rank(node.args[1], node.rank)
        on_right = node.shape[-1] == 1
        terms, axis = ([a, build.transpose(b)], node.rank - 1) if on_right else ([build.transpose(a), b], node.rank - 2)
    else:
        return {}
    factors = [f for term in terms for f in factors_of(term, lambda part: any(map(_is_states, factors_of(part))))]
    states = [factor for factor in factors if _is_states(factor)]
    if len(states) != 1 or not _support(*factors) <= _support(states[0]):
        return {}
    source, axes = build.unviewed(states[0])
    loop, state_axis = source.args[0], axes[axis]
    if state_axis is None or state_axis == 0 or state_axis in Layout(source.shape).rows:
        return {}
    readout = [build.undo_view(factor, axes, source.rank) for factor in factors if factor is not states[0]]
    with coming_from(loop.origin):
        results = fuse(loop, state_axis, product_of(readout, source.rank))
    if results is None:
        return {}
    return {node: build.expand(build.view(results[0], axes), node.shape), build.result(loop, 1): results[1]}


def _fuse(loop: Node, n: int, C: Node) -> tuple[Node, Node] | None:
    a, b, initial = loop.args
    rank, layout = b.rank, Layout(b.shape)
    batch = layout.rows
    channels = sorted(_support(b) - {0, *batch, n})
    decay, axes = build.unviewed(build.unexpanded(a))
    if not decay.is_(ops.Exp):
        return None
    exponent = factors_of(build.view(decay.args[0], axes))
    steps = [factor for factor in exponent if _support(factor) & {0, *batch}]

    def opens(part: Node) -> bool:
        mixed = n in _support(part) and not _support(part).isdisjoint(channels)
        return mixed or any(factor in steps for factor in factors_of(part))

    drive = factors_of(build.unexpanded(b), opens)
    for step in steps:
        if step not in drive:
            return None
        drive.remove(step)
    dt, A = product_of(steps, rank), product_of([factor for factor in exponent if factor not in steps], rank)
    B = product_of([factor for factor in drive if n in _support(factor)], rank)
    x = product_of([factor for factor in drive if n not in _support(factor)], rank)
    heads = [axis for axis in channels if axis in _support(dt, A, B, C)]
    rows, initial = (batch, [0]), build.unsqueeze(initial, 0)
    if n in _support(dt):
        return None
    if n not in _support(A) and len(channels) == 2 and len(heads) == 1 and len(batch) <= 1:
        inner = [axis for axis in channels if axis not in heads]
        signature, state_groups, x = MULTI_HEAD_SCAN, [heads, [n], inner], layout.gather(x, *rows, heads, inner)
        dt, A = layout.gather(dt, *rows, heads), layout.gather(A, heads)
        order = [batch[0] if batch else None, 0, *heads, n]
        B, C = in_groups([build.view(part, order) for part in (B, C)], (*x.shape[:2], b.shape[n]))
        channels = heads + inner
    elif _support(B, C).isdisjoint(channels):
        signature, state_groups = SELECTIVE_SCAN, [[n], channels]
        x, dt = (layout.gather(part, *rows, channels) for part in (x, dt))
        A, (B, C) = layout.gather(A, [n], channels), (layout.gather(part, *rows, [n]) for part in (B, C))
    else:
        return None
    softplus, zeros = dt.is_(ops.Softplus), build.full(0, dt.shape[-1:], dt.dtype)
    dt, bias = _without_bias(dt.args[0] if softplus else dt, zeros)
    past = layout.gather(initial, batch, *state_groups)
    plain = {"skip": zeros, "gate": x, "gated": False}  # until `absorb_epilogues` finds them
    scan = ops.Fused.of(signature, x=x, dt=dt, A=A, B=B, C=C, dt_bias=bias, past=past, softplus=softplus, **plain)
    y, last = build.results(scan)
    state_axes = [*batch, *(axis for group in state_groups for axis in group)]
    return layout.scatter(y, [*batch, 0, *channels]), layout.scatter_state(last, state_axes)


def _without_bias(dt: Node, zeros: Node) -> tuple[Node, Node]:
    for value, bias in (dt.args, dt.args[::-1]) if dt.is_(ops.Add) else ():
        if value.shape == dt.shape and _support(bias) <= {2}:
            return value, build.expand(build.view(bias, [2]), zeros.shape)
    return dt, zeros


def in_groups(parts: list[Node], sizes: tuple[object, ...]) -> list[Node]:
    """Keys and queries [batch, time, heads, states], without their repeats for the heads of one group."""

    def unrepeated(part: Node) -> Node:
        spread = part.args[0] if part.is_(ops.Reshape) else part
        only_heads_merge = all((*x.shape[:2], x.shape[-1]) == sizes for x in (part, spread) if x.rank)
        if not spread.is_(ops.Expand) or spread.rank != 5 or not only_heads_merge:
            return part
        return build.squeeze(spread.args[0], 3) if spread.args[0].shape[3] == 1 else part

    compact = [unrepeated(part) for part in parts]
    parts = compact if len({part.shape[2] for part in compact}) == 1 else parts
    groups = max(part.shape[2] for part in parts)
    return [build.expand(part, (*sizes[:2], groups, sizes[2])) for part in parts]
