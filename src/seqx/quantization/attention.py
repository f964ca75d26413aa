"""Lets softmax attention multiply in 16 bits, and keep its caches as float16 where their values fit."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from seqx.ops.signatures import DOMAIN, HALF_CACHE_ATTENTION, SOFTMAX_ATTENTION
from seqx.quantization.passes import Inputs, pieces
from seqx.runtime.manifest import Manifest
from seqx.runtime.session import Session

# Of a cache's largest value. That leaves room for inputs unlike the samples, above and below.
_LEAST, _MOST = 2.0**-7, 2.0**11


def caches_that_fit(session: Session, inputs: Inputs) -> set[str]:
    """By their names as outputs."""
    names = [state.present for state in session.manifest.states if state.in_place]
    largest = np.zeros(len(names))
    for piece in pieces(session, inputs, names) if names else ():
        largest = np.maximum(largest, [np.abs(value).max() for value in piece.values])
    return {name for name, size in zip(names, largest, strict=True) if _LEAST < size < _MOST}


def narrow_attention(model: ir.Model, manifest: Manifest, fitting: set[str]) -> Manifest:
    halved = set()
    for node in model.graph:
        if (node.domain, node.op_type) != (DOMAIN, SOFTMAX_ATTENTION.name):
            continue
        node.attributes.add(ir.AttrInt64("rounded", 1))
        pasts, presents = [past for past in node.inputs[-2:] if past and past.is_graph_input()], node.outputs[-2:]
        if len(pasts) == 2 and all(present.name in fitting for present in presents):
            node.op_type = HALF_CACHE_ATTENTION.name
            node.attributes.add(ir.AttrInt64("cache_type", ir.DataType.FLOAT16.value))
            for cache in (*pasts, *presents):
                cache.type = ir.TensorType(ir.DataType.FLOAT16)
                halved.add(cache.name)
    states = (replace(state, dtype="float16") if state.past in halved else state for state in manifest.states)
    return replace(manifest, states=tuple(states))
