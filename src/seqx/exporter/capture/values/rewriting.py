"""Compiles a source file again, with some regions made to run once for each path, and some calls handed to capture.

Every original expression keeps its line and columns, so a trace of the new code can be compared with a run of the old.
"""

import ast
from collections.abc import Collection, Iterator, Mapping
from types import CodeType
from typing import Any

from seqx.exporter.capture.location import Site
from seqx.exporter.capture.values.regions import Region, in_scope, source_of, span

HOOKS = "__seqx__"  # the global through which the new code reaches capture

_RESTORE = """
if {name!r} in {paths}.variables:
    {name} = {paths}.variables[{name!r}]
else:
    {name} = None
    del {name}
"""
_REGION = """
{paths} = {hooks}.paths({number}, {names!r})
while True:
    pass
    if not {paths}.another():
        break
    with {paths}:
        pass
if {paths}.returns:
    return {paths}.result
"""
_TURNS = """
for __seqx_turn_{number}__ in {hooks}.turns():
    if __seqx_turn_{number}__.is_taken(__seqx_{number}__):
        _ = __seqx_turn_{number}__.value
"""


def recompiled(file: str, regions: Mapping[Region, int], calls: Collection[Site]) -> list[CodeType]:
    """The code of every function in the file. Each region comes with the number by which capture knows it."""
    tree = _Rewriter(file, regions, calls).visit(ast.parse(source_of(file)))
    return list(_nested(compile(tree, file, "exec", dont_inherit=True)))


def _nested(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _nested(inner)


def counterpart(old: CodeType, new: list[CodeType]) -> CodeType | None:
    def identity(code: CodeType) -> Any:
        return code.co_qualname, code.co_firstlineno, code.co_freevars

    places = set(old.co_positions())  # they tell apart the lambdas on one line
    alike = [code for code in new if identity(code) == identity(old)]
    return max(alike, key=lambda code: len(places.intersection(code.co_positions())), default=None)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str, regions: Mapping[Region, int], calls: Collection[Site]) -> None:
        self._file, self._regions, self._calls = file, regions, calls

    def visit(self, node: Any) -> Any:
        site = Site(self._file, span(node))
        node = self.generic_visit(node)
        for name, block in ast.iter_fields(node):
            if isinstance(block, list) and block and isinstance(block[0], ast.stmt):
                setattr(node, name, self._block(block))
        if isinstance(node, ast.Call) and site in self._calls:
            node.func, node.args = _parse(f"{HOOKS}.call", node)[0].value, [node.func, *node.args]
        if isinstance(node, ast.expr) and (number := self._regions.get(Region(site, "expression"))) is not None:
            wrapper = _parse(f"{HOOKS}.value({number}, lambda: None)", node)[0].value
            wrapper.args[1].body = node
            return wrapper
        if isinstance(node, ast.For) and (number := self._regions.get(Region(site, "turn"))) is not None:
            return _in_turns(node, number)
        return node

    def _block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        rest: list[ast.stmt] = []
        for statement in reversed(block):
            site = Site(self._file, span(statement))
            own = _repeated([statement], self._regions.get(Region(site, "statement")))
            rest = _repeated(own + rest, self._regions.get(Region(site, "rest")))
        return rest


def _repeated(body: list[ast.stmt], number: int | None) -> list[ast.stmt]:
    """The statements in a loop over their paths. The variables that they set are put back before each, and merged."""
    if number is None:
        return body
    paths, names, first = f"__seqx_{number}__", _assigned(body), body[0]
    start, loop, leave = _parse(_REGION.format(paths=paths, hooks=HOOKS, number=number, names=names), first)
    restore = "".join(_RESTORE.format(paths=paths, name=name) for name in names)
    loop.body[-1].body = [_Returns(paths).visit(statement) for statement in body]
    loop.body[:1] = _parse(restore, first)
    return [start, loop, *_parse(restore, first), leave]


def _in_turns(loop: ast.For, number: int) -> ast.For:
    """Each turn is a region, which runs only where its item is listed."""
    (new,) = _parse(_TURNS.format(hooks=HOOKS, number=number), loop)
    (branch,) = new.body
    new.iter.args, new.orelse, branch.body[0].targets = [loop.iter], loop.orelse, [loop.target]
    branch.body += loop.body
    new.body = _repeated([branch], number)
    return new


class _Returns(ast.NodeTransformer):
    """A `return` ends only its path."""

    def __init__(self, paths: str) -> None:
        self._paths = paths

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        return node

    def visit_Return(self, node: ast.Return) -> Any:
        (leave,) = _parse(f"{self._paths}.leave(None)", node)
        leave.value.args[0] = node.value or leave.value.args[0]
        return leave


def _assigned(body: list[ast.stmt]) -> tuple[str, ...]:
    names = set()
    for node in in_scope(body, closed=(ast.comprehension,)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.MatchAs | ast.MatchStar) and node.name:
            names.add(node.name)
    return tuple(sorted(name for name in names if not name.startswith("__seqx")))


def _parse(source: str, place: ast.AST) -> list[Any]:
    statements = ast.parse(source).body
    for statement in statements:
        for node in ast.walk(statement):
            ast.copy_location(node, place)
    return statements
