"""Runs the passes where they can be watched: each result goes to the debug log, and the tests verify it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from seqx.exporter.ir.printer import show
from seqx.exporter.ir.rewrite import Graph

Watcher = Callable[[str, Graph], None]

_log = logging.getLogger(__name__)
_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("watchers", default=())


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    """It gets the name of each pass, and the graph that the pass gave."""
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


def run(step: Callable[..., Graph], graph: Graph, *options: Any) -> Graph:
    graph = step(graph, *options)
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("After %s:\n%s\n", step.__name__, show(graph))
    for watcher in _watchers.get():
        watcher(step.__name__, graph)
    return graph


def run_all(graph: Graph, *steps: Callable[[Graph], Graph]) -> Graph:
    for step in steps:
        graph = run(step, graph)
    return graph
