"""Which loops with a fixed count are worth lifting. A loop over layers or heads is better unrolled."""

from seqx.exporter.capture.location import user_frame
from seqx.exporter.capture.loops.index_steps import is_captured
from seqx.exporter.capture.loops.record import Carried, Loop, role
from seqx.exporter.capture.tensors import Traced
from seqx.exporter.ir import ops
from seqx.exporter.ir.dims import TIME, axes_with
from seqx.exporter.ir.node import Node, dependents, walk

SHORTEST = 8
_LONG = 64  # more than a model has layers


def may_walk_a_tensor(count: int) -> bool:
    """A cheap guess about a `range`, which spares a loop over layers the attempt."""
    tensors = (value for value in user_frame().f_locals.values() if type(value) is Traced)
    return count >= _LONG or any(size - count in (0, 1) for tensor in tensors for size in tensor.twin.shape)


def is_worth_lifting(loop: Loop) -> bool:
    """It walks along a tensor. If its values have a time axis, it is a recurrence that leaves that axis alone."""
    nodes = walk(loop.steps[-1], stop=is_captured)
    places = [node for node in nodes if node.is_(ops.AtStep)]
    carries = {node for node in nodes if isinstance(role(node), Carried)}
    buffers = {node.args[0] for node in places if node.is_(ops.Put)}
    work = [node for node in dependents(nodes, [loop.index, *carries]) - carries if not node.is_(ops.AtStep)]
    timed = [node for node in work if any(axes_with(value.shape, TIME) for value in (node, *node.args))]
    can_stream = not timed or (bool(carries - buffers) and all(map(_leaves_time_alone, timed)))
    return bool(places) and can_stream and len(loop.steps) <= loop.count


def _leaves_time_alone(node: Node) -> bool:
    axes = axes_with(node.shape, TIME)
    return len(axes) == 1 and (node.is_(ops.Reshape) or node.op.source_axes(node, axes[0]) is not None)
