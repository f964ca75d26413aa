"""A graph as an ONNX model: with the fused ops' definitions, or with those inlined, or as one plain step."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version

import onnx
import onnx_ir as ir
import sympy

from seqx import ops
from seqx.exporter.emit.fuse_elu import fuse_elu
from seqx.exporter.emit.guards import guard_inputs, guards_of
from seqx.exporter.emit.onnx_graph import Translator
from seqx.exporter.emit.single_step import make_plain_step
from seqx.exporter.ir.dims import spell
from seqx.exporter.ir.onnx_writer import Writer
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.fold_into_conv import fold_into_conv
from seqx.exporter.passes.fuse_dense_conv import fuse_dense_conv
from seqx.exporter.passes.unroll_loops import unroll_loops
from seqx.exporter.stages import run, run_all
from seqx.runtime.manifest import POSITION, Manifest, Tap

OPSETS = range(17, 24)
_FUNCTIONS_IR_VERSION = 8


@dataclass(frozen=True)
class OnnxOptions:
    opset: int
    inline: bool
    step_sizes: Mapping[sympy.Symbol, int]  # empty unless this is a step graph


def to_onnx(
    graph: Graph, manifest: Manifest, weight_names: Mapping[int, str], options: OnnxOptions
) -> tuple[ir.Model, tuple[Tap, ...]]:
    graph = unroll_loops(graph, options.step_sizes) if options.step_sizes else graph
    writer = Writer(options.opset, options.step_sizes)
    standard = options.inline or bool(options.step_sizes)
    graph = run(fold_into_conv, graph)
    graph = graph if standard else run_all(graph, fuse_dense_conv, fuse_elu)
    translator = Translator(writer, weight_names, has_kernels=not standard)
    for name, node in graph.named_inputs.items():
        translator.written[node] = writer.add_input(name, node.shape, node.dtype)
    sizes = {size for node in graph.inputs for size in node.shape}  # ONNX enforces a fixed size by the input's shape
    if guards := [guard for guard in guards_of(manifest) if guard.size in sizes]:
        sized = [*graph.inputs, *(state.past for state in graph.states if state.name == POSITION)]
        given = [translator.written[node] for node in sized]
        copies = guard_inputs(writer, guards, given)
        writer.read_sizes_from(dict(zip(given, copies, strict=True)))
        for node, copy in zip(sized, copies, strict=True):
            translator.written[node] = writer.typed(copy, node.shape, node.dtype)
    names = [*(output.name for output in manifest.outputs), *(state.present for state in manifest.states)]
    for name, node, value in zip(names, graph.roots, translator.translate(graph.roots), strict=True):
        output = writer.typed(translator.own(value), node.shape, node.dtype)
        output.name = name
        writer.root.outputs.append(output)
    lowest = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", options.opset)])
    model = ir.Model(
        writer.root,
        ir_version=max(lowest, _FUNCTIONS_IR_VERSION),
        producer_name="seqx",
        producer_version=version("seqx"),
    )
    tapped = {
        key: (translator.written[node].name, node) for key, node in graph.taps.items() if node in translator.written
    }
    if standard:
        ops.inline_definitions(model)
    if options.step_sizes:
        make_plain_step(model)
    ops.attach_definitions(model)
    computed = {value.name for node in model.graph for value in node.outputs}
    taps = (Tap(*key, name, spell(node.shape)) for key, (name, node) in tapped.items() if name in computed)
    return model, tuple(taps)
