"""Functions that cannot be captured as written, or that hide a fused op, and what is traced in their place.

A name or a signature only nominates a function. It is replaced if `equivalence` finds that it computes the same.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from seqx.exporter.capture import meanings
from seqx.exporter.capture.encoders import without_shortcuts
from seqx.exporter.capture.ledger import Ledger
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.graph import build, recurrent
from seqx.exporter.graph.axes import stack
from seqx.exporter.graph.dims import BATCH
from seqx.models import geometric
from seqx.parity import adjustments
from seqx.parity.namespaces import Namespace, model_namespaces, swapped

_ATTEND, _WEIGH = geometric.attend, geometric.weigh


class Substitutes:
    """Finds and judges the candidates. Afterwards, `notes` and `adjustments` cover those that the model called."""

    def __init__(self, code: list[tuple[CodeType, Namespace]]) -> None:
        self._namespaces = model_namespaces(code)
        self.notes: dict[str, None] = {}
        self.adjustments: dict[str, None] = {}
        self._loops: list[tuple[Any, Any]] = []
        self._weightings: list[tuple[FunctionType, str, int]] = []
        self._by_row: list[tuple[FunctionType, str]] = []
        ran = {(id(part), id(namespace)) for part, namespace in code if namespace is not vars(geometric)}
        for namespace in self._namespaces:
            for name, function in list(namespace.items()):
                if name in ("pscan", "mamba2_chunk_scan") and callable(function):
                    self._consider_loop(name, function)
                elif type(function) is FunctionType and (id(function.__code__), id(namespace)) in ran:
                    self._consider_geometric(name, function)

    def _consider_loop(self, name: str, function: Any) -> None:
        if any(function is known for known, _ in self._loops):
            return
        if name == "pscan":
            plain: Any = meanings.is_a_linear_scan(function, self._namespaces) and meanings.linear_scan
        else:
            plain = meanings.CHUNK_SCAN.is_computed_by(function, self._namespaces) and meanings.chunk_scan
        if plain:
            self._loops.append((function, partial(self._as_loop, name, function, plain)))

    def _consider_geometric(self, name: str, function: FunctionType) -> None:
        parameters = inspect.signature(function).parameters
        if "geometric" in name and "seq_start" in parameters:
            self._by_row.append((function, name))
        elif list(parameters)[1:] == ["normalize"]:
            for order in range(len(geometric.ORDERS)):
                meaning = meanings.weighting(order, bool(parameters["normalize"].default))
                if meaning.is_computed_by(function, self._namespaces):
                    self._weightings.append((function, name, order))
                    return

    @contextmanager
    def installed(self, model: torch.nn.Module, ledger: Ledger, tracer: Tracer | None = None) -> Iterator[None]:
        """With no tracer, for a real run that the ledger can compare with a capture."""
        attend = ledger.as_one("attend", partial(_attend, tracer) if tracer else _ATTEND)
        weigh = ledger.as_one("weigh", partial(_weigh, tracer) if tracer else _WEIGH)
        swaps = [(_ATTEND, attend), (_WEIGH, weigh), *self._loops]
        swaps += [(old, self._as_weighting(old, name, order, weigh)) for old, name, order in self._weightings]
        for function, name in self._by_row:
            by_row = partial(_row_by_row, tracer, name, function) if tracer else adjustments.run_rows_alone(function)
            swaps.append((function, partial(self._with_rows_alone, name, function, by_row)))
        with ExitStack() as stack:
            stack.enter_context(without_shortcuts(model))
            for old, new in swaps:
                stack.enter_context(swapped(model, self._namespaces, old, new))
            yield

    def _as_loop(self, name: str, function: Any, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not meanings.were_probed(plain, args, kwargs):
            return function(*args, **kwargs)
        self.notes[f"`{name}` is exported as the plain recurrence that it computes."] = None
        return plain(*args, **kwargs)

    def _as_weighting(self, function: FunctionType, name: str, order: int, weigh: Any) -> Callable[..., Tensor]:
        def replacement(*args: Any, **kwargs: Any) -> Tensor:
            self.adjustments[f"{adjustments.EMPTY_ROWS}:{name}"] = None
            note = f"A query with every key masked gives zeros; `{name}` is checked with such rows zeroed."
            self.notes[note] = None
            call = inspect.signature(function).bind(*args, **kwargs)
            call.apply_defaults()
            logits, normalize = call.arguments.values()
            return weigh(logits, order, bool(normalize))

        return replacement

    def _with_rows_alone(self, name: str, function: FunctionType, by_row: Any, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("seq_start") is None:
            return function(*args, **kwargs)
        self.adjustments[f"{adjustments.ROWS_ALONE}:{name}"] = None
        self.notes[f"`seq_start` applies to each batch row; `{name}` is checked on rows run alone."] = None
        return by_row(*args, **kwargs)


def _weigh(tracer: Tracer, logits: Tensor, order: int, normalize: bool) -> Tensor:
    with tracer.building("geometric weighting"):
        return tracer.wrap(recurrent.geometric_weights(tracer.read(logits), order, bool(normalize)))


def _attend(tracer: Tracer, *args: Any, **kwargs: Any) -> Tensor:
    named = inspect.signature(_ATTEND).bind(*args, **kwargs).arguments
    tensors = [named.pop(name) for name in ("q", "k", "v", "start", "offset", "bias")]
    attributes = {name: float(value) if name == "scale" else int(bool(value)) for name, value in named.items()}
    with tracer.building("geometric attention"):
        nodes = [tracer.read(tensor) for tensor in tensors]
        return tracer.wrap(recurrent.fused(nodes, "GeometricAttention", attributes | {"order": named["order"]}))


def _row_by_row(tracer: Tracer, name: str, function: FunctionType, *args: Any, **kwargs: Any) -> Tensor:
    """Trace the function on one row, then give what it did to every row."""
    rows = {}

    def one_row(value: Any) -> Any:
        if not isinstance(value, Tensor) or (node := tracer.read(value)).shape[:1] != (BATCH,):
            return value
        row = build.variable((1, *node.shape[1:]), node.dtype)
        rows[row] = build.unsqueeze(node, 1)
        return tracer.ledger.copied(value, tracer.wrap(row, tracer.real(value)[:1]))

    with tracer.building(name):
        args, kwargs = tuple(map(one_row, args)), {key: one_row(value) for key, value in kwargs.items()}
    result = function(*args, **kwargs)
    if not rows:  # the batch is fixed at 1
        return result
    with tracer.building(name):
        stacked = stack([tracer.read(result)], rows, BATCH)
        if stacked is None:
            raise Refusal(f"calls `{name}` with `seq_start`, and seqx cannot run it row by row")
        return tracer.ledger.copied(result, tracer.wrap(build.squeeze(stacked[0], 1)))
