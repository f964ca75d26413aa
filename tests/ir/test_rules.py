"""Each op has the rules that it needs, and those that rebuild a node agree with the interpreter."""

import itertools

import pytest
import torch
from small_graphs import Dice, assert_equal, computed, graph_of, sequence

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, product, with_size
from seqx.exporter.ir.rewrite import cut_along
from seqx.exporter.streaming.hops.attention import OnCaches
from seqx.exporter.streaming.make_stateful import make_stateful
from seqx.ops.signatures import RMS_NORM


def kinds_under(family):
    below = [kind for kind in family.__subclasses__() if kind.__module__.startswith("seqx.")]
    return {leaf for kind in below for leaf in kinds_under(kind)} or {family}


KINDS = sorted(kinds_under(ops.Op), key=lambda kind: kind.__name__)
STORED = {ops.Input, ops.Variable, ops.Constant}  # a writer gives them their values
# These are gone when the pass that meets them ends.
SHORT_LIVED = {
    ops.Captured,
    ops.Take,
    ops.Put,
    ops.OfRow,
    ops.PutRow,
    ops.Group,
    ops.AttendToCaches,
    ops.Keys,
    ops.KeyPositions,
    ops.SumOfLater,
    OnCaches,
}
SPLIT = kinds_under(ops.ComplexView)  # before anything is written
FUSED_BEFORE = {ops.Recurrence, ops.GeometricWeights, *kinds_under(ops.Fourier)}
NEVER_ASKED = {
    "result": set(),
    "source_axes": set(),
    "stack": {kind for kind in KINDS if kind.can_stack is ops.Whole.can_stack},
    "onnx": STORED | SHORT_LIVED | SPLIT | FUSED_BEFORE | {ops.Scalar},
    "source": STORED | SHORT_LIVED - {ops.SumOfLater} | {ops.AsIs},  # only ONNX has exact forms
}


def has(kind, rule):
    return getattr(kind, rule) is not getattr(ops.Op, rule)


@pytest.mark.parametrize("rule", NEVER_ASKED)
def test_only_the_ops_that_are_never_asked_lack_a_rule(rule):
    assert {kind for kind in KINDS if not has(kind, rule)} == NEVER_ASKED[rule]


@pytest.mark.parametrize(
    ("rule", "count"), [("result", 1), ("source_axes", 2), ("stack", 4), ("onnx", 2), ("source", 3)]
)
def test_a_missing_rule_raises_with_its_name(rule, count):
    class Unfinished(ops.Op):
        pass

    with pytest.raises(ops.MissingRule, match=f"Unfinished has no rule `{rule}`"):
        getattr(Unfinished(), rule)(*[sequence(3)] * count)


def test_a_pass_does_not_fall_through_a_missing_rule():
    class OnlyTyped(ops.Op):
        def result(self, x):
            return x.shape, x.dtype

    with pytest.raises(ops.MissingRule, match="source_axes"):
        make_stateful(graph_of(OnlyTyped()(sequence(3))))


def given(*shape, dtype=torch.float32):
    return build.variable(shape, dtype)


def elementwise(kind, dice, shape):
    if kind is ops.Cast:
        return kind(torch.int64)(given(*shape))
    dtype = torch.bool if issubclass(kind, ops.Logical) else torch.float32
    x, other = given(*shape, dtype=dtype), given(*(dice.choice([1, size]) for size in shape), dtype=dtype)
    if kind is ops.Where:
        return kind.of(given(*other.shape, dtype=torch.bool), *dice.shuffled([x, other]))
    takes_one = issubclass(kind, ops.Unary | ops.IsNaN | ops.IsInf | ops.LogicalNot)
    return kind.of(x) if takes_one else dice.either_way(kind, x, other)


def opaque(dice, x, axis):
    others = [other for other in range(3) if other != axis]
    if dice.chance():
        kept = tuple((other, other) for other in others)
        return ops.Opaque("f", f"({{0}} * {{1}}).cumsum({axis})", x.shape, x.dtype, kept, ())(x, given(*x.shape))
    shape = tuple(x.shape[other] for other in others)
    return ops.Opaque("f", f"({{0}} * {{1}}).sum({axis})", shape, x.dtype, tuple(enumerate(others)), ())(x, given())


def sample(kind, dice):
    """A node of this kind, on variables."""
    shape, axis = tuple(dice.randint(3, 4) for _ in range(3)), dice.randrange(3)
    x, (first, second, last) = given(*shape), shape
    if issubclass(kind, ops.Elementwise):
        return elementwise(kind, dice, shape)
    if issubclass(kind, ops.Reduction):
        return kind.over(x, dice.sample(range(3), 1 if issubclass(kind, ops.PlaceOfExtreme) else dice.randint(1, 2)))
    if issubclass(kind, ops.AlongAxis | ops.Flip):
        return kind(axis)(x)
    if issubclass(kind, ops.ComplexView):
        return kind()(given(*shape, 2) if kind is ops.FromPairs else given(*shape, dtype=torch.complex64))
    if issubclass(kind, ops.Fourier):
        parts = [x] if kind is ops.RealFft else [x, given(*shape)]
        return kind()(*parts, given(2 * last - dice.randint(1, 2) if kind is ops.InverseRealFft else last))
    places = [dice.choice([size, size, 2]) for size in shape]
    makers = {
        ops.View: lambda: build.view(given(first, 1, second, last), dice.shuffled([0, 2, 3, None, None])),
        ops.Reshape: lambda: build.reshape(x, dice.choice([(first * second, last), (first, 1, second * last)])),
        ops.Expand: lambda: build.expand(given(*with_size(shape, axis, 1)), shape),
        ops.Narrow: lambda: build.narrow(x, axis, dice.randint(0, 1), shape[axis] - 1, dice.randint(1, 2)),
        ops.Concat: lambda: build.concat([x, given(*with_size(shape, axis, 2))], axis),
        ops.Gather: lambda: build.gather(x, given(*places[: dice.randint(0, 2)], dtype=torch.int64), axis),
        ops.GatherElements: lambda: build.gather_elements(x, given(*places, dtype=torch.int64), axis),
        ops.ScatterElements: lambda: ops.ScatterElements(axis, dice.choice(["none", "add", "mul"]))(
            x, given(*places, dtype=torch.int64), given(*places)
        ),
        ops.CacheWrite: lambda: ops.CacheWrite(axis)(
            x, given(*with_size(shape, axis, 1)), given(*shape[:axis], 1, dtype=torch.int64)
        ),
        ops.SumOfLater: lambda: ops.SumOfLater(axis, dice.chance())(x),
        ops.Opaque: lambda: opaque(dice, x, axis),
        ops.Order: lambda: ops.Order(axis, dice.randint(1, 3), dice.chance())(x),
        ops.Matmul: lambda: build.matmul(x, given(*dice.choice([(), (first,)]), last, 2)),
        ops.Routed: lambda: ops.Routed(True)(x, given(first, second, 1, dtype=torch.int64), given(2, last, 3)),
        ops.LayerNorm: lambda: ops.LayerNorm(0.1)(x, given(last), given(last)),
        ops.Conv: lambda: ops.Conv((axis + 1,), ((2, axis),), (2,), 1)(x, given(2, second, 2), given(2)),
        ops.ConvTranspose: lambda: ops.ConvTranspose((2,), ((1, axis),), (1,), 1)(x, given(second, 2, 2), given(2)),
        ops.AveragePool: lambda: ops.AveragePool((axis + 1,), ((1, 0),), (1,), (2,))(x),
        ops.MaxPool: lambda: ops.MaxPool((1, axis + 1), ((0, 0), (1, 0)), (1, 2), (1, 2))(given(2, *shape)),
        ops.Resize: lambda: ops.Resize((2 * second, 2 * last)[axis % 2 :], dice.chance(), False)(x),
        ops.GeometricWeights: lambda: ops.GeometricWeights(axis, dice.chance())(given(2, *shape)),
        ops.Fused: lambda: ops.Fused.of(RMS_NORM, x=x, weight=given(last), epsilon=0.1),
    }
    return makers[kind]()


def samples(kind):
    """Fewer of the many ops that share their rules. Each comes with values for its arguments."""
    for seed in range(2 if issubclass(kind, ops.Elementwise | ops.Fused) else 8):
        node = sample(kind, dice := Dice(f"{kind.name} {seed}"))
        assert node.is_(kind)
        yield dice, node, dice.feeds(node.args, {})


def value(node, feeds):
    return computed([node], feeds, {})[0]


def each(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.name)


# The ops that take values and give one value. The private one has no PyTorch form.
PLAIN = [
    kind for kind in KINDS if kind in ops.members(ops.Op) and not issubclass(kind, ops.Whole | ops.Result | ops.Checked)
]


@each([kind for kind in (*PLAIN, ops.Fused) if kind is not ops.CacheWrite])  # that one has no source axes
def test_cutting_the_arguments_along_the_source_axes_cuts_the_result(kind):
    checked = 0
    for _, node, feeds in samples(kind):
        whole = value(node, feeds)
        for axis, size in enumerate(node.shape):
            if size > 1 and (sources := node.op.source_axes(node, axis)):
                args = [
                    x if on is None else build.narrow(x, on, 1, size) for x, on in zip(node.args, sources, strict=True)
                ]
                assert_equal(
                    value(cut_along(node, axis, args, size - 1), feeds), whole.narrow(axis, 1, size - 1), node.op
                )
                checked += 1
    assert checked


@each(PLAIN)
def test_a_stacked_node_gives_each_case(kind):
    checked = 0
    for dice, node, feeds in samples(kind):
        for flags in itertools.product([False, True], repeat=len(node.args)):
            if any(flags) and node.op.can_stack(node, flags):
                stacked = {x: given(2, *x.shape, dtype=x.dtype) for x in itertools.compress(node.args, flags)}
                cases = dice.feeds(stacked.values(), {})
                want = [value(node, feeds | {x: cases[new][case] for x, new in stacked.items()}) for case in range(2)]
                together = node.op.stack(node, [stacked.get(x, x) for x in node.args], flags, 2)
                assert_equal(value(together, feeds | cases), torch.stack(want), f"{node.op} {flags}")
                checked += 1
    assert checked


@each([kind for kind in PLAIN if has(kind, "permuted")])
def test_a_permuted_op_does_the_same_in_another_layout(kind):
    for dice, node, feeds in samples(kind):
        axes = tuple(dice.shuffled(range(node.rank)))
        moved = node.op.permuted(node, axes)(*(build.undo_view(x, axes, node.rank) for x in node.args))
        assert_equal(value(moved, feeds).permute(axes), value(node, feeds), f"{node.op} {axes}")


@each([kind for kind in PLAIN if has(kind, "bounds")])
def test_values_within_their_ranges_give_a_result_within_the_bounds(kind):
    for dice, node, feeds in samples(kind):
        for _ in range(20):
            ranges = [sorted(dice.choice([0, 1, 1, 4]) * dice.uniform(-2, 2) for _ in range(2)) for _ in node.args]
            within = {
                x: (3 * feeds[x]).clamp(*ends) if x.dtype.is_floating_point else feeds[x]
                for x, ends in zip(node.args, ranges, strict=True)
            }
            values = value(node, within)
            low, high = node.op.bounds(*ranges)
            assert_equal(values.clamp(low, high), values, f"{ranges} give {low, high}")


@each([ops.View, ops.Reshape, ops.Narrow])
def test_a_write_to_an_alias_lands_where_the_alias_read(kind):
    for dice, node, feeds in samples(kind):
        (source,), new = node.args, build.like(node)
        feeds |= dice.feeds([new], {})
        places = value(node, {source: torch.arange(float(product(source.shape))).reshape(source.shape)})
        written = node.op.written_back(node, source, new)
        assert_equal(value(written, feeds), feeds[source].put(places.long(), feeds[new]), node.op)


def test_a_write_to_a_broadcast_has_no_meaning():
    node = build.expand(source := given(1, 3), (2, 3))
    assert node.op.written_back(node, source, build.like(node)) is None


def test_a_write_at_the_step_is_read_back_there_and_not_a_step_later():
    source, index, new = sequence(3), given(dtype=torch.int64), given(BATCH, 3)
    now, later = (ops.Take(1, 1, offset) for offset in (0, 1))
    written = now.written_back(now(source, index), source, new)
    assert now(written, index) is new
    assert later(written, index) is later(source, index)
