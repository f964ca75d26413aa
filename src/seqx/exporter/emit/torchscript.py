"""A graph as a TorchScript module, by way of generated source: a line for each node and a `for` for each scan.

Neither `jit.trace` nor `jit.script` can take a graph with a scan. The source holds no text from the model.
"""

import hashlib
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import List  # noqa: F401, UP035 (the generated source uses it)

import torch

from seqx.exporter.emit.guards import guards_of
from seqx.exporter.ir import ops, torch_forms  # noqa: F401 (the generated source calls its functions)
from seqx.exporter.ir.build import is_folded
from seqx.exporter.ir.dims import capacity_for
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.ir.targets import size_source
from seqx.models import geometric  # noqa: F401 (and these)
from seqx.runtime.manifest import BATCH, METADATA_KEY, TIME, Manifest


def save_torchscript(graph: Graph, manifest: Manifest, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(jit|TorchScript).*deprecated")
        script = _Script()
        source = script.forward(graph, manifest)
        digest = hashlib.sha256(source.encode())
        for weight in script.weights.buffers():
            digest.update(weight.contiguous().numpy())
        manifest = replace(manifest, weights_hash=digest.hexdigest())
        module = torch.jit.script(script.weights)
        module.define(source)
        with path.open("wb") as file:
            torch.jit.save(module, file, _extra_files={METADATA_KEY: manifest.to_json()})


class _Script:
    def __init__(self) -> None:
        # A class of its own, because TorchScript defines `forward` on the class.
        self.weights = type("Exported", (torch.nn.Module,), {})()
        self._lines: list[str] = []
        self._names: dict[Node, str] = {}
        self._buffers: dict[Node, str] = {}
        self._serial = count()

    def forward(self, graph: Graph, manifest: Manifest) -> str:
        inputs = graph.given
        self._names = {node: f"input{place}" for place, node in enumerate(inputs)}
        for axis in filter(manifest.has_axis, (BATCH, TIME)):
            place, shape = next((at, spec.shape) for at, spec in enumerate(manifest.inputs) if axis in spec.shape)
            self._lines.append(f"{axis} = input{place}.size({shape.index(axis)})")
        if hop := manifest.hop:
            self._lines.append(f"if {TIME} % {hop} != 0:")
            self._lines.append(f"    raise ValueError('hop: each call takes a multiple of {hop} steps')")
            self._lines.append(f"{TIME} = {TIME} // {hop}")
        for state in filter(lambda state: state.is_cache, graph.states):
            self._lines.append(f"{capacity_for(state.window)} = {self._names[state.past]}.size({state.cache_axis})")
        named = {name: self._names[node] for name, node in graph.named_inputs.items()}
        for guard in guards_of(manifest):
            size = f"{guard.size} + int({named[guard.earlier]}.max())" if guard.earlier else guard.size
            allowed = f" not in {list(guard.remainders)}" if guard.remainders else ""
            self._lines.append(f"if {size} {guard.test} {guard.limit}{allowed}:")
            self._lines.append(f"    raise ValueError({guard.message!r})")
        for place, spec in enumerate(manifest.inputs):  # a slice or a reshape would take other sizes in silence
            if spec.shape and not manifest.streamable:
                wanted = f"[{', '.join(map(str, spec.shape))}]"
                self._lines.append(f"if input{place}.size() != {wanted}:")
                self._lines.append(f"    raise ValueError('shape: input {place} must have the shape {wanted}')")
        signature = ", ".join(["self", *self._names.values()])
        results = self._write(graph.roots)
        lines = [*(f"{name} = self.{name}" for name in self._buffers.values()), *self._lines]
        return "\n    ".join([f"def forward({signature}):", *lines, f"return {', '.join(results)}\n"])

    def _fresh(self, value: str) -> str:
        name = f"v{next(self._serial)}"
        self._lines.append(f"{name} = {value}")
        return name

    def _write(self, roots: Iterable[Node]) -> list[str]:
        roots = list(roots)
        for node in walk(roots, stop=lambda node: node in self._names or is_folded(node)):
            if node not in self._names:
                self._names[node] = self._buffer(node) if is_folded(node) else self._fresh(self._compute(node))
        return [self._names[root] for root in roots]

    def _buffer(self, node: Node) -> str:
        if node not in self._buffers:
            self._buffers[node] = f"weight{len(self._buffers)}"
            # Views stay views, so a head tied to its embedding is stored once.
            self.weights.register_buffer(self._buffers[node], evaluate(node))
        return self._buffers[node]

    def _compute(self, node: Node) -> str:
        return node.op.source(node, self, [self._names[arg] for arg in node.args])

    def define_size(self, symbol: object, number: str) -> str:
        self._lines.append(f"{symbol} = int({number})")
        return number

    def loop(self, scan: ops.Scan, args: Sequence[str]) -> str:
        body, split = scan.body, len(scan.body.carries)
        carries = [self._fresh(arg) for arg in args[:split]]
        items = [self._fresh(f"{arg}.unbind(0)") for arg in args[split : split + len(body.items)]]
        outputs = [self._fresh("torch.jit.annotate(List[torch.Tensor], [])") for _ in body.outputs]
        outer = self._lines, self._names
        self._lines = []
        values = [*carries, *(self._fresh(f"{item}[step]") for item in items), *args[split + len(items) :]]
        self._names = dict(zip(body.parameters, values, strict=True))
        results = self._write(body.results)
        self._lines += [f"{output}.append({value})" for output, value in zip(outputs, results[split:], strict=True)]
        if carries:
            self._lines.append(f"{', '.join(carries)} = {', '.join(results[:split])}")
        step = [f"    {line}" for line in self._lines]
        self._lines, self._names = outer
        self._lines += [f"for step in range({size_source(scan.count)}):", *step]
        return f"({''.join(f'{value}, ' for value in [*carries, *(f'torch.stack({output})' for output in outputs)])})"
