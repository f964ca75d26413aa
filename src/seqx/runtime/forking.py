"""Tells objects that the process has forked. The child has their locks and thread pools, but not their threads."""

import ctypes
import os
import threading
from typing import Protocol
from weakref import WeakSet


class Inheritable(Protocol):
    def after_fork(self, alone: bool) -> None:
        """Runs in the child. Unless the thread that forked was `alone`, another may have held any lock."""


_watching: WeakSet[Inheritable] = WeakSet()
watch_forks = _watching.add
_alone = True


def never_free(value: object) -> None:
    """Not even as the interpreter exits, when a list of such values would be cleared."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _before() -> None:
    global _alone
    _alone = threading.active_count() == 1


def _in_child() -> None:
    for watcher in list(_watching):
        watcher.after_fork(_alone)


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_before, after_in_child=_in_child)
