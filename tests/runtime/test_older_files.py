"""Files of Paddle 2.6 lack the attributes that Paddle 3 added, and still train there."""

import numpy as np
import paddle
import pytest
from paddle.nn import functional

from meshpass.files.load import load_job
from meshpass.proto import write_program
from meshpass.runtime import Trainer, export_layer

ADDED = {"output_size", "log_target", "exclusive", "reverse"}


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(4, 4)

    def forward(self, x):
        hidden = paddle.cumprod(self.linear(x), 1).repeat_interleave(2, 1)
        return functional.kl_div(hidden, paddle.full([2, 8], 0.125))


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
    main = load_job(str(tmp_path / "model")).main
    older = main.map_ops(lambda op: op.replace(attrs={name: op.attrs[name] for name in op.attrs.keys() - ADDED}))
    (tmp_path / "model/main.pdmodel").write_bytes(write_program(older))

    trainer = Trainer(tmp_path / "model")
    trainer.set_state(weights)
    trainer.update({"x": np.ones((2, 4), "float32")})
    np.testing.assert_allclose(trainer.state_dict()["linear.weight"], expected, atol=1e-6)
