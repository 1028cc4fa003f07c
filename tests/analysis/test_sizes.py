from meshpass.analysis.sizes import Sizes
from support.sketch import op, program, tensor


def sizes(*ops, declare=()):
    return Sizes(ops, program(ops, declare=declare).vars)


def test_an_open_size_follows_the_ops():
    found = sizes(op("relu", "a", "x"), op("elementwise_add", "b", "a", "w"), declare=[tensor("w", shape=(16,))])
    assert found.equal("x", "b")


def test_either_of_two_open_sizes_may_be_broadcast():
    found = sizes(op("elementwise_add", "a", "x", "y"), op("elementwise_mul", "b", "a", "y"))
    assert not any(found.equal(*pair) for pair in ("xy", "ax", "ay"))
    assert found.equal("a", "b")


def test_an_open_size_may_be_broadcast_to_a_fixed_one():
    assert not sizes(op("elementwise_add", "a", "x", "w"), declare=[tensor("w", shape=(3, 16))]).equal("a", "x")


def test_nothing_is_known_across_an_unknown_op_or_a_seam():
    found = sizes(op("mystery", "a", "x"), op("concat", "b", ["x", "x"], axis=0))
    assert not found.equal("a", "x")
    assert not found.equal("b", "x")


def test_a_variable_that_is_overwritten_may_change_its_size():
    assert not sizes(op("relu", "a", "x"), op("mystery", "x", "y"), op("relu", "b", "x")).equal("a", "b")
