"""Offers the model's functions to `seqx.idioms.replacements`, and swaps in what `equivalence` finds to be the same."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from seqx.calling.namespaces import Namespace, model_namespaces, swapped
from seqx.errors import ExportError
from seqx.exporter.capture.chunks import search
from seqx.exporter.capture.equivalence import Proof, proof_for
from seqx.exporter.capture.geometric_nodes import attend_node, row_by_row, weigh_node
from seqx.exporter.capture.ledger import Ledger
from seqx.exporter.capture.packing.functions import keeping_padding, packs
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.capture.vmap import following_vmap
from seqx.exporter.example import Example
from seqx.idioms import corrections, replacements
from seqx.idioms.encoders import without_shortcuts
from seqx.idioms.replacements import recurrences
from seqx.idioms.replacements.entry import Candidate, Replacement
from seqx.models import geometric

_ATTEND, _WEIGH = geometric.attend, geometric.weigh


@dataclass(frozen=True)
class _Accepted:
    candidate: Candidate
    replacement: Replacement
    proof: Proof | None


class Substitutes:
    """Finds and judges the candidates. Afterwards, `notes` and `adjustments` cover those that the model called."""

    def __init__(self, code: list[tuple[CodeType, Namespace]], model: torch.nn.Module, example: Example) -> None:
        self._namespaces, self._packs = model_namespaces(code), packs(code)
        self.notes: dict[str, None] = {}
        self.adjustments: dict[str, None] = {}
        self._accepted: dict[int, _Accepted] = {}  # by the function's id, since it may have several names
        for candidate in _candidates(code):
            if id(candidate.function) not in self._accepted and (accepted := self._judge(candidate)):
                self._accepted[id(candidate.function)] = accepted
        self.plain_namespaces = [
            found.replacement.plain.__globals__ for found in self._accepted.values() if found.proof
        ]
        self._stepwise = search.stepwise_forms(model, example, self._namespaces)
        self.plain_namespaces += recurrences.NAMESPACES if self._stepwise else ()
        self._refusal: ExportError | None = None
        self._failed_within = False

    def withdraw(self, refusal: ExportError) -> None:
        """Prepares to trace as written what was run with chunks of one step. If there is none left, the refusal stands.

        One that arose elsewhere is kept, since the chunks as written would fail first and hide it.
        """
        kept = [form for form in self._stepwise if not form.is_own_code]
        if len(kept) == len(self._stepwise):
            raise self._refusal or refusal
        self._stepwise, self._refusal = kept, None if self._failed_within else refusal
        self.notes.clear()
        self.adjustments.clear()

    def _judge(self, candidate: Candidate) -> _Accepted | None:
        for entry in replacements.ENTRIES:
            for replacement in entry(candidate):
                if replacement.meaning is None:
                    return _Accepted(candidate, replacement, None)
                if proof := proof_for(replacement.meaning, candidate.function, self._namespaces):
                    return _Accepted(candidate, replacement, proof)
        return None

    @contextmanager
    def installed(self, model: torch.nn.Module, ledger: Ledger, tracer: Tracer | None = None) -> Iterator[None]:
        """With no tracer, for a real run that the ledger can compare with a capture."""
        swaps: list[tuple[Any, Callable[..., Any]]] = [
            (_ATTEND, ledger.as_one("attend", partial(attend_node, tracer) if tracer else _ATTEND)),
            (_WEIGH, ledger.as_one("weigh", partial(weigh_node, tracer) if tracer else _WEIGH)),
            *((found.candidate.function, partial(self._call, found, tracer)) for found in self._accepted.values()),
        ]
        with ExitStack() as stack:
            stack.enter_context(without_shortcuts(model))
            stack.enter_context(following_vmap(ledger, tracer))
            if self._packs:
                stack.enter_context(keeping_padding(model, self._namespaces, ledger, tracer))
            for old, new in swaps:
                stack.enter_context(swapped(model, [*self._namespaces, *self.plain_namespaces], old, new))
            stack.enter_context(search.installed(self._stepwise, self._step_by_step))
            yield

    def _step_by_step(self, form: search.Stepwise, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.notes[form.note] = None
        self.adjustments |= dict.fromkeys(form.adjustments)
        self._failed_within = True
        result = form.plain(args, kwargs)
        self._failed_within = False
        return result

    def _call(self, accepted: _Accepted, tracer: Tracer | None, /, *args: Any, **kwargs: Any) -> Any:
        (name, function, _), replacement, proof = accepted.candidate, accepted.replacement, accepted.proof
        if not replacement.takes(args, kwargs) or (proof and not _covers(proof, tracer, args, kwargs)):
            return function(*args, **kwargs)
        self.notes[replacement.note.format(name=name)] = None
        if replacement.correction:
            self.adjustments[f"{replacement.correction}:{name}"] = None
        if tracer and replacement.correction == corrections.ROWS_ALONE:  # a loop over the rows would fix the batch
            return row_by_row(tracer, name, function, *args, **kwargs)
        return replacement.plain(*args, **kwargs)


def _candidates(code: list[tuple[CodeType, Namespace]]) -> Iterator[Candidate]:
    entered = {(id(part), id(namespace)) for part, namespace in code}
    for namespace in model_namespaces(code):
        for name, value in list(namespace.items()):
            if callable(value):
                ran = type(value) is FunctionType and (id(value.__code__), id(namespace)) in entered
                yield Candidate(name, value, ran)


def _covers(proof: Proof, tracer: Tracer | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return proof.covers(*(tree_map(tracer.real, (args, kwargs)) if tracer else (args, kwargs)))
