"""One way to drive seqx and each of its peers."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
import transformers
from llama_peer import Llama
from peer_files import STOCK_LENGTH

from seqx.runtime.stream import Stream

Feed = Callable[[np.ndarray], np.ndarray]  # from ids to the last logits


@dataclass(frozen=True)
class Tool:
    name: str
    prefill: Feed  # from the initial state
    decode: Feed | None  # one more token
    longest: int | None = None  # prompt that is worth timing
    close: Callable[[], object] = lambda: None


def in_seqx(stream: Stream) -> Tool:
    def prefill(ids: np.ndarray) -> np.ndarray:
        stream.reset()
        return stream.feed(ids)

    return Tool("seqx", prefill, stream.feed)


def in_llama(path: Path, threads: int, context: int) -> Tool:
    model = Llama(path, threads, context)

    def prefill(ids: np.ndarray) -> np.ndarray:
        model.reset()
        return model.feed(ids[0].tolist())

    return Tool("llama.cpp", prefill, lambda ids: model.feed(ids[0].tolist()), close=model.close)


def in_genai(folder: Path, threads: int, context: int) -> Tool:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {threads}}}}}}}}}')
    model, generators = genai.Model(config), []
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=context)

    def feed(ids: np.ndarray) -> np.ndarray:
        generators[0].append_tokens(ids[0].astype(np.int32))
        return generators[0].get_logits()

    def prefill(ids: np.ndarray) -> np.ndarray:
        generators[:] = [genai.Generator(model, parameters)]
        return feed(ids)

    return Tool("onnxruntime-genai", prefill, feed, close=generators.clear)


def in_transformers(folder: Path) -> Tool:
    model, caches = transformers.AutoModelForCausalLM.from_pretrained(folder).eval(), [None]

    @torch.inference_mode()
    def feed(ids: np.ndarray, cache: object = None) -> np.ndarray:
        result = model(torch.from_numpy(ids), cache_params=cache, use_cache=True, logits_to_keep=1)
        caches[0] = result.cache_params
        return result.logits.numpy()

    return Tool("transformers", feed, lambda ids: feed(ids, caches[0]))


def stock_session(path: Path, threads: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def in_stock_export(path: Path, threads: int) -> Tool:
    """It has no state, so it cannot decode."""
    session = stock_session(path, threads)
    return Tool("torch.onnx.export", lambda ids: session.run(None, {"input_ids": ids})[0], None, STOCK_LENGTH)


def in_mobius(path: Path, threads: int, one_step: bool) -> Tool:
    session = stock_session(path, threads)
    initial = {value.name: np.zeros([1, *value.shape[1:]], np.float32) for value in session.get_inputs()[1:]}
    state = dict(initial)

    def feed(ids: np.ndarray) -> np.ndarray:
        logits, *present = session.run(None, {"input_ids": ids, **state})
        state.update(zip(initial, present, strict=True))
        return logits[:, -1]

    def prefill(ids: np.ndarray) -> np.ndarray:
        state.update(initial)
        return [feed(part) for part in np.split(ids, ids.size if one_step else 1, axis=1)][-1]

    # Step by step, a short prompt gives the same rate as a long one.
    return Tool("mobius", prefill, feed, STOCK_LENGTH if one_step else None)
