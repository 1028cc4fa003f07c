from meshpass.analysis.shapes import Shapes
from support.sketch import op, program, tensor


def follow(*ops, declare=()):
    shapes = Shapes(program(ops, declare=declare))
    shapes.follow(ops)
    return shapes.symbolic


def test_an_open_size_follows_the_ops():
    shape = follow(op("relu", "a", "x"), op("elementwise_add", "b", "a", "w"), declare=[tensor("w", shape=(16,))])
    assert shape("x") == shape("b")


def test_either_of_two_open_sizes_may_be_broadcast():
    shape = follow(op("elementwise_add", "a", "x", "y"), op("elementwise_mul", "b", "a", "y"))
    assert len({shape("x"), shape("y"), shape("a")}) == 3
    assert shape("a") == shape("b")
