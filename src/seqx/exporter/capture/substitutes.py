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
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from seqx.calling.namespaces import Namespace, model_namespaces, swapped
from seqx.exporter.capture import meanings
from seqx.exporter.capture.equivalence import Proof
from seqx.exporter.capture.geometric_nodes import _attend, _row_by_row, _weigh
from seqx.exporter.capture.ledger import Ledger
from seqx.exporter.capture.tracer import Tracer
from seqx.idioms import corrections
from seqx.idioms.encoders import without_shortcuts
from seqx.models import geometric

_ATTEND, _WEIGH = geometric.attend, geometric.weigh
_LOOPS: dict[str, tuple[Callable[..., Proof | None], Any]] = {
    "pscan": (meanings.linear_scan_proof, meanings.linear_scan),
    "mamba2_chunk_scan": (meanings.CHUNK_SCAN.proof_for, meanings.chunk_scan),
}


class Substitutes:
    """Finds and judges the candidates. Afterwards, `notes` and `adjustments` cover those that the model called."""

    def __init__(self, code: list[tuple[CodeType, Namespace]]) -> None:
        self._namespaces = model_namespaces(code)
        self.notes: dict[str, None] = {}
        self.adjustments: dict[str, None] = {}
        self._loops: list[tuple[Proof, str, Any]] = []
        self._weightings: list[tuple[Proof, str, int]] = []
        self._by_row: list[tuple[FunctionType, str]] = []
        ran = {(id(part), id(namespace)) for part, namespace in code if namespace is not vars(geometric)}
        for namespace in self._namespaces:
            for name, function in list(namespace.items()):
                if name in _LOOPS and callable(function):
                    self._consider_loop(name, function)
                elif type(function) is FunctionType and (id(function.__code__), id(namespace)) in ran:
                    self._consider_geometric(name, function)

    def _consider_loop(self, name: str, function: Any) -> None:
        prove, plain = _LOOPS[name]
        if all(function is not known.function for known, _, _ in self._loops):
            self._loops += [(proof, name, plain) for proof in [prove(function, self._namespaces)] if proof]

    def _consider_geometric(self, name: str, function: FunctionType) -> None:
        parameters = inspect.signature(function).parameters
        if "geometric" in name and "seq_start" in parameters:
            self._by_row.append((function, name))
        elif list(parameters)[1:] == ["normalize"]:
            for order in range(len(geometric.ORDERS)):
                meaning = meanings.weighting(order, bool(parameters["normalize"].default))
                if proof := meaning.proof_for(function, self._namespaces):
                    self._weightings.append((proof, name, order))
                    return

    @contextmanager
    def installed(self, model: torch.nn.Module, ledger: Ledger, tracer: Tracer | None = None) -> Iterator[None]:
        """With no tracer, for a real run that the ledger can compare with a capture."""
        attend = ledger.as_one("attend", partial(_attend, tracer) if tracer else _ATTEND)
        weigh = ledger.as_one("weigh", partial(_weigh, tracer) if tracer else _WEIGH)
        swaps = [(_ATTEND, attend), (_WEIGH, weigh)]
        replacements = [(proof, partial(self._as_loop, name, proof, plain)) for proof, name, plain in self._loops]
        replacements += [
            (proof, self._as_weighting(proof, name, code, weigh)) for proof, name, code in self._weightings
        ]
        swaps += [(proof.function, partial(_where_proved, proof, new, tracer)) for proof, new in replacements]
        for function, name in self._by_row:
            by_row = partial(_row_by_row, tracer, name, function) if tracer else corrections.run_rows_alone(function)
            swaps.append((function, partial(self._with_rows_alone, name, function, by_row)))
        with ExitStack() as stack:
            stack.enter_context(without_shortcuts(model))
            for old, new in swaps:
                stack.enter_context(swapped(model, self._namespaces, old, new))
            yield

    def _as_loop(self, name: str, proof: Proof, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not meanings.were_probed(plain, args, kwargs):
            return proof.function(*args, **kwargs)
        self.notes[f"`{name}` is exported as the plain recurrence that it computes."] = None
        return plain(*args, **kwargs)

    def _as_weighting(self, proof: Proof, name: str, order: int, weigh: Any) -> Callable[..., Tensor]:
        def replacement(*args: Any, **kwargs: Any) -> Tensor:
            self.adjustments[f"{corrections.EMPTY_ROWS}:{name}"] = None
            note = f"A query with every key masked gives zeros; `{name}` is checked with such rows zeroed."
            self.notes[note] = None
            call = inspect.signature(proof.function).bind(*args, **kwargs)
            call.apply_defaults()
            logits, normalize = call.arguments.values()
            return weigh(logits, order, bool(normalize))

        return replacement

    def _with_rows_alone(self, name: str, function: FunctionType, by_row: Any, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("seq_start") is None:
            return function(*args, **kwargs)
        self.adjustments[f"{corrections.ROWS_ALONE}:{name}"] = None
        self.notes[f"`seq_start` applies to each batch row; `{name}` is checked on rows run alone."] = None
        return by_row(*args, **kwargs)


def _where_proved(proof: Proof, new: Callable[..., Any], tracer: Tracer | None, /, *args: Any, **kwargs: Any) -> Any:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        real = tree_map(tracer.real, (args, kwargs)) if tracer else (args, kwargs)
        covered = proof.covers(*real)
    return (new if covered else proof.function)(*args, **kwargs)
