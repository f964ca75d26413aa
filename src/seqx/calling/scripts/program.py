"""A TorchScript graph as a list of Python calls, with Python's own `if` and `for` for its blocks."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils._python_dispatch import _disable_current_modes

from seqx.calling.scripts.graphs import Block, Graph, Node, Value
from seqx.calling.scripts.loops import what_is_looped_over
from seqx.calling.scripts.operators import Function, Untranslatable, function_for
from seqx.calling.scripts.places import Place, users_line
from seqx.calling.scripts.traces import with_plain_sizes
from seqx.errors import ExportError

Values = dict[str, Any]  # by their names in the graph

_METHOD, _CALLED_FROM = "seqx::method", "seqx::called_from"
_ATTENTION_LAYER = re.compile(r"__torch__\.torch\.nn\.modules\..*\.(TransformerEncoderLayer|MultiheadAttention)")


class _Instruction(NamedTuple):
    run: Callable[[Values], Any]
    results: list[str]
    spent: list[str]  # not needed afterwards


class _Block:
    def __init__(self, parameters: list[str], instructions: list[_Instruction], results: list[str]) -> None:
        self._parameters, self._instructions, self._results = parameters, instructions, results
        self._own = [*parameters, *(name for instruction in instructions for name in instruction.results)]

    def __call__(self, values: Values, *arguments: Any) -> list[Any]:
        values.update(zip(self._parameters, arguments, strict=True))
        for run, names, spent in self._instructions:
            result = run(values)
            values.update(zip(names, [result] if len(names) == 1 else result or (), strict=False))
            for name in spent:
                del values[name]
        results = [values[name] for name in self._results]
        for name in self._own:
            values.pop(name, None)
        return results


class Program:
    """Called with the graph's inputs. `call_method` takes a compiled module, a method's name and its arguments."""

    def __init__(self, callee: Any, call_method: Function) -> None:
        self._call_method = call_method
        # These two fuse a whole layer into one operation, which has no translation, unless autocast is on.
        owner = callee.owner._type().qualified_name() if isinstance(callee, torch.ScriptMethod) else ""
        self._has_a_shortcut = bool(_ATTENTION_LAYER.fullmatch(owner))
        self._line: tuple[str, int] | None = None
        self._columns = itertools.count()
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            self._body = self._block(_prepared(callee.graph))

    def __call__(self, *arguments: Any) -> Any:
        return _alone(self._body, *arguments)

    def _block(self, block: Block | Graph, fetched: Mapping[str, Function] | None = None) -> _Block:
        """A loop's block takes each value in `fetched` from its item, which is its first parameter."""
        nodes, instructions = list(block.nodes()), []
        for node in nodes:
            results = _names(node.outputs())
            take = fetched.get(results[0]) if fetched and results else None
            run = partial(_fetch, take, next(block.inputs()).debugName()) if take else self._node(node)
            instructions.append(_Instruction(run, results, []))
        last_use = {name: place for place, node in enumerate(nodes) for name in _names(_used_by(node))}
        kept = _names(block.outputs())
        for place, instruction in enumerate(instructions):
            for name in instruction.results:
                if name not in kept:
                    instructions[last_use.get(name, place)].spent.append(name)
        return _Block(_names(block.inputs()), instructions, kept)

    def _node(self, node: Node) -> Callable[[Values], Any]:
        kind, inputs = node.kind(), _names(node.inputs())
        if kind != "prim::Constant":  # those are pooled, far from where they are used
            self._line = users_line(node) or self._line
        place = Place(self._line, next(self._columns))
        if kind == "prim::If":
            then, otherwise = map(self._block, node.blocks())
            return partial(_branch, place, inputs[0], then, otherwise)
        if kind == "prim::Loop":
            return self._loop(node, place)
        try:
            return partial(_apply, place, self._function(node), inputs)
        except Untranslatable as reason:  # only if it is reached
            return partial(_refuse, place, str(reason))

    def _function(self, node: Node) -> Function:
        if node.kind() == _CALLED_FROM:
            return lambda: None
        if node.kind() in (_METHOD, "prim::CallMethod"):
            name = node.s("name")
            return lambda owner, *arguments: self._call_method(owner, name, *arguments)
        if node.kind() == "aten::is_autocast_enabled" and self._has_a_shortcut:
            return lambda *device: True
        if node.kind() == "prim::fork":
            return partial(_alone, self._block(_prepared(node.g("Subgraph"))))
        return function_for(node)

    def _loop(self, node: Node, place: Place) -> Callable[[Values], Any]:
        _, starts, *firsts = node.inputs()
        looped = what_is_looped_over(node)
        body = self._block(next(node.blocks()), looped.fetched)
        items = partial(_apply, place, looped.items, _names(looped.operands))
        return partial(_repeat, place, items, body, *_names([starts, *firsts]))


def _prepared(original: Graph) -> Graph:
    """A copy with its functions inlined, since Python cannot get at their graphs. Calls of modules stay calls."""
    graph = original.copy()
    for node in graph.findAllNodes("prim::CallFunction"):
        graph.create(_CALLED_FROM, 0).copyMetadata(node).insertBefore(node)
    for node in graph.findAllNodes("prim::CallMethod"):
        if _is_given(next(node.inputs()), graph):
            call = graph.create(_METHOD, list(node.inputs()), 1).s_("name", node.s("name"))
            call.copyMetadata(node).insertBefore(node).output().setType(node.output().type())
            node.replaceAllUsesWith(call)
            node.destroy()
    torch._C._jit_pass_inline(graph)
    return with_plain_sizes(graph)


def _is_given(value: Value, graph: Graph) -> bool:
    """As a module is, unlike an object that the graph makes."""
    if value.node().kind() == "prim::GetAttr":
        return _is_given(value.node().input(), graph)
    return value.debugName() in _names(graph.inputs())


def _names(values: Any) -> list[str]:
    return [value.debugName() for value in values]


def _used_by(node: Node) -> Iterator[Value]:
    yield from node.inputs()
    if node.kind() == "prim::Loop":
        yield from what_is_looped_over(node).operands
    for block in node.blocks():
        for inner in (*block.nodes(), block.returnNode()):
            yield from _used_by(inner)


def _alone(body: _Block, *arguments: Any) -> Any:
    results = body({}, *arguments)
    return results[0] if len(results) == 1 else tuple(results)


def _fetch(take: Function, item: str, values: Values) -> Any:
    return take(values[item])


def _refuse(place: Place, reason: str, values: Values) -> NoReturn:
    raise ExportError(f"{place} {reason}.")


def _apply(place: Place, function: Function, inputs: list[str], values: Values) -> Any:
    try:
        return place.call(function, *[values[name] for name in inputs])
    except Untranslatable as reason:
        _refuse(place, str(reason), values)


def _one_or_all(results: list[Any]) -> Any:
    return results[0] if len(results) == 1 else results


def _branch(place: Place, condition: str, then: _Block, otherwise: _Block, values: Values) -> Any:
    return _one_or_all((then if place.call(bool, values[condition]) else otherwise)(values))


def _repeat(place: Place, items: Callable[[Values], Any], body: _Block, starts: str, *rest: Any) -> Any:
    *firsts, values = rest
    # Among the values, so that capture sees what one step hands to the next.
    carried = f"carried at {place} {id(place)}"
    values[carried] = tuple(values[name] for name in firsts)

    def step(values: Values, item: Any) -> bool:
        goes_on, *handed = body(values, item, *values[carried])
        values[carried] = tuple(handed)
        return place.call(bool, goes_on)

    if place.call(bool, values[starts]):
        place.call(place.loop, items(values), step, values)
    return _one_or_all([*values.pop(carried)])
