"""`[None] * length`, which the model fills from the front. It is captured as a list that is appended to.

Until it is full, any other use is refused. Code in C sees only the filled items, but it could do nothing with a None.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, NoReturn
from unittest.mock import patch

import torch

from seqx.calling.namespaces import is_model_code
from seqx.exporter.capture.location import user_line
from seqx.exporter.capture.loops.step_index import Step
from seqx.exporter.capture.loops.step_lists import WATCHED, Missing, set_type
from seqx.exporter.capture.loops.steps import LoopRunner
from seqx.exporter.ir.dims import TIME, Dim, is_static, mentions


@contextmanager
def reserving_lists(runner: LoopRunner) -> Iterator[None]:
    """Python asks a size for its product with a list before it asks for its value."""
    sizes = runner.tracer.sizes

    def reserving(plainly: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def multiply(size: Any, other: Any) -> Any:
            is_blank = type(other) is list and len(other) == 1 and other[0] is None
            is_ours = is_blank and size.node.shape_env is sizes.env and is_model_code(sys._getframe(1).f_globals)
            if not is_ours or not mentions(count := sizes.formula(size), TIME):
                return plainly(size, other)
            items: list[Any] = []
            set_type(items, _Reserved)
            _Reserved.counts[id(items)] = count, user_line()
            return runner.lists.watch(items, Missing())

        return multiply

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(_Reserved, create=True, runner=runner, counts={}))
        for name in ("__mul__", "__rmul__"):
            stack.enter_context(patch.object(torch.SymInt, name, reserving(getattr(torch.SymInt, name))))
        yield


class _Reserved(WATCHED[list]):  # type: ignore[misc, valid-type]
    __slots__ = ()
    runner: ClassVar[LoopRunner]
    counts: ClassVar[dict[int, tuple[Dim, str]]]  # by id: its true length, and the line that made it

    def __setitem__(self, key: Any, value: Any) -> None:
        place, filled = self._place(key), list.__len__(self)
        if place == filled:
            list.append(self, value)
        elif place == filled - 1 >= 0:
            list.__setitem__(self, place, value)
        else:
            self._as_full()[key] = value

    def __getitem__(self, key: Any) -> Any:
        place = self._place(key)
        if place is not None and 0 <= place < list.__len__(self):
            return list.__getitem__(self, place)
        return self._as_full()[key]

    def _place(self, key: Any) -> int | None:
        """Among the recorded items, for a number before the loop that fills it and for a step within that loop."""
        loop, filling = self.runner.tracer.loop, self.lists.missing(self).per_step
        if loop is None:
            return key if type(key) is int and not filling else None
        is_step = isinstance(key, Step) and key.loop is loop and key.sign == 1 and is_static(key.offset)
        return key.offset + len(loop.steps) if is_step and filling.keys() <= {loop} else None

    def _as_full(self) -> Any:
        filling, (count, line) = self.lists.missing(self).per_step, self.counts[id(self)]
        if not filling or not all(loop.finished for loop in filling):
            self._refuse(line)
        set_type(self, WATCHED[list])
        if _Reserved.runner.tracer.sizes.formula(_Reserved.runner.length_of(self)) != count:
            _Reserved._refuse(line)
        return self

    @classmethod
    def _refuse(cls, line: str) -> NoReturn:
        cls.runner.tracer.refuse(
            f"uses the list of Nones from {line} out of order, or before it is full. "
            "Start with an empty list, and append to it"
        )


def _once_full(name: str) -> property:
    """No function may stand between the method and its caller, since some look at the caller's frame."""
    return property(lambda self: getattr(self._as_full(), name))


_KEPT = {"__getitem__", "__setitem__", "__class_getitem__", "__sizeof__", "__getattribute__", "__repr__"}
_KEPT |= {"__new__", "__init__", "__doc__", "__hash__"}
for _name in {*vars(list), "recorded", "__bool__", "__radd__", "__copy__"} - _KEPT:
    setattr(_Reserved, _name, _once_full(_name))
