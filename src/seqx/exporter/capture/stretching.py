"""Finds a list of a loop's outputs that is cut to a count, as in `outputs[-720:]`.

Python gives no notice of a slice, and so long a one leaves the few recorded steps whole. So the model is traced again,
and each such list is given many copies of a middle step. They must all arrive where the list is joined.
"""

import gc
import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from seqx.exporter.capture.tensors import Traced
from seqx.exporter.capture.tracer import Tracer

COPIES = 1 << 16
_FEW = 32  # so many of one tensor may be the model's own; the check finds so short a cut
_MOST_CALLS = 2000  # different ones, on copies; more means that the model makes something new for each


class Inconclusive(Exception):
    """Going on would mean tracing every copy."""


class Stretcher(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        self.found_a_cut = False
        self._lists: list[tuple[list[Any], int]] = []
        self._copied: dict[int, Any] = {}  # by id: tensors that stand for many steps
        self._results: dict[tuple[Any, ...], tuple[Any, Any]] = {}

    def stretch(self, lists: Sequence[list[Any]]) -> None:
        for items in lists:
            place = len(items) - 2
            self._note(items[place])
            items[place:place] = [items[place]] * COPIES
            self._lists.append((items, place))

    def restore(self) -> None:
        """The model may keep a list."""
        for items, place in self._lists:
            del items[place : place + COPIES]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = [leaf for arg in (*args, *kwargs.values()) for leaf in (arg if type(arg) in (list, tuple) else [arg])]
        if len(leaves) > _FEW:
            return func(*map(self._shrunk, args), **{key: self._shrunk(value) for key, value in kwargs.items()})
        if self._tracer.loop or not any(id(leaf) in self._copied for leaf in leaves):
            return func(*args, **kwargs)
        # Work on each step of a list is done once for all the copies, whose results are then copies too.
        key = (func, *(id(leaf) if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves))
        if key not in self._results:
            if len(self._results) == _MOST_CALLS * len(self._lists):
                raise Inconclusive
            self._results[key] = func(*args, **kwargs), leaves  # kept, so that their ids stay theirs
            self._note(self._results[key][0])
        return self._results[key][0]

    def _note(self, copy: Any) -> None:
        self._copied.update((id(leaf), leaf) for leaf in tree_leaves(copy) if isinstance(leaf, Traced))

    def _shrunk(self, items: Any) -> Any:
        if type(items) not in (list, tuple):
            return items
        kept = []
        for key, group in itertools.groupby(items, id):
            run = list(group)
            if key in self._copied and _FEW < len(run) <= COPIES:
                self.found_a_cut = True
                self._tracer.refuse("joins only some steps of a loop. Stack them all, then slice the tensor")
            kept += run[COPIES:] if len(run) > COPIES else run
        if len(kept) > COPIES:
            raise Inconclusive
        return type(items)(kept)


def lists_ending_in(values: Sequence[Any], steps: int) -> list[list[Any]]:
    """The lists with an item for each step, whose last is or holds one of the values. A comprehension's has no name."""
    holders = gc.get_referrers(*values)
    groups = [holder for holder in holders if isinstance(holder, tuple | dict)]
    ends = {*map(id, values), *map(id, groups)}
    found = {id(holder): holder for holder in (*holders, *gc.get_referrers(*groups)) if type(holder) is list}
    # Not our own two lists: they may hold a tuple that is still being built, and reading that would crash Python.
    lists = [items for items in found.values() if items is not holders and items is not groups]
    return [items for items in lists if steps - 1 <= len(items) <= steps and id(items[-1]) in ends]
