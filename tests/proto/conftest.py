import pytest


@pytest.fixture(scope="session")
def paddle_pb():
    """Paddle's own schema."""
    from paddle.base.proto import framework_pb2

    return framework_pb2


@pytest.fixture(scope="session")
def saved():
    """A training program with sub-blocks, as Paddle saves it."""
    import paddle

    paddle.enable_static()
    main = paddle.static.Program()
    with paddle.utils.unique_name.guard(), paddle.static.program_guard(main, paddle.static.Program()):
        hidden = paddle.static.nn.fc(paddle.static.data("x", [-1, 4]), 3)
        loss = paddle.static.nn.cond(hidden.sum() > 0, lambda: hidden.mean(), lambda: (hidden * 2).mean())
        paddle.optimizer.Adam().minimize(loss)
    return main.desc.serialize_to_string()
