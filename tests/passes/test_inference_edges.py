"""Edits of programs on which a careless pass would go wrong without a word."""

import numpy as np
import paddle
import pytest
from paddle import nn

from support import descs
from support.commands import passes, refusal, rewrite, run
from support.compare import assert_trains_alike
from support.inference import results_of, serve

pytestmark = pytest.mark.filterwarnings("ignore:no variable in your model")


@pytest.fixture
def save(tmp_path):
    """`save(forward, shape)` is the file of a model of one feed, x. No op is pruned."""

    def saved(forward, shape):
        paddle.enable_static()
        whole = {"skip_prune_program": True, "clip_extra": False}
        main, startup, static = paddle.static.Program(), paddle.static.Program(), paddle.static
        with static.program_guard(main, startup), static.scope_guard(static.Scope()), paddle.utils.unique_name.guard():
            x, executor = static.data("x", shape), static.Executor(paddle.CPUPlace())
            y = forward(x)
            executor.run(startup)
            static.save_inference_model(str(tmp_path / "in/model"), [x], [y], executor, **whole)
        return tmp_path / "in/model.pdmodel"

    return saved


def dims(path, name):
    return next(list(descs.tensor_of(v).dims) for v in descs.load(path).blocks[0].vars if v.name == name)


def frozen_norm():
    norm = nn.BatchNorm1D(4)
    norm.eval()
    return norm


@pytest.mark.parametrize(
    ("target", "old", "new"),
    [
        ([-1, 8], [-1, 2, 4], "2+4+4"),
        ([-1, 8], [-1, 2, 4], "-1+3+4"),
        ([-1, 8], [1, 2, 4], "1+4+4"),
        ([1, -1, 2], [1, 2, 4], "3+2+4"),
        ([1, -1, 2], [1, 2, 4], "-1+2+4"),
    ],
)
def test_a_reshape_that_would_mix_samples_is_refused(save, target, old, new):
    path = save(lambda x: x.reshape(target), old)
    assert "one row for each sample" in refusal("apply", path, "-p", f"set-shape:shape={new}")


@pytest.mark.parametrize(
    ("target", "old", "new", "result"),
    [
        ([-1, 8], [1, 2, 4], "3+2+4", [3, 8]),
        ([-1, 4], [-1, 2, 4], "3+5+4", [15, 4]),
        ([1, -1], [1, 2, 4], "1+5+4", [1, 20]),
    ],
)
def test_a_reshape_that_keeps_samples_apart_is_followed(save, target, old, new, result):
    path = rewrite(save(lambda x: x.reshape(target), old), "-p", f"set-shape:shape={new}") / "main.pdmodel"
    assert dims(path, results_of(path, "reshape2")[0]) == result


def test_sizes_that_are_built_in_are_named(save):
    path = save(lambda x: nn.functional.interpolate(x, [8, 8]) + x.reshape([-1, 1, 4, 4]).mean(), [-1, 1, 4, 4])
    notes = run("apply", path, "-p", "set-shape:shape=-1+1+-1+-1").stderr
    assert "spill into the batch" in notes
    assert "still resizes" in notes
    assert "built in" not in run("apply", path, "-p", "set-shape:shape=5+1+4+4").stderr


def test_a_size_that_passes_through_floats_is_not_left_stale(save):
    def forward(x):
        ones = paddle.ones([(paddle.shape(x)[1].astype("float32") * 2).astype("int32")])
        ones.desc.set_shape([8])
        return ones.exp()

    path = rewrite(save(forward, [-1, 4]), "-p", "set-shape:shape=1+6") / "main.pdmodel"
    assert dims(path, results_of(path, "exp")[0]) == [12]


def test_shapes_follow_through_branches(save):
    path = save(lambda x: paddle.static.nn.cond(x.sum() > 0, lambda: x * 2, lambda: x[:, :3]).exp(), [-1, 4])
    path = rewrite(path, "-p", "set-shape:shape=2+6") / "main.pdmodel"
    assert dims(path, results_of(path, "exp")[0]) == [2, -1]


def test_shapes_follow_through_the_gru_of_paddle_1(save):
    slots = ("Hidden", "BatchGate", "BatchHidden", "BatchResetHiddenPrev")

    def forward(x):
        block = x.block
        outputs = {slot: block.create_var(name=slot, dtype="float32") for slot in slots}
        weight = paddle.create_parameter([2, 6], "float32")
        block.append_op(type="gru", inputs={"Input": x, "Weight": weight}, outputs=outputs)
        return outputs["Hidden"]

    path = rewrite(save(forward, [-1, 6]), "-p", "set-shape:shape=5+6") / "main.pdmodel"
    steps = paddle.base.create_lod_tensor(np.ones((5, 6), "float32"), [[2, 3]], paddle.CPUPlace())
    with paddle.static.scope_guard(paddle.static.Scope()):
        executor = paddle.static.Executor(paddle.CPUPlace())
        program, _, fetches = paddle.static.load_inference_model(str(path.with_suffix("")), executor)
        (hidden,) = executor.run(program, {"x": steps}, fetches, return_numpy=False)
    assert dims(path, "Hidden") == hidden.shape() == [5, 2]


def test_a_shared_batch_norm_does_not_tie_a_cut_to_its_earlier_use(save):
    def forward(x):
        norm = frozen_norm()
        return norm(norm(x).tanh())

    whole, feed = save(forward, [-1, 4]), {"x": np.ones((2, 4), "float32")}
    (at,) = results_of(whole, "tanh")
    tail = rewrite(whole, "-p", f"cut:inputs={at}") / "main.pdmodel"
    np.testing.assert_equal(serve(tail, serve(whole, feed, [at])), serve(whole, feed))


def test_a_dead_branch_goes_with_its_batch_norm(save):
    path = save(lambda x: (frozen_norm()(x), x.exp())[1], [-1, 4])
    assert results_of(path, "batch_norm", "Y")
    assert not results_of(rewrite(path, "-p", "dead-code") / "main.pdmodel", "batch_norm", "Y")


def test_a_cut_says_that_it_drops_an_update_of_state(save):
    def forward(x):
        count = paddle.static.create_global_var([1], 1.0, "float32", persistable=True, name="count")
        y = (x * count).exp()
        paddle.assign(count + 1, count)
        return y

    path = save(forward, [-1, 4])
    assert "update the stored count" in run("apply", path, "-p", "cut:outputs=exp_0.tmp_0").stderr
    assert "update the stored" not in run("apply", path, "-p", "cut:outputs=exp_0.tmp_0+count").stderr


def test_a_cut_at_a_recorded_shape_is_refused(save):
    path = save(lambda x: x.reshape([-1, 2]), [-1, 4])
    (at,) = results_of(path, "reshape2", "XShape")
    assert "holds no values" in refusal("apply", path, "-p", f"cut:outputs={at}")


def test_a_cut_says_that_an_output_is_half(model):
    assert "is float16" in run("apply", model("mlp"), *passes("amp", "cut:outputs=linear_3.tmp_1")).stderr


@pytest.mark.parametrize(("first", "precision"), [("gradient-merge:steps=2", "float32"), ("amp", "float16")])
def test_dead_code_keeps_the_condition_of_an_update(model, first, precision):
    assert_trains_alike(model("mlp"), rewrite(model("mlp"), *passes(first, "dead-code")), precision)
