"""Finds the stretches of source that could hold a branch, from the narrowest to the widest."""

import ast
import dis
import linecache
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from types import FrameType
from typing import Literal, NamedTuple

from seqx.exporter.capture.location import Site, instruction, lies_within

LOOPS = (ast.For, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class Region(NamedTuple):
    """An expression, a statement, a statement with the rest of its block, or one turn of a `for` loop."""

    site: Site
    kind: Literal["expression", "statement", "rest", "turn"]


def source_of(file: str) -> str:
    return "".join(linecache.getlines(file))


def span(node: ast.AST) -> dis.Positions:
    return dis.Positions(*(getattr(node, name, None) for name in dis.Positions._fields))


def running_nodes(frame: FrameType) -> list[ast.AST]:
    """The syntax that the frame is running and all that encloses it, from the inside out. Empty with no source."""
    place = instruction(frame).positions

    def descend(node: ast.AST) -> list[ast.AST]:
        for child in ast.iter_child_nodes(node):
            has_span = hasattr(child, "lineno")
            if (not has_span or lies_within(place, span(child))) and ((found := descend(child)) or has_span):
                return [*found, child]
        return []

    return descend(_parsed(source_of(frame.f_code.co_filename)))


@lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.Module([], [])


def regions_around(frame: FrameType) -> Iterator[Region]:
    nodes = running_nodes(frame)
    for node, parent in pairwise(nodes):
        site = Site(frame.f_code.co_filename, span(node))
        is_body = isinstance(parent, ast.Lambda) and parent.body is node
        if is_body or getattr(parent, "elt", None) is node:
            yield Region(site, "expression")
        elif isinstance(node, ast.stmt):
            if can_repeat([node], ends_a_step=False):
                yield Region(site, "statement")
            block = parent.body if isinstance(parent, (ast.FunctionDef, *LOOPS)) else []
            if node in block and can_repeat(block[block.index(node) :], ends_a_step=isinstance(parent, LOOPS)):
                yield Region(site, "rest")
        if isinstance(parent, _SCOPES):
            return


def in_scope(nodes: Iterable[ast.AST], closed: tuple[type[ast.AST], ...] = ()) -> Iterator[ast.AST]:
    """The nodes and all below them, but not inside another function, nor inside nodes of the closed kinds."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES + closed):
            yield from in_scope(ast.iter_child_nodes(node), closed)


def can_repeat(statements: list[ast.stmt], ends_a_step: bool) -> bool:
    """Whether they can be put in a loop of their own, which would catch a `break` or a `continue`."""
    jumps = (ast.Break,) if ends_a_step else (ast.Break, ast.Continue)
    if any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) for node in in_scope(statements)):
        return False
    else_blocks = [part for node in in_scope(statements, LOOPS) if isinstance(node, LOOPS) for part in node.orelse]
    return not any(isinstance(node, jumps) for node in in_scope([*statements, *else_blocks], LOOPS))
