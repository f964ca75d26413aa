"""Puts programs in place of their nodes, in the graph that ONNX Runtime is given. The file stays as it is."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seqx.runtime import onnx_wire as proto
from seqx.runtime.programs import writing
from seqx.runtime.programs.graph import Graph, Node, Source
from seqx.runtime.programs.planning import Planner, Replacement
from seqx.runtime.programs.ranges import Bounds
from seqx.runtime.programs.survey import DECLINED
from seqx.runtime.programs.tensors import FLOAT
from seqx.runtime.programs.writing import Entry, initializer
from seqx.runtime.wire import Data


@dataclass(frozen=True)
class Compiled:
    model: bytes
    programs: int
    spared: int  # nodes, those in loops' bodies included
    loops: tuple[str, ...]  # for each Scan that is left, why
    has_large_loop: bool  # which is a program of its own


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
    programs = sum(isinstance(part, Replacement) for part in planned)
    if not programs:
        return None
    entries = writing.initializers(graph)
    for name, array in planner.from_shapes.items():
        entries += [initializer(name, array)] if name not in graph.outputs else _as_output(name, array)
    for place, part in enumerate(planned):
        if isinstance(part, Node):
            entries.append(writing.unchanged(part))
        else:
            entries += _call(part, f"seqx.program{place}")
    kept = writing.needed(graph, entries)
    model = writing.model_with(graph, kept, proto.FUSED_DOMAIN)
    loops = tuple(planner.declined[node] for node in planned if isinstance(node, Node) and node.op_type == "Scan")
    alone = (part.nodes[0] for part in planned if isinstance(part, Replacement) and len(part.nodes) == 1)
    has_large_loop = any(node.op_type == "Scan" for node in alone)
    bodies = (node.attributes.get("body") for part in planned if isinstance(part, Replacement) for node in part.nodes)
    before = len(graph.nodes) + sum(len(body.nodes) for body in bodies if body)
    return Compiled(model, programs, before - sum(entry.is_node for entry in kept), loops, has_large_loop)


def _call(replacement: Replacement, name: str) -> list[Entry]:
    """The op takes and gives floats alone, so other types are cast around it."""
    program = replacement.program
    before = [initializer(f"{name}.code", program.code), initializer(f"{name}.constants", program.constants)]
    inputs, outputs, after = [entry.gives[0] for entry in before], [], []
    for place, port in enumerate(program.inputs):
        inputs.append(port.name if port.dtype == FLOAT else f"{name}.in{place}")
        before += [] if port.dtype == FLOAT else [_cast(port.name, inputs[-1], FLOAT)]
    for place, port in enumerate(program.outputs):
        outputs.append(port.name if port.dtype == FLOAT else f"{name}.out{place}")
        after += [] if port.dtype == FLOAT else [_cast(outputs[-1], port.name, port.dtype)]
    return [*before, writing.node("Program", inputs, outputs, domain=proto.FUSED_DOMAIN, name=name), *after]


def _cast(source: str, target: str, dtype: np.dtype) -> Entry:
    return writing.node("Cast", [source], [target], {"to": writing.TYPE_NUMBERS[dtype]})


def _as_output(name: str, array: np.ndarray) -> list[Entry]:
    return [initializer(f"{name}.value", array), writing.node("Identity", [f"{name}.value"], [name])]
