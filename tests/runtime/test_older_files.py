"""Files of Paddle 2.6 lack the attributes that Paddle 3 added, and still train there."""

import numpy as np
import paddle
import pytest
from paddle.nn import functional

from meshpass.files.load import load_job
from meshpass.proto import write_program
from meshpass.runtime import Trainer, export_layer
from meshpass.runtime.backend import framework, is_paddle3, static_mode
from support.commands import report, run
from support.launcher import skip_unless_isolated

FILES = "startup.pdmodel", "main.pdmodel"
ADDED = {"output_size", "log_target", "exclusive", "reverse"}


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(4, 4)

    def forward(self, x):
        hidden = paddle.cumprod(self.linear(x), 1).repeat_interleave(2, 1)
        return functional.kl_div(hidden, paddle.full([2, 8], 0.125))


def make_older(folder):
    main = load_job(str(folder)).main
    older = main.map_ops(lambda op: op.replace(attrs={name: op.attrs[name] for name in op.attrs.keys() - ADDED}))
    (folder / "main.pdmodel").write_bytes(write_program(older))


@pytest.mark.paddle3
def test_gradient_ops_take_the_defaults_of_attributes_that_they_lack(tmp_path):
    with paddle.base.dygraph.guard():
        layer = Model()
        optimizer = paddle.optimizer.SGD(1.0, parameters=layer.parameters())
        export_layer(layer, [paddle.static.InputSpec([2, 4])], optimizer, tmp_path / "model")
        weights = {key: value.numpy() for key, value in layer.state_dict().items()}
        layer(paddle.ones([2, 4])).backward()
        optimizer.step()
        expected = layer.linear.weight.numpy()
    make_older(tmp_path / "model")

    trainer = Trainer(tmp_path / "model")
    trainer.set_state(weights)
    trainer.update({"x": np.ones((2, 4), "float32")})
    np.testing.assert_allclose(trainer.state_dict()["linear.weight"], expected, atol=1e-6)


class Distilled(Model):
    def forward(self, x):
        return functional.kl_div(functional.log_softmax(self.linear(x)), functional.softmax(x), "batchmean")


@pytest.mark.paddle3
@pytest.mark.skipif(not is_paddle3(), reason="Paddle 2.6 runs its own files")
def test_replicas_train_a_file_that_plain_paddle_3_cannot_run(tmp_path):
    skip_unless_isolated()
    serial = tmp_path / "model"
    with paddle.base.dygraph.guard():
        layer = Distilled()
        optimizer = paddle.optimizer.SGD(1.0, parameters=layer.parameters())
        export_layer(layer, [paddle.static.InputSpec([None, 4])], optimizer, serial)
    make_older(serial)
    with static_mode(), paddle.static.scope_guard(paddle.static.Scope()):
        executor = paddle.static.Executor(paddle.CPUPlace())
        startup, main = (framework.Program.parse_from_string((serial / name).read_bytes()) for name in FILES)
        executor.run(startup)
        with pytest.raises(RuntimeError, match="log_target"):
            executor.run(main, {"x": np.ones((2, 4), "float32")})

    run("apply", serial, "--mesh", "dp=2", "-p", "data-parallel", "--strict", "-o", tmp_path / "job")
    assert report("verify", serial, tmp_path / "job", "--launch", "--updates", 2)["verdict"] == "equal"
