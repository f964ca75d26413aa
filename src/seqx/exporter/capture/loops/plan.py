"""Chooses how to capture the loops that can be captured in more than one way, by trying the better way first."""

from collections.abc import Callable, Sized
from contextlib import suppress
from typing import TypeVar

from seqx.errors import ExportError
from seqx.exporter.capture.location import Site, user_site
from seqx.exporter.capture.sizes import Tied
from seqx.exporter.capture.unrolling import Unrolled

_Trace = TypeVar("_Trace")


class LoopPlan:
    """A loop with a fixed count is lifted, or else unrolled. A list of steps is used as it is, or else stacked."""

    def __init__(self) -> None:
        self._unrolled: set[Site] = set()
        self._unrolls_all = self._stacks = False
        self._lifted: list[Site] = []  # in the latest trace, in order
        self._refusal: ExportError | None = None  # that made it unroll them all
        self._ever_lifted = self._could_stack = False

    def lifts_here(self) -> bool:
        """Asked where the model makes a sequence with a fixed count."""
        if self._unrolls_all or (site := user_site()) in self._unrolled:
            return False
        self._lifted.append(site)
        return True

    def stacks_lists(self) -> bool:
        """Asked where the model uses a list of steps in a way that a tensor of them could serve."""
        self._could_stack = True
        return self._stacks

    def unroll_all(self) -> bool:
        """False if that changes nothing."""
        changes, self._unrolls_all = self._ever_lifted and not self._unrolls_all, True
        return changes

    def unroll_after(self, refusal: ExportError) -> bool:
        """Whether it is worth another try with every loop unrolled. No loop ties a size."""
        if isinstance(refusal, Tied) or not self.unroll_all():
            return False
        self._refusal = refusal
        return True

    def best(self, trace: Callable[[], _Trace], doubts: Callable[[_Trace], Sized]) -> _Trace:
        """Traces until it succeeds, and keeps the choices that did.

        A refusal is that of the plainest way. If that is too large, it also says why the way before failed.
        """
        before, refusal = set(self._unrolled), self._refusal
        while True:
            try:
                found = self._with_fewest_doubts(trace, doubts)
            except ExportError as error:
                if isinstance(error, Unrolled) and refusal:
                    self._unrolled = before
                    raise Unrolled(f"{refusal}\n{error}") from None
                if not self._lifted:
                    self._unrolled = before
                    raise
                refusal = error
                named = [site for site in self._lifted if f"{site} " in str(error)]
                self._unrolled.add((named or self._lifted)[-1])
            else:
                self._ever_lifted |= bool(self._lifted)
                return found

    def _with_fewest_doubts(self, trace: Callable[[], _Trace], doubts: Callable[[_Trace], Sized]) -> _Trace:
        self._lifted, self._could_stack = [], False
        try:
            found = trace()
        except ExportError:
            if stacked := self._stacked(trace, lambda _: True):
                return stacked
            raise
        return (doubts(found) and self._stacked(trace, lambda other: len(doubts(other)) < len(doubts(found)))) or found

    def _stacked(self, trace: Callable[[], _Trace], is_better: Callable[[_Trace], bool]) -> _Trace | None:
        if self._stacks or not self._could_stack:
            return None
        self._stacks = True
        with suppress(ExportError):
            if is_better(found := trace()):
                return found
        self._stacks = False
        return None
