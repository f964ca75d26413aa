"""Gives a graph the interface of onnxruntime-genai, with all its states packed into one tensor.

That runtime starts a state at zeros, knows two ranks, and binds past and present to one buffer, which standard ops
do not allow. So one Split copies the whole state out before one Concat writes it back. The first element says
whether the sequence has begun, for states that do not start at zero.

The batch is fixed at 1. The runtime would pad a batch's prompts, and the padding would enter the state; and its beam
search does not reorder such a state. Both are then refused, where they would be wrong.

The runtime demands a token that pads and one that ends a text, and a file need not have either. So the logits gain one
that is never chosen.
"""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from seqx.deploy.integer_products import constant
from seqx.errors import InputError
from seqx.runtime.manifest import METADATA_KEY, Manifest, Output, State, concrete
from seqx.runtime.state import initial_values

IDS, LOGITS = "input_ids", "logits"
_FLOAT = ir.DataType.FLOAT
_EXACT_IN_FLOAT32 = ("bool", "float16", "float32", "int8", "int16", "uint8", "uint16")


def adapt(model: ir.Model, manifest: Manifest, logits: Output, capacity: int) -> None:
    graph = model.graph
    values = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    shapes = [concrete(state.shape, batch=1, capacity=capacity) for state in manifest.states]
    sizes = [1, *map(math.prod, shapes)]
    ids = ir.val(IDS, ir.DataType.INT64, ir.Shape([1, "time"]))
    unused = ir.val("past_key_values.0.conv_state", _FLOAT, ir.Shape([1, 1, 1]))
    packed = ir.val("past_key_values.0.recurrent_state", _FLOAT, ir.Shape([1, 1, 1, sum(sizes)]))

    before, after = ir.tape.Tape(), ir.tape.Tape()
    tokens = values[manifest.inputs[0].name]
    replacements = {tokens: before.op("Cast", [ids], {"to": tokens.dtype})}
    begun, *pieces = before.op_multi_out(
        "Split", [packed, constant(before, np.array(sizes))], {"axis": 3}, num_outputs=len(sizes)
    )
    # Computed from the Split, so that the Concat comes after it even where no present state depends on a past one.
    presents = [after.op("Max", [begun, constant(after, np.ones(1, np.float32))])]
    starts = initial_values(manifest, batch=1)
    for state, shape, piece, start in zip(manifest.states, shapes, pieces, starts, strict=True):
        _require_exact(state)
        if start.any():
            running = before.op("Cast", [begun], {"to": ir.DataType.BOOL})
            piece = before.op("Where", [running, piece, constant(before, start.astype(np.float32).ravel())])
        past = values[state.past]
        replacements[past] = before.op("Cast", [_reshape(before, piece, shape)], {"to": past.dtype})
        presents.append(_reshape(after, after.op("Cast", [values[state.present]], {"to": _FLOAT}), (1, 1, 1, -1)))
    scores = after.op("Cast", [values[logits.name]], {"to": _FLOAT})
    never = [constant(after, np.array([0, 0, 0, 0, 0, 1])), constant(after, np.array(-np.inf, np.float32))]
    widened = ir.val(LOGITS, _FLOAT, ir.Shape([1, logits.shape[1], int(logits.shape[2]) + 1]))
    outputs = [
        after.op("Pad", [scores, *never], output=widened),
        after.op("Identity", [unused], output=ir.val("present.0.conv_state", _FLOAT, unused.shape)),
        after.op("Concat", presents, {"axis": 3}, output=ir.val("present.0.recurrent_state", _FLOAT, packed.shape)),
    ]

    graph.inputs[:], graph.outputs[:] = [ids, unused, packed], outputs
    graph.insert_before(graph[0], before.nodes)
    graph.extend(after.nodes)
    ir.convenience.replace_all_uses_with(list(replacements), list(replacements.values()))
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    del model.metadata_props[METADATA_KEY]  # which no longer describes the graph


def _require_exact(state: State) -> None:
    if state.dtype not in _EXACT_IN_FLOAT32 and state.name != "position":
        raise InputError(f"onnxruntime-genai keeps state as float32, which cannot hold {state.name} ({state.dtype}).")


def _reshape(tape: ir.tape.Tape, value: ir.Value, shape: tuple[int, ...]) -> ir.Value:
    return tape.op("Reshape", [value, constant(tape, np.array(shape, np.int64))], {"allowzero": 1})
