"""Tells which of a file's loops become programs."""

from pathlib import Path

from seqx.runtime import onnx_wire
from seqx.runtime.programs.graph import NODE_NAME, Graph, Source
from seqx.runtime.programs.planning import Planner
from seqx.runtime.programs.survey import DECLINED


def loops_of(path: Path) -> list[tuple[str, str | None]]:
    """Each Scan's module, and what keeps it from being a program."""
    with onnx_wire.mapped(path) as data:
        try:
            planner = Planner(Graph(Source(data, path.parent, {}), onnx_wire.in_graph(data)[0]), stretches=False)
            planner.plan()
            scans = [node for node in planner.graph.nodes if node.op_type == "Scan"]
            return [(scan.text(NODE_NAME).rpartition("/")[0] or "model", planner.declined.get(scan)) for scan in scans]
        except DECLINED as error:
            raise ValueError from error
