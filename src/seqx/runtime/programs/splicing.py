"""Puts programs in place of their nodes, in the graph that ONNX Runtime is given. The file stays as it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seqx.runtime import onnx_wire as proto
from seqx.runtime import wire
from seqx.runtime.programs import graph as read
from seqx.runtime.programs.graph import DTYPES, Graph, Node, Source
from seqx.runtime.programs.planning import Planner, Replacement
from seqx.runtime.programs.ranges import Bounds
from seqx.runtime.programs.survey import DECLINED
from seqx.runtime.programs.tensors import FLOAT
from seqx.runtime.wire import Data, delimited, integer

_TYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
_OPSET_VERSION, _INTEGER_ATTRIBUTE = 2, 2


@dataclass(frozen=True)
class Compiled:
    model: bytes
    programs: int
    spared: int  # nodes, those in loops' bodies included
    loops: tuple[str, ...]  # for each Scan that is left, why
    has_large_loop: bool  # which is a program of its own


@dataclass(frozen=True)
class _Entry:
    needs: Sequence[str]
    gives: Sequence[str]
    encoded: bytes  # as fields of the graph
    is_node: bool = True


def with_programs(
    data: Data,
    folder: Path,
    sizes: Mapping[str, int],
    stretches: bool = True,
    maps: bool = False,
    bounds: Bounds | None = None,
) -> Compiled | None:
    """None if nothing in the model becomes a program. The result must be run within `sizes` and `bounds`."""
    try:
        (field,) = proto.in_graph(data)
        return _spliced(Planner(Graph(Source(data, folder, sizes), field), stretches, bounds), maps)
    except (*DECLINED, RecursionError):
        return None


def _spliced(planner: Planner, maps: bool) -> Compiled | None:
    graph, planned = planner.graph, planner.plan(maps)
    data, field = graph.source.data, graph.field
    programs = sum(isinstance(part, Replacement) for part in planned)
    if not programs:
        return None
    entries = [_Entry((), [name], _copied(data, part.field), False) for name, part in graph.initializers.items()]
    for name, array in planner.from_shapes.items():
        entries += [_initializer(name, array)] if name not in graph.outputs else _as_output(name, array)
    for place, part in enumerate(planned):
        if isinstance(part, Node):
            entries.append(_Entry(part.needs, part.outputs, _copied(data, part.field)))
        else:
            entries += _call(part, f"seqx.program{place}")
    kept = _needed(entries, [*graph.outputs, *graph.inputs])
    others = (f for f in wire.fields(data, field) if f.number not in (proto.GRAPH_NODE, proto.GRAPH_INITIALIZER))
    parts = [*(_copied(data, other) for other in others), *(entry.encoded for entry in kept)]
    around = [other for other in wire.fields(data) if other != field]
    opsets = (wire.values(data, other, proto.ENTRY_KEY) for other in around if other.number == proto.MODEL_OPSET)
    opset = delimited(proto.MODEL_OPSET, delimited(proto.ENTRY_KEY, proto.FUSED_DOMAIN) + integer(_OPSET_VERSION, 1))
    head = [*(_copied(data, other) for other in around), b"" if [proto.FUSED_DOMAIN] in opsets else opset]
    model = b"".join([*head, wire.header(proto.MODEL_GRAPH, sum(map(len, parts))), *parts])
    loops = tuple(planner.declined[node] for node in planned if isinstance(node, Node) and node.op_type == "Scan")
    alone = (part.nodes[0] for part in planned if isinstance(part, Replacement) and len(part.nodes) == 1)
    has_large_loop = any(node.op_type == "Scan" for node in alone)
    bodies = (node.attributes.get("body") for part in planned if isinstance(part, Replacement) for node in part.nodes)
    before = len(graph.nodes) + sum(len(body.nodes) for body in bodies if body)
    return Compiled(model, programs, before - sum(entry.is_node for entry in kept), loops, has_large_loop)


def _needed(entries: list[_Entry], outputs: Sequence[str]) -> list[_Entry]:
    wanted, kept = set(outputs), []
    for entry in reversed(entries):
        if wanted.intersection(entry.gives):
            wanted.update(entry.needs)
            kept.append(entry)
    return kept[::-1]


def _copied(data: Data, field: wire.Field) -> bytes:
    return data[field.first : field.end]


def _call(replacement: Replacement, name: str) -> list[_Entry]:
    """The op takes and gives floats alone, so other types are cast around it."""
    program = replacement.program
    before = [_initializer(f"{name}.code", program.code), _initializer(f"{name}.constants", program.constants)]
    inputs, outputs, after = [entry.gives[0] for entry in before], [], []
    for place, port in enumerate(program.inputs):
        inputs.append(port.name if port.dtype == FLOAT else f"{name}.in{place}")
        before += [] if port.dtype == FLOAT else [_cast(port.name, inputs[-1], FLOAT)]
    for place, port in enumerate(program.outputs):
        outputs.append(port.name if port.dtype == FLOAT else f"{name}.out{place}")
        after += [] if port.dtype == FLOAT else [_cast(outputs[-1], port.name, port.dtype)]
    named = delimited(read.NODE_NAME, name.encode()) + delimited(proto.NODE_DOMAIN, proto.FUSED_DOMAIN)
    return [*before, _node("Program", inputs, outputs, named), *after]


def _node(op_type: str, inputs: Sequence[str], outputs: Sequence[str], more: bytes = b"") -> _Entry:
    names = [*((proto.NODE_INPUT, name) for name in inputs), *((proto.NODE_OUTPUT, name) for name in outputs)]
    fields = b"".join(delimited(number, text.encode()) for number, text in [*names, (proto.NODE_TYPE, op_type)])
    return _Entry(inputs, outputs, delimited(proto.GRAPH_NODE, fields + more))


def _cast(source: str, target: str, dtype: np.dtype) -> _Entry:
    to = delimited(read.ATTRIBUTE_NAME, b"to") + integer(read.ATTRIBUTE_INT, _TYPE_NUMBERS[dtype])
    return _node(
        "Cast",
        [source],
        [target],
        delimited(read.NODE_ATTRIBUTE, to + integer(read.ATTRIBUTE_TYPE, _INTEGER_ATTRIBUTE)),
    )


def _initializer(name: str, array: np.ndarray) -> _Entry:
    fields = b"".join(integer(proto.TENSOR_DIMS, size) for size in array.shape)
    fields += integer(proto.TENSOR_TYPE, _TYPE_NUMBERS[array.dtype]) + delimited(proto.TENSOR_NAME, name.encode())
    return _Entry(
        (), [name], delimited(proto.GRAPH_INITIALIZER, fields + delimited(proto.TENSOR_RAW, array.tobytes())), False
    )


def _as_output(name: str, array: np.ndarray) -> list[_Entry]:
    return [_initializer(f"{name}.value", array), _node("Identity", [f"{name}.value"], [name])]
