"""`export_layer`, held to dynamic training. test_launcher.py takes its weights across a mesh."""

import numpy as np
import paddle
import pytest
from paddle import nn, optimizer
from paddle.regularizer import L2Decay
from paddle.static import InputSpec

from meshpass import MeshpassError
from meshpass.runtime import Trainer, export, export_layer, layer_startup
from meshpass.runtime.backend import is_paddle3
from support import layers
from support.commands import contents, passes, report, rewrite, run
from support.layers import ROWS, Regression

pytestmark = pytest.mark.paddle3


@pytest.fixture(autouse=True)
def _dynamic_mode():
    with paddle.base.dygraph.guard():
        paddle.seed(0)
        yield


def regression(make, body=None, **settings):
    layer = Regression(body, **settings)
    return layer, ROWS, make(layer)


def sgd(layer, **settings):
    return optimizer.SGD(0.1, layer.parameters(), **settings)


def groups(layer, **settings):
    return [{"params": layer.first.parameters(), **settings}, {"params": layer.last.parameters()}]


def adamw_groups(layer):
    given = groups(layer, learning_rate=0.3, weight_decay=0.5, beta1=0.5)
    return optimizer.AdamW(0.1, parameters=given, grad_clip=nn.ClipGradByGlobalNorm(0.1), epsilon=1e-2)


def momentum_groups(layer):
    given = groups(layer, momentum=0.3, weight_decay=0.2, grad_clip=nn.ClipGradByNorm(0.1))
    return optimizer.Momentum(0.1, parameters=given, weight_decay=0.05)


def lamb(layer):
    spared = layer.last.weight.name
    return optimizer.Lamb(
        0.1, 0.5, parameters=layer.parameters(), exclude_from_weight_decay_fn=lambda p: p.name == spared
    )


def stepped():
    layer, inputs, update = regression(lambda layer: optimizer.Adam(0.05, parameters=layer.parameters()))
    layers.train(layer, update, layers.batches(inputs, 2))
    return layer, inputs, update


def hooked():
    layer, inputs, update = regression(sgd)
    layer.register_forward_post_hook(lambda _layer, _inputs, loss: loss * 3)
    return layer, inputs, update


class Tables(nn.Layer):
    def __init__(self):
        super().__init__()
        values = np.array([0, 1, 1, 0, 1, 1])
        self.flags, self.small = paddle.to_tensor(values > 0), paddle.to_tensor(values.astype("uint8"))
        self.precise, self.ones = paddle.to_tensor(values / 3 + 0.1), paddle.ones([6], "bool")
        self.register_buffer("order", paddle.to_tensor([5, 4, 3, 2, 1, 0]))

    def forward(self, x):
        x = paddle.gather(x, self.order, axis=1) * self.flags.astype("float32") * self.ones.astype("float32")
        return x + self.small.astype("float32") + self.precise.astype("float32")


class Taught(nn.Layer):
    """One buffer is a running mean, and one is overwritten unread."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(6, 6)
        self.register_buffer("centre", paddle.zeros([6]))
        self.register_buffer("last", paddle.zeros([6]))

    def forward(self, x):
        with paddle.no_grad():
            target = self.teacher(x)
            self.centre = 0.9 * self.centre + 0.1 * self.teacher.weight[0]
            self.last = 2 * self.centre
        return x - target + self.centre


class Rescaled(nn.Layer):
    """The backward pass needs each value that the buffer had."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", paddle.ones([6]))

    def forward(self, x):
        x = x * self.scale
        self.scale = 0.5 * self.scale + 0.2
        x = x * self.scale
        self.scale = self.scale + 0.1
        return x


def twice(normalised):
    layer = normalised(nn.Linear(6, 6))
    return nn.Sequential(layer, nn.Tanh(), layer)


class Sized(Regression):
    """`to_static` leaves these functions as they are, so that they would take -1 for the batch's size."""

    @staticmethod
    @paddle.jit.not_to_static
    def mean(x):
        return x.sum() / x.shape[0]

    def forward(self, x, y):
        scores = self.first(x)
        target = nn.functional.softmax(scores * 2).detach()
        divergence = nn.KLDivLoss("batchmean")(nn.functional.log_softmax(scores), target)
        return divergence + self.mean((self.last(scores) - y) ** 2)


class Counted(Regression):
    """What the refusal of `if count == 0` advises."""

    def forward(self, x, y):
        mask = (y > 0.5).astype("float32")
        count = mask.sum()
        return (self.last(self.first(x)) ** 2 * mask).sum() / (count + (count == 0).astype(count.dtype))


def with_sgd(layer):
    return layer, ROWS, sgd(layer)


CASES = {
    "a buffer that is assigned after it is used": lambda: regression(sgd, Rescaled()),
    "weight_norm": lambda: regression(sgd, twice(nn.utils.weight_norm)),
    "open sizes in code that is not converted": lambda: with_sgd(Sized()),
    "a count that may be zero": lambda: with_sgd(Counted()),
    "no_grad and buffers that change": lambda: regression(sgd, Taught()),
    "decoder": layers.decoder,
    "groups of AdamW": lambda: regression(adamw_groups),
    "groups of Momentum": lambda: regression(momentum_groups),
    "settings of a parameter": lambda: regression(
        lambda layer: sgd(layer, weight_decay=0.1, grad_clip=nn.ClipGradByGlobalNorm(0.1)),
        learning_rate=0.2,
        regularizer=L2Decay(0.7),
        need_clip=False,
    ),
    "clip by value": lambda: regression(lambda layer: sgd(layer, grad_clip=nn.ClipGradByValue(0.05))),
    "some parameters": lambda: regression(lambda layer: sgd(layer.last)),
    "Lamb": lambda: regression(lamb),
    "batch norm": lambda: regression(sgd, nn.BatchNorm1D(6)),
    "buffers of each dtype": lambda: regression(sgd, Tables()),
    "stepped": stepped,
    "hook": hooked,
}
if is_paddle3():  # Paddle 2.6 saves an `mv`, which is outside the op table
    CASES["spectral_norm"] = lambda: regression(sgd, twice(nn.utils.spectral_norm))


def assert_equal_weights(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, atol=tolerance, err_msg=key, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_the_export_trains_as_the_layer_does(case, tmp_path):
    layer, inputs, update = CASES[case]()
    export_layer(layer, inputs, update, tmp_path)
    trainer, batches = Trainer(tmp_path), layers.batches(inputs)
    trainer.set_state(layer.state_dict())
    assert list(map(trainer.update, batches)) == pytest.approx(layers.train(layer, update, batches), rel=1e-4)
    assert_equal_weights(trainer.state_dict(), layers.weights(layer))
    run("check", tmp_path)
    run("verify", tmp_path, rewrite(tmp_path, "--mesh", "dp=2", "-p", "sharding:stage=2"))


@pytest.mark.skipif(not is_paddle3(), reason="Paddle 2.6 refuses to build its backward pass")
@pytest.mark.parametrize("missing", ["weight_attr", "bias_attr"])
def test_a_batch_norm_trains_its_only_parameter(missing, tmp_path):
    """As it does beside one that never moves. On a CPU, Paddle 3.3 itself gives it no gradient."""
    export_layer(*regression(sgd, nn.BatchNorm1D(6, **{missing: False})), tmp_path)
    layer, inputs, update = regression(sgd, nn.BatchNorm1D(6, **{missing: paddle.ParamAttr(learning_rate=0.0)}))
    trainer, batches, absent = Trainer(tmp_path), layers.batches(inputs), f"body.{missing.removesuffix('_attr')}"
    trainer.set_state({key: value for key, value in layers.weights(layer).items() if key != absent})
    assert list(map(trainer.update, batches)) == pytest.approx(layers.train(layer, update, batches), rel=1e-4)
    run("verify", tmp_path, rewrite(tmp_path, "-p", "recompute"))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    with paddle.base.dygraph.guard():
        export_layer(*layers.decoder(), folder)
    return folder


def test_every_pass_takes_the_folder_as_it_is(exported):
    specs = "tensor-parallel", "amp:level=o2,dtype=bfloat16", "recompute", "sharding:stage=3", "gradient-merge:steps=2"
    job = rewrite(exported, "--mesh", "dp=2,mp=2", *passes(*specs))
    assert report("check", job)["findings"] == []
    assert report("verify", exported, job)["verdict"] == "equal"


@pytest.mark.parametrize("specs", [(), ("amp:level=o2", "gradient-merge:steps=2")])
def test_no_step_runs_before_all_weights_are_given(exported, specs, tmp_path):
    job, (batch,) = rewrite(exported, *passes(*specs)) if specs else exported, layers.batches(layers.TOKENS, 1)
    trainer, given = Trainer(job), layers.weights(layers.Decoder())
    trainer.set_state({key: value for key, value in given.items() if key != "pooler.bias"})
    for call in (
        trainer.update,
        trainer.evaluate,
        lambda _: trainer.state_dict(),
        lambda _: trainer.save(tmp_path / "x"),
    ):
        with pytest.raises(MeshpassError, match=r"lacks the layer's weights for pooler\.bias\. Call set_state"):
            call(batch)
    trainer.set_state({"pooler.bias": given["pooler.bias"]})
    trainer.save(tmp_path / "saved.npz")
    resumed = Trainer(job)
    resumed.load(tmp_path / "saved.npz")
    assert_equal_weights(resumed.state_dict(), given, 1e-3 if specs else 0)  # a frozen weight has no fp32 master


def test_a_tied_weight_takes_either_key_but_not_two_values(exported):
    trainer, given = Trainer(exported), layers.weights(layers.Decoder())
    with pytest.raises(MeshpassError, match=r"embedding\.weight and head\.weight are one tensor"):
        trainer.set_state(given | {"head.weight": given["head.weight"] + 1})
    trainer.set_state({key: value for key, value in given.items() if key != "embedding.weight"})
    np.testing.assert_equal(trainer.state_dict(), given)


def test_a_schedule_must_be_followed_in_python(tmp_path):
    schedule = optimizer.lr.LinearWarmup(0.2, 2, 0.0, 0.2)
    layer, inputs, update = regression(lambda layer: optimizer.SGD(schedule, layer.parameters()), learning_rate=0.5)
    export_layer(layer, inputs, update, tmp_path)
    run("verify", tmp_path, rewrite(tmp_path, "-p", "gradient-merge:steps=2"))
    trainer, batches = Trainer(tmp_path), layers.batches(inputs)
    trainer.set_state(layer.state_dict())
    with pytest.raises(MeshpassError, match=r"LRScheduler.*Call set_learning_rate"):
        trainer.update(batches[0])
    for batch in batches:
        trainer.set_learning_rate(schedule())
        trainer.update(batch)
        layers.train(layer, update, [batch])
        schedule.step()
    assert_equal_weights(trainer.state_dict(), layers.weights(layer))


def test_inputs_may_go_by_keyword(tmp_path):
    layer, _, update = regression(sgd)
    export_layer(layer, {"y": InputSpec([None, 1]), "x": InputSpec([None, 4], name="rows")}, update, tmp_path)
    trainer, (batch,) = Trainer(tmp_path), layers.batches(ROWS, 1)
    trainer.set_state(layer.state_dict())
    assert [trainer.update({"rows": batch["x"], "y": batch["y"]})] == pytest.approx(
        layers.train(layer, update, [batch])
    )


def test_a_table_that_layers_repeat_is_stored_once_and_too_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(layer_startup, "_MOST_LISTED", 3 * 16 + 12)  # cos, sin, the mask and the prior
    export_layer(*layers.decoder(), tmp_path)
    monkeypatch.setattr(layer_startup, "_MOST_LISTED", 3 * 16 + 11)
    with pytest.raises(MeshpassError, match=r"more than 59 values\. The largest is blocks\.0\.cos"):
        export_layer(*layers.decoder(), tmp_path, force=True)


def snapshot(layer, update):
    def described(value):
        if isinstance(value, dict):
            return {key: described(each) for key, each in value.items()}
        if isinstance(value, list | set):
            return list(map(described, value))
        return (id(value), value.name, value.numpy().tolist()) if isinstance(value, paddle.Tensor) else id(value)

    owners = [*layer.sublayers(include_self=True), update, *layer.parameters()]
    paddles = paddle.in_dynamic_mode(), id(paddle.static.default_main_program())
    return [described(vars(owner)) for owner in owners], paddles, paddle.get_rng_state()[0].current_seed()


@pytest.mark.parametrize("fails", [False, True])
def test_the_layer_the_optimizer_and_paddle_are_left_as_they_were(fails, tmp_path):
    layer, inputs, update = layers.decoder()
    layers.train(layer, update, layers.batches(inputs, 1))
    before = snapshot(layer, update)
    if fails:
        with pytest.raises(MeshpassError, match=r"could not trace the layer: .*layers\.py.*in forward"):
            export_layer(layer, [inputs[0], InputSpec([None, 3, 3, 3, 3], "int64")], update, tmp_path / "model")
        assert contents(tmp_path) == {}
    else:
        export_layer(layer, inputs, update, tmp_path)
    assert snapshot(layer, update) == before


class Unusual(nn.Layer):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("total", paddle.zeros([6]))

    def forward(self, x):
        if self.how == "in place":
            self.total.add_(x.mean(0).detach())
        elif self.how == "slice":
            self.total[0] = self.total[0] + x.mean().detach()
        elif x.mean() > 0:
            x = x * 2
        return x + self.total


def test_an_in_place_call_is_warned_of(tmp_path, caplog):
    export_layer(*regression(sgd, Unusual("in place")), tmp_path)
    assert "the layer calls add_, which changes nothing in place" in caplog.text


def test_what_this_paddle_would_get_wrong_is_refused(tmp_path):
    how = "branch" if is_paddle3() else "slice"
    message = {"branch": r"gradient of an `if`.*test_export_layer\.py", "slice": r"a slice of body\.total"}[how]
    with pytest.raises(MeshpassError, match=message):
        export_layer(*regression(sgd, Unusual(how)), tmp_path)


def test_a_script_in_static_mode_stays_in_it(tmp_path):
    given = regression(sgd)
    with paddle.base.framework._dygraph_guard(None):
        export_layer(*given, tmp_path)
        assert not paddle.in_dynamic_mode()
    run("check", tmp_path)


def test_what_cannot_be_exported_is_refused_by_name(tmp_path):
    layer, inputs, update = regression(sgd)
    half, loaded, frozen = Regression(), stepped(), Regression()
    half.register_buffer("scale", paddle.to_tensor(np.ones(1, "float16")))
    (waiting := optimizer.Adam(parameters=loaded[0].parameters())).set_state_dict(loaded[2].state_dict())
    for each in frozen.parameters():
        each.stop_gradient = True
    for given, message in [
        ((layer.forward, inputs, update), "not a paddle.nn.Layer"),
        ((layer, inputs[0], update), "a list or a dict of InputSpecs"),
        ((layer, [inputs[0], np.ones(1)], update), "the input y is a ndarray"),
        ((layer, [inputs[0], inputs[0]], update), "two inputs are named x"),
        ((layer.last, [InputSpec([None, 6], name="bias")], sgd(layer.last)), "bias names both an input and a tensor"),
        ((layer.first, inputs[:1], sgd(layer.first)), r"loss first, .* the shape \[-1, 6\]"),
        ((layer, inputs, sgd(Regression())), "which is not in the layer's state_dict"),
        ((layer, inputs, optimizer.LBFGS(parameters=layer.parameters())), "is a LBFGS, whose step runs in Python"),
        ((loaded[0], inputs, waiting), "applies only at its next step"),
        ((frozen, inputs, sgd(frozen)), "depends on no parameter"),
        ((half, inputs, sgd(half)), r"scale is float16.*-p amp"),
    ]:
        with pytest.raises(MeshpassError, match=message):
            export_layer(*given, tmp_path / "model")
    assert contents(tmp_path) == {}
    export_layer(layer, inputs, update, tmp_path)
    with pytest.raises(MeshpassError, match="Pass force=True"):
        export_layer(layer, inputs, update, tmp_path)


def test_export_takes_a_static_program_of_either_paddle(tmp_path):
    with paddle.base.framework._dygraph_guard(None):
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup), paddle.static.scope_guard(paddle.static.Scope()):
            loss = Regression()(*(paddle.static.data(spec.name, spec.shape) for spec in ROWS))
            optimizer.Adam(0.1).minimize(loss)
            with pytest.raises(MeshpassError, match="startup has a backward pass"):
                export(startup, main, tmp_path)
            (tmp_path / "main.pdmodel").write_text("an earlier export, which would be read before main.json")
            export(main, startup, tmp_path, force=True)
            executor, batches = paddle.static.Executor(paddle.CPUPlace()), layers.batches(ROWS)
            executor.run(startup)
            trainer = Trainer(rewrite(tmp_path, "-p", "gradient-merge:steps=2"))
            trainer.set_state(main.state_dict())
            expected = [executor.run(main, batch, [loss])[0].item() for batch in batches]
    suffix = "json" if is_paddle3() else "pdmodel"
    assert contents(tmp_path).keys() == {f"main.{suffix}", f"startup.{suffix}"}
    assert list(map(trainer.update, batches)) == pytest.approx(expected, rel=1e-5)
    assert trainer.state_dict().keys() == trainer.state().keys()
