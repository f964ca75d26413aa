"""Finds each sum over experts under a gate that is mostly zero, and computes only those that it lets through."""

from contextlib import suppress
from functools import reduce

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import is_static
from seqx.exporter.ir.node import Node, count_uses, walk
from seqx.exporter.ir.places import key_count
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.experts.gates import gate_of
from seqx.exporter.passes.experts.picking import CannotPick, Picking
from seqx.exporter.passes.experts.rerolling import Rerolling


def choose_experts(graph: Graph) -> Graph:
    return graph.replacing(_Choosing(graph).rule)


class _Choosing:
    def __init__(self, graph: Graph) -> None:
        self._rerolling, uses = Rerolling(), count_uses(graph.roots)
        self._picking = Picking(self._rerolling)
        links = ((node, arg) for node in graph.nodes() if node.is_(ops.Add, ops.Where) for arg in _continued(node))
        self._inner = {arg for node, arg in links if arg.op == node.op and uses[arg] == 1}  # not the end of a chain

    def rule(self, node: Node) -> Node | None:
        if node.is_constant or node in self._inner or not node.dtype.is_floating_point:
            return None
        if node.is_(ops.Add):
            return self._running_sum(node)
        if node.is_(ops.Where):
            return self._overwritten(node)
        if total := node.as_(ops.Sum):
            found = (summed for axis in total.axes if (summed := self._summed(node.args[0], axis)))
            return next((total(summed) for summed in found), None)
        if node.is_(ops.Matmul):
            return self._contracted(*node.args)
        return self._gathered(node, op.axis) if (op := node.as_(ops.GatherElements)) else None

    def _summed(self, terms: Node, axis: int) -> Node | None:
        count = terms.shape[axis]
        if not is_static(count) or not self._picking.has_experts(terms, axis) or not (gate := gate_of(terms, axis)):
            return None
        ids = ops.Order(axis, gate.most, True)(gate.mask)
        is_open = build.gather_elements(gate.mask, ids, axis)
        with suppress(CannotPick):
            chosen = self._picking.picked(terms, axis, ops.Where.of(is_open, ids, count))
            if self._picking.replaced.isdisjoint(walk([gate.mask])):  # or the gate needs every expert anyway
                total = ops.Sum.over(ops.Where.of(is_open, chosen, 0), [axis])
                return build.expand(total, ops.Sum.over(terms, [axis]).shape)
        return None

    def _running_sum(self, node: Node) -> Node | None:
        def terms_of(node: Node) -> list[Node]:
            waiting, found = list(node.args[::-1]), []
            while waiting:
                term = waiting.pop()
                waiting += term.args[::-1] if term in self._inner and term.is_(ops.Add) else []
                found += [] if term in self._inner and term.is_(ops.Add) else [term]
            return found

        parts, is_changed = [], False
        for family in self._rerolling.families(terms_of(node)):
            summed = self._summed(self._rerolling.stacked(family), 0) if len(family) > 1 else None
            parts += [build.squeeze(summed, 0)] if summed else family
            is_changed |= summed is not None
        return reduce(ops.Add.of, parts) if is_changed else None

    def _overwritten(self, node: Node) -> Node | None:
        """Each expert writes its rows over what the earlier ones left."""
        masks, values, base = [node.args[0]], [node.args[1]], node.args[2]
        while base in self._inner and base.is_(ops.Where) and self._rerolling.are_alike(base.args[1], values[0]):
            masks, values, base = [base.args[0], *masks], [base.args[1], *values], base.args[2]
        if len(values) < 2 or not all(self._rerolling.are_alike(mask, masks[0]) for mask in masks):
            return None
        results = self._rerolling.stacked(values)
        ranks = build.view(ops.Add.of(build.iota(len(masks)), 1), [0, *[None] * node.rank])
        last = ops.Amax.over(ops.Where.of(self._rerolling.stacked(masks), ranks, 0), [0])
        written = self._summed(ops.Where.of(ops.Eq.of(last, ranks), results, 0), 0)
        return written and ops.Where.of(ops.Lt.of(0, build.squeeze(last, 0)), build.squeeze(written, 0), base)

    def _contracted(self, a: Node, b: Node) -> Node | None:
        """A product of the gates, as a vector, with the experts' results."""
        if a.rank != b.rank or b.is_constant or 1 not in (a.shape[-2], b.shape[-1]):
            return None
        if a.shape[-2] == 1:
            return self._summed(ops.Mul.of(build.transpose(a), b), a.rank - 2)
        return self._summed(ops.Mul.of(a, build.transpose(b)), a.rank - 1)

    def _gathered(self, node: Node, axis: int) -> Node | None:
        """Every expert is computed, and then the chosen ones' results are looked up."""
        results, ids = node.args[0], build.unexpanded(node.args[1])
        is_within = is_static(count := results.shape[axis]) and (key_count(ids) or count + 1) <= count
        if not is_within or ids.shape[axis] != node.shape[axis] or not self._picking.has_experts(results, axis):
            return None
        with suppress(CannotPick):
            chosen = self._picking.picked(results, axis, build.cast(ids, torch.int64))
            return chosen if chosen.shape == node.shape and self._picking.replaced.isdisjoint(walk([ids])) else None
        return None


def _continued(node: Node) -> tuple[Node, ...]:
    return node.args if node.is_(ops.Add) else node.args[2:]
