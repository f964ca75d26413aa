"""Corrections to an original whose code contradicts its documented meaning, or leaves a choice open.

A manifest lists them as "KIND:FUNCTION". The function is looked up among those that the model runs, never imported.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from seqx.calling.namespaces import Namespace, swapped
from seqx.idioms.whole_chunks import WHOLE_CHUNKS, in_whole_chunks

EMPTY_ROWS, ROWS_ALONE = "empty-rows", "rows-alone"
FIRST_OF_TIES = "first-of-ties:sort"
EPSILON = 1e-10  # the usual guard of a logarithm, which seqx's weighting has no need of


def zero_empty_rows(weigh: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A query with every key masked gets no weights, where an epsilon in a logarithm would spread them evenly."""

    def adjusted(logits: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        weights = weigh(logits, *args, **kwargs)
        visible = ~logits.isneginf() & (weights != 0)
        return weights * visible.any(-1, keepdim=True)

    return adjusted


def leaves_out_epsilon(adjustments: Iterable[str]) -> bool:
    """Whether a file has seqx's weighting where its original has its own."""
    return any(adjustment.startswith(EMPTY_ROWS) for adjustment in adjustments)


def gives_seq_start(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return kwargs.get("seq_start") is not None


def run_rows_alone(attend: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`seq_start` applies to batch rows, even if the function broadcasts it over heads."""

    def adjusted(*args: Any, **kwargs: Any) -> torch.Tensor:
        def run(row: int) -> torch.Tensor:
            def pick(value: Any) -> Any:
                return value[row : row + 1] if isinstance(value, torch.Tensor) else value

            return attend(*map(pick, args), **{name: pick(value) for name, value in kwargs.items()})

        if not gives_seq_start(args, kwargs):
            return attend(*args, **kwargs)
        return torch.cat([run(row) for row in range(len(kwargs["seq_start"]))])

    return adjusted


def _stable_sort(x: torch.Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return tuple(x.sort(stable=True, dim=dim, descending=descending))


def _stable_topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(part.narrow(dim, 0, k).contiguous() if x.dim() else part for part in _stable_sort(x, dim, largest))


def _stable_kthvalue(x: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    parts = (part.narrow(dim, k - 1, 1).contiguous() if x.dim() else part for part in _stable_sort(x, dim))
    return tuple(part if keepdim else part.squeeze(dim) for part in parts)


# PyTorch does not say in which order these take equal values. A file keeps the order that they had.
SETTLED: dict[str, Callable[..., Any]] = {
    "sort": _stable_sort,
    "argsort": lambda *args, **options: _stable_sort(*args, **options)[1],
    "topk": _stable_topk,
    "kthvalue": _stable_kthvalue,
}


def settled(func: Any) -> Any:
    return func if func._schema.is_mutable else SETTLED.get(func.overloadpacket.__name__, func)


class _SettlingTies(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return settled(func)(*args, **(kwargs or {}))


_WRAPPERS = {EMPTY_ROWS: zero_empty_rows, ROWS_ALONE: run_rows_alone}


@contextmanager
def adjusted(model: torch.nn.Module, namespaces: list[Namespace], adjustments: Iterable[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for adjustment in adjustments:
            if adjustment == FIRST_OF_TIES:
                stack.enter_context(_SettlingTies())
                continue
            kind, _, name = adjustment.partition(":")
            if kind == WHOLE_CHUNKS:
                stack.enter_context(in_whole_chunks(model, namespaces, name))
                continue
            defined = [space[name] for space in namespaces if getattr(space.get(name), "__globals__", None) is space]
            for function in defined:
                stack.enter_context(swapped(model, namespaces, function, _WRAPPERS[kind](function)))
        yield
