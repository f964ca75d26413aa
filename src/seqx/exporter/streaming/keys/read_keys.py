"""Makes each reduction over keys read them from caches, if its mask hides every key that is later than the query.

The values before the reduction are computed for the chunk's queries and the caches' slots. A mask of seqx's own then
hides the slots that are empty, later than the query, or behind the window.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, axes_with, capacity_for, with_size
from seqx.exporter.ir.flow import LOOKS_AHEAD, NotStreamable
from seqx.exporter.ir.node import Node, coming_from
from seqx.exporter.ir.ops.attention import outweighs
from seqx.exporter.ir.rewrite import Graph, cut_along
from seqx.exporter.passes.masking import LATER, SAME, Distances, Masking
from seqx.exporter.passes.pairs import (
    Pairs,
    corner_of_table,
    has_two_times,
    mixed_axis,
    weighting_of,
)
from seqx.exporter.passes.shared_heads import product_by_groups
from seqx.exporter.streaming.keys.spellings import respelled
from seqx.exporter.streaming.keys.squares import make_square

_WIDEST_WINDOW = 2**19
_NEUTRAL: dict[type[ops.Op], float] = {ops.Sum: 0, ops.Matmul: 0, ops.Prod: 1, ops.Amin: math.inf}
_NEUTRAL |= dict.fromkeys((ops.Amax, ops.Softmax, ops.GeometricWeights, ops.Fused), -math.inf)
_CANNOT_FOLLOW = "relates steps to each other in a way that seqx cannot follow by query and key"


def widest_window(max_length: int | None) -> int:
    return min(max_length or _WIDEST_WINDOW, _WIDEST_WINDOW)


def read_keys(graph: Graph, max_length: int | None) -> Graph:
    if not any(map(has_two_times, graph.nodes())):
        return graph
    masking = Masking()

    def rule(node: Node) -> Node | None:
        if has_two_times(node) or (key := mixed_axis(node)) is None:
            return None
        reduction = KeyReduction(node, key, masking)
        result = reduction.on_caches(reduction.window(widest_window(max_length)))
        if node.op == ops.Amax((key,)):
            masking.peaks[node.args[0]] = result
        return result

    return make_square(graph.rewrite(lambda node: respelled(node, masking))).rewrite(rule)


class KeyReduction:
    """An op that takes the key's axis away, with all that has two time axes before it."""

    def __init__(self, node: Node, key: int, masking: Masking) -> None:
        self._node, self._masking = node, masking
        self._operands = [Pairs.keyed_on(node.args[0], key), *(Pairs.keyed_on(b, b.rank - 2) for b in node.args[1:])]
        self._window: int | None = None
        self._checks: list[tuple[str, Node]] = []
        self._done: dict[Pairs, Node] = {}

    def _mixers(self) -> Iterator[tuple[Node, list[Pairs]]]:
        """Each op that combines keys, with its operands."""
        yield self._node, self._operands
        seen, pending = set(), list(self._operands)
        while pending:
            if (pairs := pending.pop()) in seen or pairs.query is None or pairs.key is None:
                continue
            seen.add(pairs)
            node = pairs.node
            if len(axes_with(node.shape, TIME)) > 2 or {node.shape[pairs.query], node.shape[pairs.key]} != {TIME}:
                raise NotStreamable(node, _CANNOT_FOLLOW)
            if mixed_axis(node) == pairs.key and not node.is_(ops.Matmul):
                pending.append(pairs._replace(node=node.args[0]))
                yield node, pending[-1:]
            else:
                pending += pairs.parts() or ()

    def _ignores(self, mixer: Node, operands: list[Pairs], distances: Distances) -> bool:
        if mixer.is_(ops.Cumsum, ops.SumOfLater):  # these go by the order of the slots, which a ring does not keep
            return distances == LATER and (mixer.is_(ops.Cumsum) or self._masking.span(operands[0], LATER).number == 0)
        if weighting_of(mixer):
            return distances == LATER and self._masking.span(operands[0], LATER).high == -math.inf
        neutral = _NEUTRAL.get(type(mixer.op))
        spans = [self._masking.span(pairs, distances) for pairs in operands if pairs.query is not None]
        if neutral is None or (math.isinf(neutral) and not mixer.dtype.is_floating_point):
            return False
        return any(s.is_masked if neutral < 0 else s.number == neutral for s in spans)

    def window(self, widest: int) -> int | None:
        """How many steps a query reads, its own among them, if that is under `widest`."""
        mixers = list(self._mixers())
        for mixer, operands in reversed(mixers):
            if type(mixer.op) not in (*_NEUTRAL, ops.Cumsum, ops.SumOfLater):
                raise NotStreamable(mixer, _CANNOT_FOLLOW)
            if not self._ignores(mixer, operands, LATER):
                raise NotStreamable(mixer, f"has no mask that is known to hide every later step, so it {LOOKS_AHEAD}")

        def suffices(window: int) -> bool:
            return all(self._ignores(*mixer, (window, math.inf)) for mixer in mixers)

        return bisect_left(range(widest), True, 1, key=suffices) if widest > 1 and suffices(widest - 1) else None

    def on_caches(self, window: int | None) -> Node:
        self._window = window
        result = self._reduced(self._node)
        for message, valid in self._checks:
            result = ops.Checked(message)(result, valid)
        return result

    def part_on_caches(self, pairs: Pairs, window: int | None) -> Node:
        """One of the values that feed it, for a fused op that does the rest."""
        self._window = window
        return self._keyed(pairs)

    def _reduced(self, node: Node) -> Node:
        if not node.is_(ops.Matmul):
            return node.op(self._masked(node, *self._operands))
        hides = next(p for p in self._operands if p.query is not None and self._ignores(node, [p], LATER))
        if self._operands[1].query is None:
            return product_by_groups(self._masked(node, hides), node.args[1], lambda b: self._by_rows(b, "values"))
        return build.matmul(
            *(self._masked(node, p) if p is hides else self._keyed(p, "values") for p in self._operands)
        )

    def _by_rows(self, steps: Node, kind: str) -> Node:
        return self._keyed(Pairs(steps, None, steps.rank - 2), kind)

    def _by_columns(self, steps: Node) -> Node:
        """ONNX Runtime folds this transpose into the product."""
        return build.transpose(self._by_rows(build.transpose(steps), "keys"))

    @property
    def _positions(self) -> Node:
        return ops.KeyPositions(self._window)(build.iota(TIME))

    def _masked(self, mixer: Node, pairs: Pairs) -> Node:
        """The operand of an op that combines keys."""
        x, neutral = self._keyed(pairs), _NEUTRAL.get(type(mixer.op), 0)
        if neutral == 0 and self._is_cleared(pairs):
            return x
        assert pairs.query is not None and pairs.key is not None
        key, query = build.to_rank(self._positions, 2), build.unsqueeze(build.iota(TIME), 1)
        oldest = ops.Maximum.of(ops.Sub.of(query, self._window - 1), 0) if self._window else 0
        seen = ops.LogicalAnd.of(ops.Le.of(oldest, key), ops.Le.of(key, query))
        axes = [0 if axis == pairs.query else 1 if axis == pairs.key else None for axis in range(x.rank)]
        masked = ops.Where.of(build.view(seen, axes), x, neutral)
        if neutral < 0:
            self._require_outweighing(mixer, pairs, masked)
        return masked

    def _is_cleared(self, pairs: Pairs) -> bool:
        """Whether a softmax has made it 0 in the hidden slots."""
        node = pairs.node
        if node.is_(ops.Softmax) or weighting_of(node):
            return mixed_axis(node) == pairs.key
        parts = pairs.parts() if node.is_(ops.Alias, ops.Cast, ops.Where) else None
        sides = (parts or [])[node.is_(ops.Where) :]
        return bool(sides) and all(build.fill_value(side.node) == 0 or self._is_cleared(side) for side in sides)

    def _require_outweighing(self, mixer: Node, pairs: Pairs, scores: Node) -> None:
        if pairs.key is not None and (mask := finite_mask(mixer, pairs, self._window, self._masking)):
            self._checks.append((too_large_for(mask, mixer), outweighs(ops.Amax.over(scores, [pairs.key]), mask)))

    def _keyed(self, pairs: Pairs, kind: str = "keys") -> Node:
        """With a cache's slots in place of the keys. It is right for those that its query reads."""
        if pairs.key is None:
            return pairs.node
        if pairs not in self._done:
            with coming_from(pairs.node.origin):
                self._done[pairs] = self._on_slots(pairs, pairs.key, kind)
        return self._done[pairs]

    def _on_slots(self, pairs: Pairs, key: int, kind: str) -> Node:
        node, capacity = pairs.node, capacity_for(self._window)
        if is_positional := self._masking.is_positional(node):
            visible = (0, self._window - 1 if self._window else math.inf)
            if (number := self._masking.span(pairs, visible).number) is not None:
                return build.full(number, with_size(node.shape, key, capacity), node.dtype)
        if node.shape[key] != TIME:
            raise NotStreamable(node, _CANNOT_FOLLOW)
        if node.is_(ops.Iota):
            return ops.Maximum.of(self._positions, 0)
        if corner := corner_of_table(pairs):
            return self._keyed(_looked_up(pairs, *corner))
        if (cut := node.as_(ops.Narrow)) and (cut.axis, cut.step) == (key, 1) and _is_table(node.args[0], key):
            rows = ops.Add.of(self._keyed(Pairs(build.iota(TIME), None, 0)), cut.start)
            return build.gather(node.args[0], rows, key)
        parts = pairs.parts()
        if pairs.query is None and not (parts and (is_positional or node.is_(ops.Expand))):
            return self._cached(node, key, kind)
        if (sums := node.as_(ops.SumOfLater)) and sums.axis == key:
            return sums.in_plain_ops(self._masked(node, pairs._replace(node=node.args[0])))
        if (weighting := weighting_of(node)) and mixed_axis(node) == key:
            return self._weighed(weighting, self._masked(node, pairs._replace(node=node.args[0])))
        if node.is_(ops.AlongAxis) and mixed_axis(node) == key:
            operand = pairs._replace(node=node.args[0])
            return node.op(self._keyed(operand) if node.is_(ops.Cumsum) else self._masked(node, operand))
        if parts is None:
            raise NotStreamable(node, _CANNOT_FOLLOW)
        if node.is_(ops.Matmul) and key == node.rank - 1 and parts[1].query is None:
            return product_by_groups(node.args[0], node.args[1], self._by_columns)
        return cut_along(node, key, [self._keyed(part, kind) for part in parts], capacity)

    def _weighed(self, weighting: ops.GeometricWeights, logits: Node) -> Node:
        """The other orders go out from the query, which for earlier keys alone is the prefix order in reverse."""
        prefix = replace(weighting, order=0)
        if weighting == prefix:
            return prefix(logits)
        is_own, flip = ops.Eq.of(self._positions, build.unsqueeze(build.iota(TIME), 1)), ops.Flip(logits.rank - 1)
        return flip(prefix(flip(ops.Where.of(is_own, -math.inf, logits))))

    def _cached(self, steps: Node, key: int, kind: str) -> Node:
        """In the layout that its reader wants, so that no step has to rearrange it."""
        kept = [axis for axis, size in enumerate(steps.shape) if size != 1]
        with coming_from(self._node.origin):
            cache = ops.Keys(kept.index(key), self._window, kind)(build.view(steps, kept))
        return build.undo_view(cache, tuple(kept), steps.rank)


def finite_mask(mixer: Node, pairs: Pairs, window: int | None, masking: Masking) -> float | None:
    """The mask, unless it is -inf. It hides a key only while a visible one scores far above it."""
    hidden = [LATER, *([(window, math.inf)] if window else [])]
    mask = max(masking.span(pairs, distances).high for distances in hidden)
    if mask == -math.inf:
        return None
    if masking.span(pairs, SAME).low < mask / 2:
        raise NotStreamable(
            mixer, f"masks with {mask:.3g}, not -inf, and a query whose keys are all hidden then {LOOKS_AHEAD}"
        )
    return mask


def too_large_for(mask: float, mixer: Node) -> str:
    return (
        f"the scores at {mixer.origin.line} are too large for its mask of {mask:.3g} to hide later "
        "steps. Mask with -inf, or export with --stateless"
    )


def _looked_up(pairs: Pairs, table: Node, row: int, column: int) -> Pairs:
    """A corner of a table by a single look-up, since each row of a batch may be at its own position."""
    square = pairs._replace(node=table).arranged()
    rows = ops.Mul.of(ops.Add.of(build.unsqueeze(build.iota(TIME), 1), row), square.shape[-1])
    flat = build.reshape(square, (*square.shape[:-2], square.shape[-2] * square.shape[-1]))
    found = build.gather(flat, ops.Add.of(rows, ops.Add.of(build.iota(TIME), column)), flat.rank - 1)
    order = (*(axis for axis in range(table.rank) if axis not in pairs[1:]), *pairs[1:])
    return pairs._replace(node=build.undo_view(found, order, table.rank))


def _is_table(node: Node, axis: int) -> bool:
    return axis not in axes_with(node.shape, TIME)
