"""Edits of inference models. Real Paddle loads each result with its weights, and runs it."""

import numpy as np
import paddle
import pytest

import meshpass
from support import descs, half
from support.commands import passes, refusal, report, rewrite, run
from support.compare import HALF_STEPS, assert_trains_alike
from support.inference import batch, results_of, saved, serve
from support.models import traced
from support.tamper import Tampered

EVERY_MODEL = pytest.mark.parametrize("name", ["resnet", "transformer", "loop"])
BOTH_WAYS = pytest.mark.parametrize("way", ["static", "jit"])
MIDDLE = {"resnet": ("relu", "Out", 4), "transformer": ("layer_norm", "Y", 1), "loop": ("elementwise_add", "Out", 0)}


@pytest.fixture
def edit(tmp_path):
    def edited(path, *specs):
        out = tmp_path / f"{len(list(tmp_path.iterdir()))}/model.pdmodel"
        run("apply", path, *passes(*specs), "-o", out)
        run("check", out)
        return out

    return edited


def middle(name, way):
    op_type, slot, index = MIDDLE[name]
    return results_of(saved(name, way), op_type, slot)[index]


def weights_size(path):
    return path.with_suffix(".pdiparams").stat().st_size


def assert_same(found, expected, tolerance=1e-6):
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert found[name].dtype == value.dtype
        assert np.linalg.norm(found[name] - value) <= tolerance * np.linalg.norm(value), name


def declared(path):
    return {v.name: v for block in descs.load(path).blocks for v in block.vars}


@EVERY_MODEL
@BOTH_WAYS
def test_the_two_parts_of_a_cut_make_the_whole(edit, name, way):
    whole, at = saved(name, way), middle(name, way)
    head, tail = edit(whole, f"cut:outputs={at}"), edit(whole, f"cut:inputs={at}")
    handed_over = serve(head, batch(name))
    assert_same(handed_over, serve(whole, batch(name), [at]))
    assert_same(serve(tail, handed_over), serve(whole, batch(name)))
    assert weights_size(head) + weights_size(tail) == weights_size(whole)


def test_outputs_are_fetched_in_the_order_given(edit):
    whole = saved("resnet")
    names = [results_of(whole, "relu")[index] for index in (3, 0, 2)]
    assert_same(
        serve(edit(whole, f"cut:outputs={'+'.join(names)}"), batch("resnet")), serve(whole, batch("resnet"), names)
    )


def test_a_cut_before_a_loop_drops_its_block(edit):
    assert len(descs.load(edit(saved("loop"), f"cut:outputs={middle('loop', 'static')}")).blocks) == 1


def test_a_cut_keeps_the_feed_that_a_branch_around_the_input_needs(edit):
    whole, at = saved("resnet"), results_of(saved("resnet"), "relu")[1]
    feed = batch("resnet") | serve(whole, batch("resnet"), [at])
    assert_same(serve(edit(whole, f"cut:inputs={at}"), feed), serve(whole, batch("resnet")))


def test_an_op_that_stays_does_not_overwrite_an_input(model, tmp_path):
    def halves():
        first, second = paddle.split(paddle.static.data("x", [-1, 4]), 2, axis=1)
        paddle.assign(first - second, paddle.static.default_main_program().global_block().create_var(name="out"))

    first = descs.outputs(descs.load(model(halves) / "main.pdmodel").blocks[0].ops[0])["Out"][0]
    run("apply", model(halves), "-p", f"cut:outputs=out,inputs={first}", "-o", tmp_path / "cut.pdmodel")
    ones = np.ones((1, 4), "float32")
    assert serve(tmp_path / "cut.pdmodel", {"x": ones, first: 5 * ones[:, :2]})["out"].tolist() == [[4, 4]]


def test_a_cut_of_a_training_program_keeps_its_forward_part_and_says_what_still_trains(model):
    (at, *_) = results_of(model("convnet") / "main.pdmodel", "batch_norm", "Y")
    job = rewrite(model("convnet"), "-p", f"cut:outputs={at}")
    types = [op.type for op in descs.load(job / "main.pdmodel").blocks[0].ops]
    assert (types[0], types[-2:]) == ("feed", ["batch_norm", "fetch"])
    assert not any("velocity" in name for name in declared(job / "startup.pdmodel"))
    run("check", job)
    assert "still in training mode" in run("apply", model("convnet"), "-p", f"cut:outputs={at}").stderr


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("cut", "name the tensors"),
        ("cut:outputs=sigmoid_0.tmp_9", "Did you mean sigmoid_0.tmp_0?"),
        ("cut:outputs=tanh_0.tmp_0", "only inside block 1"),
        ("cut:outputs=sigmoid_0.tmp_0,inputs=softplus_0.tmp_0", "do not depend on the input"),
        ("cut:outputs=feed", "not a dense tensor"),
        ("set-shape:shape=4", "number of dimensions"),
        ("set-shape:shape=4+0", "sizes above 0"),
        ("set-shape:feed=y,shape=4+8", "matches no feed (x)"),
        ("set-shape:shape=4+9", "matmul_v2 (writes"),
        ("amp:init_loss_scaling=2", "no backward pass"),
    ],
)
def test_refusals(spec, words):
    assert words in refusal("apply", saved("loop"), "-p", spec)


@BOTH_WAYS
@pytest.mark.parametrize(("name", "shape"), [("resnet", [3, 3, 64, 48]), ("transformer", [3, 9]), ("loop", [3, 8])])
def test_every_declared_shape_is_the_real_one_or_open(edit, name, way, shape):
    def reshaped(sizes):
        return edit(saved(name, way), f"set-shape:feed=x,shape={'+'.join(map(str, sizes))}")

    fixed, feed = reshaped(shape), batch(name, shape)
    assert_same(serve(fixed, feed), serve(reshaped([-1] * len(shape)), feed))
    ops, variables = descs.load(fixed).blocks[0].ops, declared(fixed)
    made = [name for op in ops for slot in ("Out", "Y", "Output") for name in descs.outputs(op).get(slot, ())]
    real = serve(fixed, feed, [n for n in dict.fromkeys(made) if descs.is_dense(variables[n])])
    assert {n: list(descs.tensor_of(variables[n]).dims) for n in real} == {n: list(v.shape) for n, v in real.items()}


def test_gradients_follow_their_values(model):
    job = rewrite(model("resnet18"), "-p", "set-shape:feed=x,shape=4+3+48+48")
    dims = {name: list(descs.tensor_of(v).dims) for name, v in declared(job / "main.pdmodel").items()}
    assert dims["relu_0.tmp_0"] == dims["relu_0.tmp_0@GRAD"] == [4, 64, 24, 24]
    run("check", job)


@pytest.mark.parametrize("builder", traced.EXACT)
def test_shapes_follow_the_sizes_that_the_model_computes(model, builder):
    job = rewrite(model(builder), "-p", "set-shape:shape=5+6+8")
    serial, variables = meshpass.load(model(builder)).main, meshpass.load(job).main.vars
    real = traced.real_shapes(model(builder), traced.open_results(serial), 5)
    assert {name: variables[name].shape for name in real} == real
    run("check", job)


def test_shapes_after_an_unknown_op_become_open(edit, tmp_path):
    model = Tampered(saved("resnet").parent, tmp_path / "custom")
    for op in next(model.each(program="model")).blocks[0].ops:
        op.type = "my_pool" if op.type == "pool2d" and not descs.attribute(op, "adaptive") else op.type
    path = model.save() / "model.pdmodel"
    variables = declared(edit(path, "set-shape:shape=1+3+64+64"))
    before, after, *_ = (list(descs.tensor_of(variables[name]).dims) for name in results_of(path, "relu"))
    assert (before[2:], after[2:]) == ([32, 32], [-1, -1])


def test_a_shape_that_a_loop_changes_is_open(model):
    def growing():
        start = paddle.zeros([1], "int64"), paddle.static.data("x", [-1, -1]) * 2
        paddle.static.nn.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, paddle.concat([h, h], 1)), start)[1].exp()

    path = rewrite(model(growing), "-p", "set-shape:shape=2+4") / "main.pdmodel"
    assert list(descs.tensor_of(declared(path)[results_of(path, "exp")[0]]).dims) == [2, -1]


@EVERY_MODEL
@BOTH_WAYS
def test_dead_code_and_call_stacks_go_without_a_trace(edit, name, way):
    whole = saved(name, way)
    lean = edit(whole, "dead-code", "strip-callstacks")
    assert_same(serve(lean, batch(name)), serve(whole, batch(name)), 0)
    assert b"op_callstack" not in lean.read_bytes()
    assert lean.with_suffix(".pdiparams").read_bytes() == whole.with_suffix(".pdiparams").read_bytes()


def test_dead_code_drops_the_branch_that_is_not_fetched_and_its_weights(edit, tmp_path):
    model = Tampered(saved("transformer").parent, tmp_path / "one output")
    model.drop("fetch", program="model")
    model.set("fetch", program="model", attributes={"col": 0})
    path = model.save() / "model.pdmodel"
    lean = edit(path, "dead-code")
    assert_same(serve(lean, batch("transformer")), serve(path, batch("transformer")), 0)
    assert not results_of(lean, "reduce_mean")
    assert weights_size(lean) < weights_size(path)


@pytest.mark.parametrize("name", ["finetune", "cond", "while_loop", "schedule", "lstm", "convnet"])
def test_dead_code_leaves_training_as_it_was(model, name):
    assert_trains_alike(model(name), rewrite(model(name), "-p", "dead-code"))


def test_dead_code_keeps_a_metric_on_request(model):
    def measured():
        y = paddle.nn.Linear(4, 1)(paddle.static.data("x", [-1, 4]))
        y.abs().max()
        return y.mean(), paddle.optimizer.SGD()

    removed = [change["type"] for change in report("apply", model(measured), "-p", "dead-code")["changes"]]
    assert removed == ["abs", "reduce_max"]
    assert report("apply", model(measured), "-p", "dead-code:keep=max_*")["changes"] == []


@EVERY_MODEL
@BOTH_WAYS
@pytest.mark.parametrize("options", ["level=o1", "level=o2", "level=o2,dtype=bf16"])
def test_half_precision(edit, name, way, options):
    whole = saved(name, way)
    converted = edit(whole, f"amp:{options}")
    found, expected = serve(converted, batch(name)), serve(whole, batch(name))
    # Paddle 2.6's casts, which emulate half, truncate. So each op loses about a third of a step, all one way.
    ops = sum(1 for _ in descs.every_op(descs.load(whole)))
    assert_same(found, expected, ops * HALF_STEPS["bfloat16" if "bf16" in options else "float16"] / 2)
    assert any((found[key] != expected[key]).any() for key in found)
    assert {descs.dtype_of(declared(converted)[key]) for key in found} == {"float32"}
    assert (weights_size(converted) < 0.8 * weights_size(whole)) == ("o2" in options)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_converted_weights_are_the_nearest_half_values(edit, dtype):
    whole = saved("transformer")
    converted = edit(whole, f"amp:level=o2,dtype={dtype}")
    names = [name for name, v in declared(converted).items() if v.persistable and descs.dtype_of(v) == dtype]
    found, exact = (serve(path, batch("transformer"), names) for path in (converted, whole))
    assert len(names) > 20
    assert_same(found, {name: half.rounded(value, dtype) for name, value in exact.items()}, 0)


def test_a_stored_mask_that_float16_cannot_hold_stays_fp32(edit):
    converted = edit(saved("masked"), "amp:level=o2")
    assert_same(serve(converted, batch("masked")), serve(saved("masked"), batch("masked")), 5e-3)


def test_a_stored_mask_that_bfloat16_cannot_hold_stays_fp32(edit):
    converted = edit(saved("least"), "amp:level=o2,dtype=bfloat16")
    assert_same(serve(converted, batch("least")), serve(saved("least"), batch("least")), 5e-3)


@EVERY_MODEL
def test_paddles_other_loaders_take_the_result(edit, name):
    at = middle(name, "jit")
    path, expected = (
        edit(saved(name, "jit"), f"cut:outputs={at}", "strip-callstacks"),
        serve(saved(name, "jit"), batch(name), [at]),
    )
    config = paddle.inference.Config(str(path), str(path.with_suffix(".pdiparams")))
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    predictor.get_input_handle("x").copy_from_cpu(batch(name)["x"])
    predictor.run()
    assert_same({at: predictor.get_output_handle(*predictor.get_output_names()).copy_to_cpu()}, expected, 1e-5)
    paddle.disable_static()
    try:
        layer = paddle.jit.load(str(path.with_suffix("")))
        layer.eval()
        assert_same({at: layer(paddle.to_tensor(batch(name)["x"])).numpy()}, expected, 1e-5)
    finally:
        paddle.enable_static()
