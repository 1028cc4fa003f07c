"""`cut` at an op type, with new names, and from a training program to a model that Paddle serves."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import meshpass
from meshpass.runtime import Trainer, export_layer
from support import descs
from support.commands import refusal, run
from support.inference import batch, results_of, saved, serve


@pytest.fixture
def cut(tmp_path):
    def made(path, options):
        out = tmp_path / f"{len(list(tmp_path.iterdir()))}/model.pdmodel"
        run("apply", path, "-p", f"cut:{options}", "-o", out)
        run("check", out)
        return out

    return made


def predict(path, feed):
    config = paddle.inference.Config(str(path), str(path.with_suffix(".pdiparams")))
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(feed[name])
    predictor.run()
    return {name: predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()}


def call(path, *arguments):
    with paddle.base.dygraph.guard():
        layer = paddle.jit.load(str(path.with_suffix("")))
        layer.eval()
        return [result.numpy() for result in paddle.utils.flatten(layer(*map(paddle.to_tensor, arguments)))]


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-5)


def fetched(path):
    return [descs.inputs(op)["X"][0] for op in descs.load(path).blocks[0].ops if op.type == "fetch"]


def test_a_cut_before_a_type_stops_at_the_first_op_on_each_path(cut, model):
    def branching():
        x, size = paddle.static.data("x", [-1, 4]), paddle.static.data("size", [-1, 4])
        left, right = paddle.maximum(x.exp(), size), paddle.maximum(x.sin(), x.cos())
        paddle.maximum(left + right, x.tanh())

    path = cut(model(branching), "before=*_max")
    assert fetched(path) == ["exp_0.tmp_0", "sin_0.tmp_0", "cos_0.tmp_0", "tanh_0.tmp_0"]
    assert not results_of(path, "elementwise_max")
    assert fetched(cut(model(branching), "before=cos+elementwise_add,outputs=sin_0.tmp_0"))[0] == "sin_0.tmp_0"


def test_a_cut_before_an_op_whose_input_is_overwritten_is_refused(model):
    def overwriting():
        hidden = paddle.static.data("x", [-1, 4]).exp()
        paddle.assign(hidden.tanh(), hidden)

    assert "then overwrites" in refusal("apply", model(overwriting), "-p", "cut:before=tanh")


@pytest.mark.parametrize("way", ["static", "jit"])
def test_paddle_reports_the_new_names(cut, way):
    whole, feed = saved("transformer", way), batch("transformer")
    expected = serve(whole, feed)
    (first, scores), (second, states) = expected.items()
    path = cut(whole, "rename=scores+states")
    for found in (serve(path, feed), predict(path, feed)):
        assert_same(found, {"scores": scores, "states": states})
    again = cut(path, "rename=states:encoded")
    assert_same(serve(again, feed), {"scores": scores, "encoded": states})
    variables = meshpass.load(again).main.vars
    assert [variables[name].identity.stands_for for name in ("scores", "encoded")] == [first, second]


def test_every_loader_takes_the_feeds_in_the_order_given(cut):
    whole = saved("resnet")
    add = next(op for op in descs.load(whole).blocks[0].ops if op.type == "elementwise_add")
    names = descs.inputs(add)["X"] + descs.inputs(add)["Y"]
    path = cut(whole, f"inputs={'+'.join(names)},outputs=relu_4.tmp_0+{names[0]}")
    feed = serve(whole, batch("resnet"), names)
    with paddle.static.scope_guard(paddle.static.Scope()):
        assert paddle.static.load_inference_model(str(path.with_suffix("")), paddle.static.Executor())[1] == names
    expected = serve(path, feed)
    assert_same(dict(zip(expected, call(path, *feed.values()))), expected)


def test_jit_load_keeps_the_order_where_one_output_is_renamed(cut):
    whole, feed = saved("transformer", "jit"), batch("transformer")
    assert [each.ndim for each in call(cut(whole, f"rename={fetched(whole)[0]}:scores"), feed["x"])] == [2, 3]


def test_any_output_can_be_renamed(cut):
    """A feed, a weight, a tensor that a loop writes, and one that later ops read."""
    whole, feed = saved("loop"), batch("loop")
    state = next(descs.inputs(op)["X"][0] for op in descs.load(whole).blocks[0].ops if op.type == "softplus")
    names = ["x", "linear_0.b_0", state, "softplus_0.tmp_0", *fetched(whole)]
    expected = dict(zip("abcde", serve(whole, feed, names).values()))
    path = cut(whole, f"outputs={'+'.join(names)},rename=a+b+c+d+e")
    assert_same(serve(path, feed), expected)
    assert_same(predict(path, feed), expected)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("before=softpluss", "Did you mean softplus?"),
        ("before=tanh", "runs inside while"),
        ("before=feed", "no op comes before it"),
        ("rename=a+b", "2 names for 1 output"),
        ("rename=x", "another variable has the name x"),
        ("rename=tanh_0.tmp_0", "another variable has the name"),
        ("rename=save_infer_model/scale_7", "Choose another"),
        ("rename=x:y", "x is not among the outputs"),
        ("outputs=x+sigmoid_0.tmp_0,rename=a+a", "twice"),
        ("outputs=x+sigmoid_0.tmp_0,rename=x:a+b", "write b as OLD:NEW"),
    ],
)
def test_refusals(options, words):
    assert words in refusal("apply", saved("loop"), "-p", f"cut:{options}")


def trained(folder):
    trainer = Trainer(folder)
    feed = {name: steps[0] for name, steps in np.load(folder / "feeds.npz").items()}
    trainer.step(feed)
    return trainer, feed


@pytest.mark.parametrize("name", ["convnet", "gpt_dropout", "lstm", "while_loop"])
def test_a_trained_program_serves_what_it_evaluates(cut, model, tmp_path, name):
    trainer, feed = trained(model(name))
    np.savez(tmp_path / "state.npz", **trainer.state_dict())
    trainer.save(tmp_path / "checkpoint.npz")
    logits = next(op.input("Logits") for op in meshpass.load(model(name)).main.ops if op.input("Logits"))
    expected = {"logits": trainer.evaluate(feed, [logits])[logits]}
    del feed["label"]
    path, other = (
        cut(model(name), f"outputs={logits},rename=logits,test_mode=true,weights={tmp_path / file}")
        for file in ("state.npz", "checkpoint.npz")
    )
    assert path.with_suffix(".pdiparams").read_bytes() == other.with_suffix(".pdiparams").read_bytes()
    assert_same(serve(path, feed), expected)
    assert_same(predict(path, feed), expected)
    assert_same({"logits": call(path, *feed.values())[0]}, expected)


class Siamese(nn.Layer):
    """It has a tied weight, a batch norm that runs twice, and a constant outside its state_dict."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm, self.drop = (
            nn.Linear(4, 4),
            nn.Linear(4, 4),
            nn.BatchNorm1D(4),
            nn.Dropout(),
        )
        self.second.weight = self.first.weight
        self.register_buffer("offset", paddle.arange(4, dtype="float32"), persistable=False)

    def encode(self, x):
        return self.drop(self.norm(self.second(self.first(x)))) + self.offset

    def forward(self, left, right):
        return (self.encode(left) * self.encode(right).tanh()).mean()


@pytest.mark.paddle3
@pytest.mark.filterwarnings("ignore:When training")
def test_an_exported_layer_takes_its_state_dict(cut, tmp_path):
    rows = np.random.default_rng(0).normal(size=(2, 6, 4)).astype("float32")
    with paddle.base.dygraph.guard():
        layer = Siamese()
        layer(*map(paddle.to_tensor, rows))  # moves the running statistics
        export_layer(
            layer, [InputSpec([-1, 4])] * 2, paddle.optimizer.Adam(parameters=layer.parameters()), tmp_path / "a"
        )
        paddle.save(layer.state_dict(), str(tmp_path / "layer.pdparams"))
        layer.eval()
        expected = layer.encode(paddle.to_tensor(rows[1])).numpy()
    weights = tmp_path / "layer.pdparams"
    assert "numpy.savez(" in refusal("apply", tmp_path / "a", "-p", f"cut:before=tanh,weights={weights}")
    state, file = paddle.load(str(weights), return_numpy=True), tmp_path / "layer.npz"
    np.savez(file, **state)
    path = cut(tmp_path / "a", f"before=tanh,rename=code,test_mode=true,weights={file}")
    assert_same(predict(path, {"right": rows[1]}), {"code": expected})

    np.savez(file, **state | {"second.weight": state["first.weight"] + 1})
    assert "their values differ" in refusal("apply", tmp_path / "a", "-p", f"cut:before=tanh,weights={file}")


def test_notes_say_what_a_model_still_lacks(model):
    said = run("apply", model("convnet"), "-p", "cut:before=softmax_with_cross_entropy").stderr
    assert "add test_mode=true" in said
    assert "add weights=FILE.npz" in said
    assert "test_mode" not in run("apply", model("convnet"), "-p", "cut:before=softmax_*,test_mode=true").stderr


def test_a_random_op_with_no_test_mode_gets_a_warning(model):
    def noisy():
        (paddle.static.data("x", [-1, 4]) + paddle.rand([4])).exp()

    assert "has no test mode" in run("apply", model(noisy), "-p", "cut:before=exp,test_mode=true").stderr


@pytest.mark.parametrize(
    ("weight", "words"),
    [
        (None, "lacks linear_0.w_0"),
        (np.ones((2, 4), "float32"), "has the shape [2, 4], but [4, 2]"),
        (np.ones((4, 2), "int32"), "is int32, but float32"),
        (np.array([None]), "Object arrays"),
        ("missing", "no such file"),
    ],
)
def test_weights_that_do_not_fit_are_refused(model, tmp_path, weight, words):
    def small():
        nn.Linear(4, 2)(paddle.static.data("x", [-1, 4])).exp()

    file, out = tmp_path / "weights.npz", tmp_path / "out/model.pdmodel"
    if not isinstance(weight, str):
        np.savez(file, **{"linear_0.b_0": np.ones(2), "linear_0.w" if weight is None else "linear_0.w_0": weight})
    assert words in refusal("apply", model(small), "-p", f"cut:before=exp,weights={file}", "-o", out)
    assert not out.parent.exists()
