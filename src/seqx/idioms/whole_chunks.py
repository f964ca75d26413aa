"""Lets the check call a chunked scan at lengths that it rejects, by padding the sequence to whole chunks.

The scan was shown to be causal, so the padding cannot reach the steps that are kept.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten

from seqx.calling.holders import held_functions
from seqx.calling.namespaces import Namespace

WHOLE_CHUNKS = "whole-chunks"

Padding = list[tuple[int, int, float]]  # for each sequence among the flat arguments: its place, time axis and filler
Cutting = list[tuple[int, int]]  # for each among the results: its place and time axis


def adjustment(name: str, chunk: int, padding: Padding, cutting: Cutting) -> str:
    return f"{WHOLE_CHUNKS}:{json.dumps([name, chunk, padding, cutting])}"


@contextmanager
def in_whole_chunks(model: torch.nn.Module, namespaces: list[Namespace], text: str) -> Iterator[None]:
    name, *how = json.loads(text)
    with ExitStack() as stack:
        for held in held_functions(model, namespaces, lambda code: code.co_qualname == name):
            stack.enter_context(held.calling(partial(_call, held.function, *how)))
        yield


def _call(
    function: Callable[..., Any], chunk: int, padding: Padding, cutting: Cutting, /, *args: Any, **kwargs: Any
) -> Any:
    values, spec = tree_flatten((args, kwargs))
    try:
        return function(*args, **kwargs)
    except Exception:  # each rejects a length in its own way
        if not all(place < len(values) and torch.is_tensor(values[place]) for place, _, _ in padding):
            raise
    length = values[padding[0][0]].shape[padding[0][1]]
    for place, axis, filler in padding:
        later_axes = values[place].dim() - axis - 1
        values[place] = F.pad(values[place], [0, 0] * later_axes + [0, -length % chunk], value=filler)
    args, kwargs = spec.unflatten(values)
    results, spec = tree_flatten(function(*args, **kwargs))
    for place, axis in cutting:
        results[place] = results[place].narrow(axis, 0, length).contiguous()
    return spec.unflatten(results)
