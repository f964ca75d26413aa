"""Writes the model under a plan of precisions, and measures what each layer alone does to the outputs."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from seqx.onnx_file import load_onnx, save_onnx
from seqx.parity.criteria import Budget
from seqx.quantization.attention import narrow_attention
from seqx.quantization.calibration import observe
from seqx.quantization.encoding import Encoded, encode
from seqx.quantization.evaluation import errors_along
from seqx.quantization.layers import Layer
from seqx.quantization.passes import Inputs, batch_and_length, pieces
from seqx.quantization.plain import Plain, round_plainly
from seqx.quantization.precision import Plan
from seqx.quantization.rewrite import Rewriter
from seqx.quantization.rewrite_plain import PlainRewriter
from seqx.quantization.samples import language_model
from seqx.quantization.signals import layers_of
from seqx.quantization.stacks import EncodedStack
from seqx.runtime.manifest import METADATA_KEY, Manifest
from seqx.runtime.session import Session

_MOST_AT_ONCE = 4  # layers being rounded, each of which may hold several squares of its depth
_RUINOUS = 1e12  # budgets; it stands for infinity, which could not be compared


class Candidates:
    def __init__(
        self, path: Path, manifest: Manifest, scratch: Path, threads: int | None, progress: Callable[[str], None]
    ) -> None:
        self._path, self.model, self.manifest = path, load_onnx(path), manifest
        self.scratch, self.threads, self.progress = scratch, threads, progress
        self.layers = layers_of(self.model, manifest)
        self.half_caches: set[str] | None = None  # None leaves attention as it is
        self._moments: dict[str, Any] = {}
        self._encoded: dict[str, Encoded | EncodedStack] = {}

    def heads(self) -> set[str]:
        """The layers after which no other layer comes on the way to an output."""
        owners = {node: layer.name for layer in self.layers for product in layer.products for node in product}
        names = {spec.name for spec in self.manifest.outputs if spec.logits}
        waiting = [value.producer() for value in self.model.graph.outputs if value.name in names]
        seen: set[ir.Node] = set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                waiting += [] if node in owners else node.predecessors()
        return {owners[node] for node in seen if node in owners}

    def calibrate(self, batches: tuple[Inputs, ...], full: bool) -> None:
        evened = language_model(self.manifest) is not None
        self._moments = observe(self.model.clone(), batches, full, evened, self._path, self.threads)

    def write(self, plan: Plan, record: dict[str, Any], inline: bool, path: Path) -> Manifest:
        self._encode_all(plan)
        model = self.model.clone()
        rewriter = Rewriter(model)
        plain: dict[ir.Value, Plain] = {}
        for layer in layers_of(model, self.manifest):
            if plan[layer.name] == 16:
                rewriter.halve(layer)
            elif plan[layer.name] == 8 and layer.plain:
                plain |= zip(layer.weights, (round_plainly(array, layer.plain) for array in layer.arrays), strict=True)
            elif plan[layer.name] < 16:
                rewriter.pack(layer, self._encode(layer, plan[layer.name]))
        PlainRewriter(model, plain).rewrite(inline)
        manifest = self.manifest
        if self.half_caches is not None:
            manifest = narrow_attention(model, manifest, self.half_caches)
        rewriter.finish(inline, static=self.manifest.step_batch is not None)
        computed = {value.name for node in model.graph for value in node.outputs}
        taps = tuple(tap for tap in self.manifest.taps if tap.value in computed)
        manifest = replace(manifest, taps=taps, quantization=record)
        model.metadata_props[METADATA_KEY] = manifest.to_json()
        save_onnx(model, path)
        # At 8 bits they are large, and quick to make again.
        self._encoded = {name: encoded for name, encoded in self._encoded.items() if encoded.bits < 8}
        return manifest

    def harm(self, plan: Plan, inputs: Inputs, budget: Budget) -> dict[str, float]:
        """Each layer's share of the budget when its weights alone are rounded."""
        model = self.model.clone()
        model.graph.inputs.extend(weight for layer in layers_of(model, self.manifest) for weight in layer.weights)
        save_onnx(model, self.scratch)
        session = Session(self.scratch, threads=self.threads)
        expected, size = list(pieces(session, inputs)), batch_and_length(self.manifest, inputs)
        shares = dict.fromkeys(plan, 0.0)
        for layer in self.layers:
            self.progress(f"Measuring the sensitivity of {layer.name}")
            if (bits := plan[layer.name]) < 32:
                names = [str(weight.name) for weight in layer.weights]
                got = pieces(session, inputs, weights=dict(zip(names, self._rounded(layer, bits), strict=True)))
                shares[layer.name] = min(errors_along(self.manifest, budget, got, expected, size)[0].share, _RUINOUS)
        return shares

    def _rounded(self, layer: Layer, bits: int) -> list[np.ndarray]:
        if bits == 16:
            return [array.astype(np.float16).astype(np.float32) for array in layer.arrays]
        if bits == 8 and layer.plain:
            return [round_plainly(array, layer.plain).decoded() for array in layer.arrays]
        return layer.split(self._encode(layer, bits).decoded())

    def _encode_all(self, plan: Plan) -> None:
        layers = [layer for layer in self.layers if plan[layer.name] < (8 if layer.plain else 16)]
        with ThreadPoolExecutor(min(self.threads or os.cpu_count() or 1, _MOST_AT_ONCE)) as pool:
            done = pool.map(self._encode, layers, [plan[layer.name] for layer in layers])
            for layer in layers:
                self.progress(f"Rounding {layer.name} to {plan[layer.name]} bits")
                next(done)

    def _encode(self, layer: Layer, bits: int) -> Encoded | EncodedStack:
        if layer.name not in self._encoded or self._encoded[layer.name].bits != bits:
            moments = self._moments.get(layer.name)
            if layer.is_stack:
                self._encoded[layer.name] = EncodedStack.of(layer.matrix(), bits, moments)
            else:
                self._encoded[layer.name] = encode(layer.matrix(), bits, moments, bool(layer.lookups))
        return self._encoded[layer.name]
