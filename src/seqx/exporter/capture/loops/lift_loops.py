"""Turns each captured loop into one scan.

The steady step is the body. Matching it against the earlier steps, backwards, gives the initial carries. A first step
that differs is computed before the scan, and a last step that differs is selected by its index.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from seqx.errors import ExportError
from seqx.exporter.capture.loops.index_steps import StepIndexer, at_first_step, is_captured
from seqx.exporter.capture.loops.record import Carried, Collected, Left, Loop, role
from seqx.exporter.capture.loops.row_nodes import refuse_single_rows
from seqx.exporter.capture.sizes import Sizes
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node, coming_from, walk
from seqx.exporter.ir.rewrite import Graph, substitute, transform
from seqx.exporter.ir.unify import Unifier


def lift_loops(graph: Graph, loops: Sequence[Loop], sizes: Sizes) -> Graph:
    graph = lifted(graph, loops, sizes)
    if any(loop.is_over_rows for loop in loops):
        refuse_single_rows(graph.roots)
    return graph


def lifted(graph: Graph, loops: Sequence[Loop], sizes: Sizes) -> Graph:
    """The values of any other loop stay as they are."""
    used: dict[Loop, list[Node]] = defaultdict(list)
    seen: set[Node] = set()

    def note_uses(roots: Iterable[Node]) -> None:
        for node in walk(roots, stop=seen.__contains__):
            if node not in seen and isinstance(key := role(node), Left | Collected):
                used[key.loop].append(node)
            seen.add(node)

    # Only a later loop can use an earlier one's values, so uses are found backwards and filled in forwards.
    note_uses(graph.roots)
    plans = []
    for loop in reversed(loops):
        if used[loop]:
            with coming_from(loop.origin):
                plans.append(_Lifter(loop, used[loop], sizes).lift())
            note_uses(plans[-1].values())
    done: dict[Node, Node] = {}
    for plan in reversed(plans):
        done.update(zip(plan, substitute(list(plan.values()), done), strict=True))
    substitute(graph.roots, done)
    return graph.mapped(done)


def _carries_under(roots: Iterable[Node]) -> list[Node]:
    return [node for node in walk(roots, stop=is_captured) if isinstance(role(node), Carried)]


class _Start(NamedTuple):
    peeled: bool  # the first step differs, and is computed before the scan
    carries: dict[Node, Node]  # as the scan begins
    first_step: dict[Node, Node]  # what it computed in the place of the body's nodes


class _Lifter:
    def __init__(self, loop: Loop, uses: list[Node], sizes: Sizes) -> None:
        self.loop, self.sizes = loop, sizes
        self.steady = len(loop.steps) - 1 - loop.is_last
        self.collected = {use: key for use in uses if isinstance(key := role(use), Collected)}
        self.leftovers = {use: key for use in uses if isinstance(key := role(use), Left)}
        self.firsts = {use: loop.steps[0][left.ordinal] for use, left in self.leftovers.items() if left.step == 0}
        self.finals = {use: self._seen_from_last_step(use) for use in self.leftovers if use not in self.firsts}
        self.nexts: dict[Node, Node] = {}
        pending = [self._output(use, step) for use in self.collected for step in (self.steady, -1)]
        pending += self.finals.values()
        while new := [carry for carry in _carries_under(pending) if carry not in self.nexts]:
            pending = [self.nexts.setdefault(carry, self._one_step_earlier(carry, self.steady)) for carry in new]
        for use, final in self.finals.items():
            # Only the few steps that were run are in a list, so an older value must be one that the loop carries.
            key = role(final)
            if self.leftovers[use].step < self.steady and isinstance(key, Carried) and not self._carries_past(key):
                raise self._refuse("fills a list that is then used item by item. Stack it first, and use the tensor")

    def _carries_past(self, key: Carried) -> bool:
        return any(role(carry) == Carried(self.loop, key.ordinal, key.age + 1) for carry in self.nexts)

    def _output(self, use: Node, step: int) -> Node:
        ordinal = self.collected[use].ordinals[step]
        assert ordinal is not None, "only the first step may add nothing"
        return self.loop.steps[step][ordinal]

    def _seen_from_last_step(self, use: Node) -> Node:
        left = self.leftovers[use]
        age = len(self.loop.steps) - 1 - left.step
        carried = build.variable(use.shape, use.dtype, Carried(self.loop, left.ordinal, age))
        return carried if age else self.loop.steps[-1][left.ordinal]

    def _one_step_earlier(self, value: Node, step: int) -> Node:
        """What the step after `step` reads as `value`, in the terms of `step` itself."""
        if not isinstance(key := role(value), Carried):
            return value
        if key.age == 1:
            return self.loop.steps[step][key.ordinal]
        return build.variable(value.shape, value.dtype, Carried(self.loop, key.ordinal, key.age - 1))

    def _targets(self, step: int, after: dict[Node, Node]) -> list[tuple[Node, Node]]:
        """Nodes of the body, each with what this step computed in its place."""
        pairs = [(self.nexts[carry], value) for carry, value in after.items()]
        pairs += [
            (self._output(use, self.steady), self._output(use, step))
            for use in self.collected
            if self.collected[use].ordinals[step] is not None
        ]
        covered, values = dict(pairs), self.loop.steps[step]
        for use, final in self.finals.items():
            # Steps that differ tend to end alike, so count from the end. The check's shortest probes confirm it.
            place = self.leftovers[use].ordinal - len(self.loop.steps[self.steady])
            usable = not self.loop.is_last and final not in covered and role(final) is None and -place <= len(values)
            if usable and values[place].shape == final.shape:
                pairs.append((final, values[place]))
        return pairs

    def _match(self, pairs: list[tuple[Node, Node]]) -> dict[Node, Node] | None:
        def accepts(carry: Node, value: Node) -> bool:
            fixed = not any(role(node) for node in walk([value], stop=is_captured))
            fits = value.rank <= carry.rank and all(
                size in (1, full) for size, full in zip(value.shape[::-1], carry.shape[::-1], strict=False)
            )
            return fits and value.dtype is carry.dtype and (fixed or isinstance(role(value), Carried))

        unifier = Unifier(lambda node: isinstance(role(node), Carried), accepts)
        if all(unifier.match(*pair) for pair in pairs):
            return {node: value for node, value in unifier.matched.items() if isinstance(role(node), Carried)}
        return None

    def _starts_from_zeros(self, pairs: list[tuple[Node, Node]]) -> dict[Node, Node] | None:
        """For a first step such as `h = b if h is None else a * h + b`."""
        zeros = {carry: build.full(0, carry.shape, carry.dtype) for carry in _carries_under(dict(pairs))}

        def drop_products(_: Node, node: Node) -> Node | None:
            product = build.unexpanded(node)
            vanishes = product.is_(ops.Mul, ops.Matmul) and any(build.fill_value(arg) == 0 for arg in product.args)
            return build.full(0, node.shape, node.dtype) if vanishes else None

        sides = [
            at_first_step(side, self.loop) for side in substitute([s for pair in pairs for s in pair], dict(zeros))
        ]
        done = transform(sides, {}, drop_products)
        same = all(done[body] is done[first] for body, first in zip(sides[::2], sides[1::2], strict=True))
        return zeros if same else None

    def _refuse(self, what: str) -> ExportError:
        return ExportError(f"{self.loop.origin} {what}.")

    def _start(self) -> _Start:
        """Matches the body against each earlier step in turn, back to the first."""
        before: dict[Node, Node] | None = {carry: carry for carry in self.nexts}
        for step in reversed(range(self.steady)):
            if before is None:
                raise self._refuse(
                    "has a loop whose early steps differ from the rest. Only the first and the last step may; "
                    "start from zeros, or use torch.where on the step index"
                )
            after = {carry: self._one_step_earlier(value, step) for carry, value in before.items()}
            pairs = self._targets(step, after)
            before = self._match(pairs)
        if before is None:
            before = self._starts_from_zeros(pairs)
        peeled = before is None or any(key.ordinals[0] is None for key in self.collected.values())
        carries = after if peeled else before or {}
        known = {node: at_first_step(value, self.loop) for node, value in carries.items()}
        return _Start(peeled, known, {body: at_first_step(value, self.loop) for body, value in pairs})

    def _known_or_zero(self, indexer: StepIndexer, node: Node, values: dict[Node, Node], shortest: int) -> Node:
        """If its first value is unknown, the loop must take so many steps that it does not matter."""
        if node in values and values[node].dtype is node.dtype:
            return build.broadcast(values[node], node.shape)
        indexer.needs_steps(shortest)
        return build.full(0, node.shape, node.dtype)

    def lift(self) -> dict[Node, Node]:
        loop, (peeled, carries, first_step) = self.loop, self._start()
        indexer = StepIndexer(loop, int(peeled), self.sizes)
        for carry, value in self.nexts.items():
            indexer.add_carry(
                carry, self._known_or_zero(indexer, carry, carries, self.steady + 1 + loop.is_last), value
            )
        if loop.is_last:
            indexer.needs_steps(1 + peeled)
        finals = {use: (x, self._known_or_zero(indexer, x, first_step, 2 * peeled)) for use, x in self.finals.items()}
        outputs = {use: (self._output(use, self.steady), self._output(use, -1)) for use in self.collected}
        results = indexer.close(finals, outputs)
        for use, key in self.collected.items():
            if peeled and key.ordinals[0] is not None:
                head = build.cast(at_first_step(self._output(use, 0), loop), use.dtype)
                results[use] = build.concat([build.unsqueeze(head, 0), results[use]], 0)
        results |= {use: at_first_step(value, loop) for use, value in self.firsts.items()}
        return {use: indexer.checked(result) for use, result in results.items()}
