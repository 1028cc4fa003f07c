"""The kernels of layers give what real Paddle gives, as single ops and as Paddle's layers call them."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional
from simulate.cases_nn import LSTM, PLAIN

from meshpass.proto import read_program, write_program
from meshpass.simulate.machine import RunError
from support.kernels import NoKernelError, assert_like_paddle, simulate
from support.op_runner import Case, Draw

LENGTHS, LABELS = np.array([4, 1, 3]), np.array([[2], [0], [1]])


def build(layer, shape):
    """The program of a loss that weighs each element of the layer's results differently, and its inputs."""
    paddle.enable_static()
    main = paddle.static.Program()
    with paddle.static.program_guard(main, paddle.static.Program()), paddle.utils.unique_name.guard():
        x = paddle.static.create_parameter(shape, "float32")
        results = paddle.utils.flatten(layer(x))
        terms = [(out * paddle.static.data(f"weight{i}", out.shape)).sum() for i, out in enumerate(results)]
        loss = paddle.add_n(terms)
        gradients = [grad.name for _, grad in paddle.static.append_backward(loss)]
    random = np.random.default_rng(0)
    values = {"lengths": LENGTHS, "labels": LABELS}
    for var in main.list_vars():
        if var.is_parameter or var.name.startswith("weight"):
            values[var.name] = random.uniform(-0.6 if getattr(var, "trainable", True) else 0.1, 0.6, var.shape).astype(
                "float32"
            )
    return read_program(main.desc.serialize_to_string()), values, [loss.name, *gradients]


def in_paddle(program, values, names):
    scope, variables = paddle.static.Scope(), program.blocks[0].vars
    feed = {name: value for name, value in values.items() if name in variables and not variables[name].persistable}
    for name in values.keys() - feed:
        scope.var(name).get_tensor().set(values[name], paddle.CPUPlace())
    parsed = paddle.static.Program.parse_from_string(write_program(program))
    return dict(zip(names, paddle.static.Executor(paddle.CPUPlace()).run(parsed, feed, names, scope=scope)))


def assert_layer_like_paddle(layer, shape):
    program, values, results = build(layer, shape)
    ops = program.blocks[0].ops
    results += [name for op in ops for name in op.writes if name in values]  # running statistics
    actual = simulate(program, ops, values)
    for name, expected in in_paddle(program, values, results).items():
        np.testing.assert_allclose(actual[name], expected, 1e-4, 1e-5, err_msg=name, strict=True)


@pytest.mark.parametrize("case", PLAIN, ids=lambda case: case.type)
def test_kernel_is_like_paddle(case):
    assert_like_paddle(case)


def test_rnn_is_like_paddle_but_for_its_scratch_space():
    program, values = LSTM.build()
    ops, random = program.blocks[0].ops, np.random.default_rng(1)
    results = [*ops[0].outputs["Out"], *ops[0].outputs["State"]]
    for name in results:
        values[name + "@GRAD"] = random.uniform(-1, 1, program.blocks[0].vars[name].shape).astype("float32")
    actual = simulate(program, ops, values)
    for name, expected in in_paddle(program, values, [*results, *ops[1].writes]).items():
        np.testing.assert_allclose(actual[name], expected, 1e-4, 1e-5, err_msg=name, strict=True)


def lengths():
    return paddle.static.data("lengths", LENGTHS.shape, "int64").astype("int32")


def labels():
    return paddle.static.data("labels", LABELS.shape, "int64")


RECURRENT = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.SimpleRNN,
    "relu": lambda *sizes, **options: nn.SimpleRNN(*sizes, activation="relu", **options),
}


def recurrent(kind, layers, directions, *, uneven):
    def layer(x):
        shape = [layers * directions, 3, 5]
        first = [paddle.static.create_parameter(shape, "float32") for _ in range(2 if kind == "lstm" else 1)]
        network = RECURRENT[kind](2, 5, num_layers=layers, direction="bidirect" if directions == 2 else "forward")
        return network(x, first if kind == "lstm" else first[0], lengths() if uneven else None)

    return layer


@pytest.mark.parametrize("kind", RECURRENT)
@pytest.mark.parametrize(("directions", "uneven"), [(1, True), (2, False)])
def test_recurrent_layer(kind, directions, uneven):
    assert_layer_like_paddle(recurrent(kind, 2, directions, uneven=uneven), [3, 4, 2])


@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
def test_backward_sweep_over_uneven_lengths_has_the_slopes_of_paddles_loss(kind):
    """On a CPU, Paddle 2.6's own gradient is wrong here unless the first state is zero."""
    program, values, (loss, *gradients) = build(recurrent(kind, 1, 2, uneven=True), [3, 4, 2])
    actual = simulate(program, program.blocks[0].ops, values)
    np.testing.assert_allclose(actual[loss], in_paddle(program, values, [loss])[loss], 1e-4, 1e-5)
    for gradient in gradients:
        name, length = gradient.removesuffix("@GRAD"), np.linalg.norm(actual[gradient])
        step = actual[gradient] / length * 0.01
        high, low = (in_paddle(program, values | {name: values[name] + by}, [loss])[loss] for by in (step, -step))
        np.testing.assert_allclose(length, (high - low) / 0.02, 2e-3, err_msg=name)


def evaluating(layer):
    layer.eval()
    return layer


def assigning(index, value):
    return lambda x: paddle.static.setitem(x * 2, index, value(x) if callable(value) else value)


LAYERS = {
    "a number set in a range": assigning((slice(None), slice(1, -1)), 0.5),
    "numbers set in a row": assigning(-1, np.float32([3, 4])),
    "a tensor set in a column": assigning((slice(None), 2), lambda x: x[:, 0]),
    "a tensor broadcast over every other row": assigning(slice(0, None, 2), lambda x: x[1:2, :, :1]),
    "a tensor set backwards": assigning((slice(None), slice(3, 0, -2)), lambda x: x[:, :2]),
    "a number set in an empty range": assigning((slice(None), slice(2, 2)), 0.5),
    "lstm outputs alone": lambda x: nn.LSTM(2, 5)(x)[0],
    "lstm hidden state alone": lambda x: nn.LSTM(2, 5)(x)[1][0],
    "lstm cell state alone": lambda x: nn.LSTM(2, 5)(x)[1][1],
    "gru from zeros": lambda x: nn.GRU(2, 5, 2, "bidirect")(x, sequence_length=lengths()),
    "frozen batch norm": lambda x: nn.BatchNorm1D(2, use_global_stats=True, data_format="NLC")(x),
    "batch norm under test": lambda x: evaluating(nn.BatchNorm1D(4, epsilon=1e-3))(x),
    "indexing": lambda x: (x[::-1], x[:, -1], x[:, 3:0:-2, None]),
    "conv1d": lambda x: nn.Conv1D(4, 2, 2, padding=1, padding_mode="reflect")(x),
    "smoothed labels": lambda x: functional.label_smooth(functional.one_hot(labels(), 4)) * x[:, None, :, 1],
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    assert_layer_like_paddle(LAYERS[name], [3, 4, 2])


SELECTIONS = {
    "masked_select": paddle.masked_select,
    "where_index and gather_nd": lambda x, mask: paddle.gather_nd(x, paddle.nonzero(mask)),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_by_a_mask(name):
    assert_layer_like_paddle(lambda x: SELECTIONS[name](x, x > 0).square().mean(), [3, 4, 2])


@pytest.mark.parametrize("name", SELECTIONS)
def test_an_empty_selection(name):
    """Paddle 2.6 fails in the gradient of an empty masked_select, so the oracle for both is where_index."""

    def layer(select):
        return lambda x: paddle.concat([select(x, x > 9), x.flatten()]).square().sum()

    program, values, _ = build(layer(SELECTIONS[name]), [3, 4, 2])
    actual = simulate(program, program.blocks[0].ops, values)
    for result, expected in in_paddle(*build(layer(SELECTIONS["where_index and gather_nd"]), [3, 4, 2])).items():
        np.testing.assert_allclose(actual[result], expected, 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("layer", "equivalent"),
    [
        (
            lambda x: paddle.gather(x, labels().flatten(), 1),
            lambda x: paddle.index_select(x, labels().flatten(), 1),
        ),
        (
            lambda x: paddle.static.nn.group_norm(x, 1, param_attr=False, bias_attr=False),
            lambda x: functional.layer_norm(x, [4, 2]),
        ),
    ],
    ids=["gather along an inner axis", "group norm with no scale"],
)
def test_gradient_that_paddle_gets_wrong_on_a_cpu_is_that_of_an_equivalent_op(layer, equivalent):
    program, values, (_, gradient) = build(layer, [3, 4, 2])
    expected = in_paddle(*build(equivalent, [3, 4, 2]))
    actual = simulate(program, program.blocks[0].ops, values)
    np.testing.assert_allclose(actual[gradient], expected[gradient], 1e-4, 1e-5)


def test_dropout_between_recurrent_layers_is_refused():
    program, values, _ = build(lambda x: nn.GRU(2, 5, num_layers=2, dropout=0.5)(x), [3, 4, 2])
    with pytest.raises(NoKernelError, match="dropout_prob"):
        simulate(program, program.blocks[0].ops, values)


@pytest.mark.parametrize("index", [-2, 4])
@pytest.mark.parametrize(
    ("op_type", "slots", "outputs"),
    [("lookup_table_v2", ("W", "Ids"), "Out"), ("softmax_with_cross_entropy", ("Logits", "Label"), "Softmax Loss")],
)
def test_index_out_of_range_stops_the_run(op_type, slots, outputs, index):
    inputs = dict(zip(slots, [(4, 4), Draw((4, 1), index, index + 1, "int64")]))
    program, values = Case(op_type, inputs, outputs, gradient=False).build()
    with pytest.raises(RunError, match=f"the index {index} is not between 0 and 3"):
        simulate(program, program.blocks[0].ops, values)
