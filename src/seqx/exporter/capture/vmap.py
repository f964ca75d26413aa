"""`torch.vmap`. A trace runs the function on one case, and the ops' `stack` rules extend that to all."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch._functorch import apis
from torch._functorch.vmap import vmap_impl
from torch.utils._pytree import _broadcast_to_and_flatten, tree_flatten, tree_leaves, tree_unflatten

from seqx.calling.namespaces import assigned
from seqx.exporter.capture.ledger import Ledger
from seqx.exporter.capture.loops.lift_loops import lifted
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.ir import build
from seqx.exporter.ir.dims import common_shape
from seqx.exporter.ir.loops import close_scan
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.ir.stacking import stack

_WRITES = "writes into an argument of a function under vmap. Compute a new tensor instead"
_depth = ContextVar("depth", default=0)  # it names the variables, so that two steps of a loop give the same nodes


def following_vmap(ledger: Ledger, tracer: Tracer | None) -> AbstractContextManager[None]:
    """With no tracer, for a real run."""
    return assigned(vars(apis), "vmap_impl", partial(_traced, tracer) if tracer else partial(_run, ledger))


def _one_case(pick: Callable[[torch.Tensor, int], torch.Tensor], in_dims: Any, args: Any) -> Any:
    values, structure = tree_flatten(args)
    given = zip(values, _broadcast_to_and_flatten(in_dims, structure) or (), strict=True)
    return tree_unflatten([x if axis is None else pick(x, axis % x.dim()) for x, axis in given], structure)


def _run(ledger: Ledger, function: Any, in_dims: Any, out_dims: Any, /, *rest: Any, **options: Any) -> Any:
    """The ledger is shown one case, as in a trace. The values are those of PyTorch's own vmap."""
    case = function(*_one_case(lambda x, axis: x.select(axis, 0), in_dims, rest[2:]), **options)
    with ledger.unseen(), assigned(vars(apis), "vmap_impl", vmap_impl):
        results = vmap_impl(function, in_dims, out_dims, *rest, **options)
    for first, whole in zip(tree_leaves(case), tree_leaves(results), strict=True):
        if torch.is_tensor(whole):
            ledger.largest = max(ledger.largest, ledger.copied(first, whole).numel())
    return results


def _traced(tracer: Tracer, function: Any, in_dims: Any, out_dims: Any, /, *rest: Any, **options: Any) -> Any:
    cases, outer = _AllCases(tracer), _depth.set(_depth.get() + 1)
    try:
        firsts, structure = tree_flatten(function(*_one_case(cases.case, in_dims, rest[2:]), **options))
    finally:
        _depth.reset(outer)
    out_dims = out_dims[0] if structure.is_leaf() and isinstance(out_dims, tuple) else out_dims
    wanted = zip(firsts, cases.stacked(firsts), _broadcast_to_and_flatten(out_dims, structure) or (), strict=True)
    return tree_unflatten([first if axis is None else x.movedim(0, axis) for first, x, axis in wanted], structure)


class _AllCases:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._earlier_loops = tracer, len(tracer.loops)
        self._given: dict[Node, Node] = {}  # for each argument of the one case: those of all, on axis 0

    def case(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        tracer = self._tracer
        with tracer.building("vmap"):
            cases = build.move_axis(tracer.read(x), axis, 0)
            case = build.variable(cases.shape[1:], cases.dtype, ("vmap", _depth.get(), len(self._given)))
            self._given[case] = cases
            tensor = tracer.wrap(case, tracer.real(x).select(axis, 0))
            tensor.cell.frozen = _WRITES
            return tracer.ledger.copied(x, tensor)

    def stacked(self, results: list[Any]) -> list[Any]:
        tracer, tensors = self._tracer, [x for x in results if torch.is_tensor(x)]
        with tracer.building("vmap"):
            (count,) = common_shape(*(cases.shape[:1] for cases in self._given.values()))
            case = Graph((), tuple(map(tracer.read, tensors)))
            roots = lifted(case, tracer.loops[self._earlier_loops :], tracer.sizes).outputs
            nodes = stack(roots, dict(self._given), count) or close_scan({}, {}, roots, self._given, count)[1]
            whole = {}
            for x, node in zip(tensors, nodes, strict=True):
                twin = tracer.real(x).expand(tracer.sizes.hint(count), *tracer.real(x).shape).clone()
                whole[id(x)] = tracer.ledger.copied(x, tracer.wrap(node, twin))
        return [whole.get(id(x), x) for x in results]
