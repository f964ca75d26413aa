"""Finds how each value depends on time, and the first operation that a chunk could not compute on its own.

A `Flow` value has time on one axis, and a chunk that starts at step p holds its part from p on. It may be longer than
the chunk, where it has a history in front. A `SO_FAR` value describes the sequence up to the chunk's end.
"""

from dataclasses import dataclass

from seqx.exporter.ir import recurrent
from seqx.exporter.ir.axes import source_axes
from seqx.exporter.ir.dims import TIME, Dim, axes_with, is_static, mentions, product, quotient, tidy
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.rewrite import Graph


class NotStreamable(Exception):
    def __init__(self, node: Node, what: str) -> None:
        culprit = f"`{node.origin.call or node.op}` at {node.origin}"
        super().__init__(f"the input `{node.attrs[0]}` {what}" if node.op == "input" else f"{culprit} {what}")


@dataclass(frozen=True)
class Flow:
    axis: int
    length: Dim = TIME
    inner: Dim = 1  # where a reshape merged time with other axes: the size of those after it


SO_FAR = Flow(-1)
_AHEAD = "looks ahead in time"


def follow_time(graph: Graph) -> dict[Node, Flow]:
    flows: dict[Node, Flow] = {}
    for node in graph.nodes():
        if flow := _flow(node, flows):
            flows[node] = flow
    for output in graph.outputs:
        flow = flows.get(output, SO_FAR)
        if flow is not SO_FAR and output.shape[flow.axis] != TIME:
            raise NotStreamable(output, "gives an output that does not have one entry for each step")
    return flows


def state_places(node: Node) -> range:
    """Which arguments of a recurrent operation are its initial states."""
    if node.op == "scan":
        return range(len(node.attrs[0].carries))
    return range(5 if node.op == "rnn" else len(node.args) - 1, len(node.args))


def takes_first_step(node: Node) -> bool:
    return node.op == "narrow" and node.attrs[1:3] == (0, 1) and mentions(node.args[0].shape[node.attrs[0]], TIME)


def _flow(node: Node, flows: dict[Node, Flow]) -> Flow | None:
    op, given = node.op, [flows.get(arg) for arg in node.args]
    axes = axes_with(node.shape, TIME)
    if _reads_length(node):
        raise NotStreamable(node, "uses the length of the whole sequence")
    if len(axes) > 1:
        raise NotStreamable(node, "relates every step to every other")
    if SO_FAR in given:
        if axes or recurrent.result_types(node) or any(flow not in (None, SO_FAR) for flow in given):
            raise NotStreamable(node, f"uses the last step for earlier ones, so it {_AHEAD}")
        return SO_FAR
    if recurrent.result_types(node):
        return _recurrent_flow(node, given)
    if op == "result":
        return Flow(axes[0]) if axes else SO_FAR if given[0] else None
    if not any(given):
        return _new_flow(node, axes[0]) if axes else None
    source = given[0]
    if recurrent.is_fused(node, "GeometricAttention"):
        if not dict(node.attrs[1])["causal"] or given[:5] != [Flow(1)] * 3 + [None] * 2:
            raise NotStreamable(node, f"is not causal, so it {_AHEAD}")
        return source
    if op == "reshape" and source:
        return _reshaped_flow(node, source, axes[0])
    if op in ("narrow", "concat", "cumsum") and mentions(node.args[-1].shape[node.attrs[0]], TIME):
        return _flow_along_time(node, given)
    if op == "conv" and source and source.axis == 2 and not any(given[1:]):
        if node.attrs[:2] != ((1,), ((0, 0),)) or source.inner != 1 or not _covers_chunk(node.shape[2]):
            raise NotStreamable(node, _AHEAD if node.attrs[0][0] == 1 else "takes strides in time")
        return Flow(2, node.shape[2])
    sources = source_axes(node, axes[0]) if axes else None
    moving = [(flow, axis) for flow, axis in zip(given, sources or (), strict=False) if flow]
    if not moving or any(flow.axis != axis or flow.inner != moving[0][0].inner for flow, axis in moving):
        backward = op == "flip" and "runs backward in time"
        raise NotStreamable(node, backward or f"mixes steps, so it {_AHEAD}")
    return Flow(axes[0], moving[0][0].length, moving[0][0].inner)


def _reads_length(node: Node) -> bool:
    """Whether it takes the length as a number, or as a place on an axis other than time."""
    if node.op == "narrow" and not mentions(node.args[0].shape[node.attrs[0]], TIME):
        return mentions(node.attrs[1], TIME)
    return node.op == "size" and mentions(node.attrs[0], TIME)


def _covers_chunk(length: Dim) -> bool:
    history = tidy(length - TIME)
    return is_static(history) and history >= 0


def _new_flow(node: Node, axis: int) -> Flow:
    is_table = node.op == "narrow" and is_static(node.attrs[1]) and node.attrs[3] == 1
    if not (node.op in ("input", "expand", "iota") or is_table) or not _covers_chunk(node.shape[axis]):
        raise NotStreamable(node, "depends on the length of the whole sequence")
    return Flow(axis, node.shape[axis])


def _recurrent_flow(node: Node, given: list[Flow | None]) -> Flow | None:
    if node.op == "scan":
        body, count = node.attrs
        if is_static(count) and not any(given):
            return None
        if count != TIME or any(axes_with(inner.shape, TIME) or _reads_length(inner) for inner in walk(body.results)):
            raise NotStreamable(node, "does not take one step for each step of the input")
        expected = [Flow(0) if parameter in body.items else None for parameter in body.parameters]
    else:
        axis = 0 if node.op == "rnn" else 1
        if node.args[0].shape[axis] != TIME:
            raise NotStreamable(node, "does not take one step for each step of the input")
        expected = [Flow(axis) if arg.shape[axis : axis + 1] == (TIME,) else None for arg in node.args]
    if given != expected:
        raise NotStreamable(node, f"reads the whole sequence in each step, so it {_AHEAD}")
    return Flow(0)


def _reshaped_flow(node: Node, source: Flow, axis: int) -> Flow:
    stride = product([source.inner, *node.args[0].shape[source.axis + 1 :]])
    inner = quotient(stride, product(node.shape[axis + 1 :]))
    if inner is None or quotient(node.shape[axis], source.length * inner) is None:
        raise NotStreamable(node, "mixes time with other axes")
    return Flow(axis, source.length, inner)


def _flow_along_time(node: Node, given: list[Flow | None]) -> Flow | None:
    axis, source = node.attrs[0], given[-1]
    length = node.shape[axis]
    if source is None or source.length != node.args[-1].shape[axis] or any(given[:-1]):
        raise NotStreamable(node, f"mixes steps, so it {_AHEAD}")
    if node.op == "narrow":
        _, start, stop, step = node.attrs
        if takes_first_step(node):
            return None
        if step == 1 and is_static(length) and stop == source.length and _covers_chunk(start + 1):
            return SO_FAR
        if step != 1 or not is_static(start) or not _covers_chunk(length):
            raise NotStreamable(node, "drops or picks steps, so its result depends on where the sequence ends")
    if node.op == "cumsum" and length != TIME:
        raise NotStreamable(node, "sums over padding")
    return Flow(axis, length)
