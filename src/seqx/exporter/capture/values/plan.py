"""Which parts of the model's source are rewritten. A trace learns of one, and starts again."""

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, FrameType, FunctionType
from typing import Any, NoReturn

from seqx import calling
from seqx.calling.namespaces import assigned, is_model_code
from seqx.calling.scripts import program
from seqx.exporter.capture.location import Site
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.capture.values.regions import Region, regions_around
from seqx.exporter.capture.values.rewriting import HOOKS, counterpart, recompiled

_NO_SOURCE = (
    "branches on a tensor's value in code whose source seqx cannot read. "
    "Put that code in a file, or write `torch.where(condition, a, b)`"
)


class Retrace(BaseException):
    """The plan has changed. No `except Exception` of the model's catches this."""


class ValuePlan:
    """A branch belongs to the narrowest region around it after which its sides can be merged."""

    def __init__(self, code: list[CodeType]) -> None:
        self.regions: dict[Region, int] = {}
        self._calls: set[Site] = set()
        self._too_narrow: dict[Region, str] = {}  # with the reason
        self._code = {id(part): part for part in code}
        self._swaps: list[tuple[FunctionType, CodeType, CodeType]] = []
        self._serial = 0
        self.whole_rows = False  # a size that is read from a tensor, and is the example's length, must be the length
        self.could_be_whole = False
        self.asks_for_turns = False  # a rewritten `for` statement is starting
        self.reason = ""  # why the latest branch is not in the narrowest region

    def region_here(self) -> Region:
        """The one for a branch that the model is taking now."""
        self.reason = ""
        for frame in _model_frames():
            for region in regions_around(frame):
                if region in self.regions:
                    return region
                if region not in self._too_narrow:
                    self.regions[region] = self._serial = self._serial + 1
                    self._start_again()
                self.reason = self.reason or self._too_narrow[region]
        raise Refusal(self.reason or _NO_SOURCE)

    def take_turns(self, region: Region) -> NoReturn:
        if region in self._too_narrow or region in self.regions:
            raise Refusal(self._too_narrow.get(region) or _NO_SOURCE)
        self.regions[region] = self._serial = self._serial + 1
        self._start_again()

    def widen(self, region: Region, reason: str = "") -> NoReturn:
        self._too_narrow[region] = reason
        del self.regions[region]
        self._start_again()

    def assume_whole_rows(self) -> bool:
        """For a model that fails with such a size free. False if that changes nothing."""
        changes = self.could_be_whole and not self.whole_rows
        self.whole_rows |= changes
        return changes

    def take_call(self, site: Site) -> None:
        """Returns only if that has been tried."""
        if site not in self._calls:
            self._calls.add(site)
            self._start_again()

    def _start_again(self) -> NoReturn:
        running = [frame.f_code for frame in _model_frames()]
        fresh = {id(new) for _, _, new in self._swaps}
        self._code |= {id(code): code for code in running if id(code) not in fresh}
        self._swaps = []
        raise Retrace

    @contextmanager
    def installed(self, hooks: Any) -> Iterator[None]:
        self._swaps = self._swaps or list(self._find_swaps())
        with ExitStack() as stack:
            for function, old, new in self._swaps:
                stack.enter_context(assigned(function.__globals__, HOOKS, hooks))
                stack.callback(setattr, function, "__code__", old)
                function.__code__ = new
            yield

    def _find_swaps(self) -> Iterator[tuple[FunctionType, CodeType, CodeType]]:
        """A function that encloses the changed one is swapped too, since it may make that one anew in each call."""
        sites = {*(region.site for region in self.regions), *self._calls}
        changed: dict[int, CodeType] = {}
        for file in {site.file for site in sites}:
            lines = {site.span.lineno or 0 for site in sites if site.file == file}
            with suppress(SyntaxError):  # its regions then never run, and give way to wider ones
                compiled = recompiled(file, self.regions, self._calls)
                for old in self._code.values():
                    if old.co_filename == file and _reaches(old, lines) and (new := counterpart(old, compiled)):
                        changed[id(old)] = new
        for holder in gc.get_referrers(*map(self._code.get, changed)) if changed else ():
            if type(holder) is FunctionType and id(holder.__code__) in changed:
                yield holder, holder.__code__, changed[id(holder.__code__)]


def _reaches(code: CodeType, lines: set[int]) -> bool:
    last = max(end or 0 for _, end, _, _ in code.co_positions())
    return any(code.co_firstlineno <= line <= last for line in lines)


def _model_frames() -> Iterator[FrameType]:
    """From the innermost out to the model's `forward`. For TorchScript, those of its interpreter stand in."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not calling.call.__code__:
        if is_model_code(frame.f_globals) or frame.f_globals is vars(program):
            yield frame
        frame = frame.f_back
