from small_graphs import assert_keeps_values, assert_left_alone, graph_of, sequence, weight

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import is_static
from seqx.exporter.passes.settle_layout import settle_layout


def test_transposes_around_element_wise_ops_cancel():
    x, y = sequence(3), sequence(3, name="y")
    across = ops.Tanh.of(ops.Add.of(build.transpose(x), build.transpose(y)))
    assert settle_layout(graph_of(build.transpose(across))).outputs == (ops.Tanh.of(ops.Add.of(x, y)),)


def test_an_axis_follows_the_layout():
    x = sequence(3)
    graph = graph_of(build.transpose(ops.Softmax(1)(build.transpose(x))))
    assert settle_layout(graph).outputs == (ops.Softmax(2)(x),)


def test_a_weight_on_the_left_moves_to_the_right():
    x, w = sequence(3), weight(4, 3)
    (output,) = settle_layout(graph_of(build.transpose(build.matmul(w, build.transpose(x))))).outputs
    assert output.is_(ops.Matmul)
    assert output.args[0] is x


def test_a_product_over_the_moved_axis_is_left_alone():
    assert_left_alone(settle_layout, build.matmul(build.move_axis(sequence(3, 4), 2, 3), weight(3, 5)))


def random_step(dice, x):
    axis, width = dice.randrange(x.rank), x.shape[-1]
    forms = [
        dice.pointwise(x),
        dice.choice([ops.Softmax, ops.Cumsum, ops.Flip])(axis)(x),
        ops.Sub.of(x, dice.choice([ops.Mean, ops.Amax]).over(x, [axis])),
        build.concat([x, ops.Tanh.of(x)], axis),
    ]
    if is_static(width):
        forms.append(build.matmul(x, dice.weight(width, 3)))
        forms.append(ops.LayerNorm(0.1)(x, dice.weight(width), dice.weight(width)))
    if is_static(x.shape[-2]):
        forms.append(build.matmul(dice.weight(2, x.shape[-2]), x))
    return dice.choice(forms)


def random_graph(dice):
    x = sequence(2, 3)
    for _ in range(3):
        x = random_step(dice, build.view(x, dice.shuffled(range(x.rank))))
    return graph_of(x)


def test_values_are_kept():
    assert_keeps_values(settle_layout, random_graph, 50)
