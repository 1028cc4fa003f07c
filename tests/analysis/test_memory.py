import pytest

import meshpass
from meshpass.analysis.memory import Timeline
from meshpass.ir import Role, build, make_op
from support.peak import real_peak
from support.replays import recomputed
from support.sketch import op, program, runs, tensor

BATCH = 10
TENSOR = BATCH * 16 * 4


def alive(*blocks):
    """How many tensors there are while each op runs."""
    return [size / TENSOR for size in Timeline(program(*blocks), BATCH).alive()]


def test_a_value_lives_until_the_op_after_its_last_reader():
    assert alive([op("relu", out, source) for source, out in ("xa", "ab", "bc", "cd")]) == [2, 3, 3, 3]


def test_state_is_alive_throughout():
    found = Timeline(program([op("elementwise_add", "a", "x", "w")], declare=[weight()]), BATCH)
    assert (found.state, found.peak()) == ({"w": 64}, 64 + 2 * TENSOR)


def weight():
    return tensor("w", shape=(16,), persistable=True)


@pytest.mark.parametrize(("gradient", "count"), [("reduce_sum_grad", 3), ("reduce_max_grad", 4)])
def test_reading_only_a_shape_keeps_nothing_alive(gradient, count):
    last = make_op(gradient, {"X": "x", "Out@GRAD": "b"}, {"X@GRAD": "c"}, Role.BACKWARD)
    assert alive([op("relu", "a", "x"), op("relu", "b", "a"), last])[-1] == count


def test_holding_an_op_back_allocates_nothing():
    assert alive([build.hold_back(["a"], ["x"], Role.BACKWARD), op("relu", "a", "x")]) == [1, 2]


def test_a_blocks_ops_count_where_it_runs():
    assert alive([runs(1), op("relu", "b", "a")], [op("relu", "a", "x")]) == [1, 2, 3]


@pytest.mark.parametrize("prepare", [lambda serial: serial, recomputed], ids=["serial", "recomputed"])
def test_the_peak_is_close_to_paddles(model, prepare):
    folder = prepare(model("gpt"))
    # Only in the first step does the figure not depend on how Paddle's threads are scheduled.
    assert Timeline(meshpass.load(folder).main, 512).peak() == pytest.approx(real_peak(folder, 512, steps=1), rel=0.2)
