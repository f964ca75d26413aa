"""A graph as text, with a line for each node. The weights and what is computed from them alone show as constants."""

from collections.abc import Iterator, Sequence

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.rewrite import Graph


def show(graph: Graph) -> str:
    printer = _Printer()
    lines = [*printer.lines([*graph.given, *graph.roots], ""), f"return {printer.names(graph.outputs)}"]
    return "\n".join([*lines, *(f"keep {state.name} = {printer.names([state.present])}" for state in graph.states)])


def _type(node: Node) -> str:
    return f"{str(node.dtype).removeprefix('torch.')}[{', '.join(map(str, node.shape))}]"


class _Printer:
    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}

    def names(self, nodes: Sequence[Node]) -> str:
        return ", ".join(map(self._name, nodes))

    def _name(self, node: Node) -> str:
        if not node.is_constant:
            return f"%{self._numbers.setdefault(node, len(self._numbers))}"
        return f"constant {_type(node)}" if build.fill_value(node) is None else f"{build.fill_value(node):g}"

    def lines(self, roots: Sequence[Node], indent: str) -> Iterator[str]:
        for node in walk(roots, stop=lambda node: node.is_constant):
            if node.is_constant or (indent and node.is_(ops.Variable)):
                continue
            kind = "" if node.op.result_types(node) else f": {_type(node)}"
            call = f"{node.op} ({self.names(node.args)})" if node.args else node.op
            yield f"{indent}{self._name(node)}{kind} = {call}{f'  # {node.origin}' if node.origin.line else ''}"
            if scan := node.as_(ops.Scan):
                body, inside = scan.body, indent + "    "
                parts = {"carries": body.carries, "items": body.items, "fixed": body.fixed}
                yield inside + "; ".join(f"{label} {self.names(part)}" for label, part in parts.items() if part)
                yield from self.lines(body.results, inside)
                parts = {"next": body.nexts, "outputs": body.outputs}
                yield inside + "; ".join(f"{label} {self.names(part)}" for label, part in parts.items() if part)
