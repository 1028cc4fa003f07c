"""The pipeline pass. The oracle runs each rank's file straight through, and `verify` follows the schedule."""

import itertools

import paddle
import pytest
from paddle import nn

from meshpass.ir import schedule
from support import feeds, models
from support.cluster import Cluster
from support.commands import manifest_of, passes, refusal, report, rewrite, run
from support.compare import assert_trains_alike
from support.models import losses
from support.models.parts import WIDTH, classify, cross_entropy, features, linear, momentum

TWO = "--mesh", "pp=2", "-p", "pipeline:micro_batches=2"
AMP = "amp:level=o2,init_loss_scaling=64"


def sound(serial, job, precision="float32", **options):
    assert_trains_alike(serial, job, precision, **options)
    assert report("check", job)["findings"] == []
    assert report("verify", serial, job, "--updates", 2)["ok"]


@pytest.mark.parametrize("name", sorted(models.ZOO.keys() - {"sparse_embedding", "while_loop", "cond"}))
def test_the_zoo_verifies_in_two_stages(model, name):
    job = rewrite(model(name), *TWO)
    assert report("check", job)["findings"] == []
    assert report("verify", model(name), job, "--updates", 2)["ok"]


@pytest.mark.parametrize(
    ("name", "mesh", "specs", "precision"),
    [
        ("gpt", "pp=4", ["pipeline:micro_batches=4"], "float32"),
        ("gpt", "pp=3", ["pipeline"], "float32"),
        ("finetune", "pp=3", ["amp:init_loss_scaling=64", "pipeline:micro_batches=2"], "float16"),
        ("llama", "pp=3", ["pipeline:micro_batches=2", "recompute", AMP], "float16"),
        ("gpt", "dp=2,pp=3", ["recompute", "sharding:stage=3", "pipeline:micro_batches=2"], "float32"),
        ("gpt", "pp=2,dp=2", ["pipeline:micro_batches=2", AMP, "sharding:stage=2"], "float16"),
        ("gpt", "pp=2,dp=2,mp=2", ["pipeline:micro_batches=2", "tensor-parallel", "sharding:stage=1"], "float32"),
        ("gpt", "pp=3,mp=2", ["tensor-parallel:vocab=true,sequence=true", "recompute", "pipeline"], "float32"),
    ],
)
def test_it_combines_with_the_other_passes(model, name, mesh, specs, precision):
    sound(model(name), rewrite(model(name), "--mesh", mesh, *passes(*specs)), precision)


@pytest.mark.parametrize("name", ["ignore_index", "selection and penalty"])
def test_a_masked_mean_is_that_of_the_whole_batch(tmp_path, name):
    serial = losses.export(losses.model(losses.WEIGHTED[name]), tmp_path / "serial")
    job = rewrite(serial, "--mesh", "pp=2,dp=2", *passes("sharding:stage=2", "pipeline:micro_batches=2"), "--strict")
    sound(serial, job, mean_loss=False)


def long_skip():
    """The first layer's result skips the stages between, with a mask. Its weight is used again, without a gradient."""
    first = nn.Linear(WIDTH, WIDTH)
    x = skip = first(features())
    is_positive = skip > 0
    for _ in range(4):
        x = linear(x, WIDTH).tanh()
    return cross_entropy(paddle.where(is_positive, x, skip) @ (first.weight * 1).detach()), momentum()


def test_values_and_gradients_are_passed_along(model):
    job = rewrite(model(long_skip), "--mesh", "pp=4", "-p", "pipeline:micro_batches=4")
    sound(model(long_skip), job)
    assert manifest_of(job)["state"]["linear_0.w_0"]["ranks"] == [0, 3]


def test_stages_end_at_the_tensors_that_are_named(model):
    job = rewrite(model(long_skip), "--mesh", "pp=3", "-p", "pipeline:micro_batches=2,cuts=tanh_2.tmp_0+tanh_0.tmp_0")
    assert manifest_of(job)["stages"]["cuts"] == ["tanh_0.tmp_0", "tanh_2.tmp_0"]
    assert [manifest_of(job)["state"][f"linear_{n}.w_0"]["ranks"] for n in (2, 4, 6, 8)] == [[0], [1], [1], [2]]
    assert_trains_alike(model(long_skip), job)


def all_tied_or_last():
    """The first stage has no weight that is its alone, so every squared norm is on the last."""
    tied = nn.Linear(WIDTH, WIDTH)
    return classify(tied(tied(features()).tanh())), momentum(grad_clip=nn.ClipGradByGlobalNorm(0.1))


def test_each_stage_clips_its_own_copy_of_a_tied_gradient(model):
    specs = passes("pipeline:cuts=tanh_0.tmp_0", "sharding:stage=2")
    sound(model(all_tied_or_last), rewrite(model(all_tied_or_last), "--mesh", "pp=2,dp=2", *specs))


def noisy_update():
    tied = nn.Linear(WIDTH, WIDTH)
    loss = classify(tied(tied(features()).tanh()))
    momentum().minimize(loss)
    with paddle.static.default_main_program()._optimized_guard([]):
        paddle.assign(tied.weight + 0.01 * paddle.randn([WIDTH, WIDTH]), tied.weight)
    return loss


def test_copies_of_a_tied_weight_get_the_same_noise(model):
    serial = model(noisy_update)
    folder = rewrite(serial, "--mesh", "pp=3", "-p", "pipeline:micro_batches=2,cuts=linear_1.tmp_1+tanh_0.tmp_0")
    job = Cluster(folder)
    job.step(feeds.batches(serial)[0])
    assert (job.ranks[0]["linear_0.w_0"] == job.ranks[2]["linear_0.w_0"]).all()
    assert report("check", folder)["findings"] == []
    assert report("verify", serial, folder, "--updates", 2)["ok"]


def one_rnn_twice():
    rnn = nn.GRU(WIDTH, WIDTH)
    return classify(rnn(rnn(features(3, WIDTH))[0].tanh())[0].mean(axis=1)), momentum()


def test_two_stages_share_an_rnn(model):
    serial = model(one_rnn_twice)
    sound(serial, rewrite(serial, "--mesh", "pp=2", "-p", "pipeline:micro_batches=2,cuts=tanh_0.tmp_0"))


def side_by_side():
    """Two pairs read one tensor, as attention and the MLP of a parallel block do."""
    x = linear(features(), WIDTH, bias_attr=False).cumsum(axis=1)
    first = linear(linear(x, 2 * WIDTH).tanh(), WIDTH).sin()
    return cross_entropy(first + linear(linear(x, 2 * WIDTH).tanh(), WIDTH)), momentum()


def test_a_gradient_crosses_a_cut_before_it_is_summed_over_the_shards(model):
    specs = passes("tensor-parallel", "pipeline:cuts=sin_0.tmp_0")
    sound(model(side_by_side), rewrite(model(side_by_side), "--mesh", "pp=2,mp=2", *specs))


def one_optimizer_op():
    return classify(linear(features(), WIDTH)), momentum(use_multi_tensor=True)


def deep():
    x = features(64)
    for _ in range(8):
        x = linear(x, 64).tanh()
    return classify(x), momentum()


def test_stages_are_balanced_and_hold_the_micro_batches_in_flight(model):
    job = rewrite(model(deep), "--mesh", "pp=4", "-p", "pipeline:micro_batches=16")
    costs = report("stats", job, "--batch", 4096)
    first, *_, last = costs["ranks"]
    assert [rank["parameters"] // 4096 for rank in costs["ranks"]] == [2, 2, 2, 2]
    assert [rank["in_flight"] for rank in costs["ranks"]] == [4, 3, 2, 1]
    assert costs["bubble"] == 3 / 19
    layer = 4096 * 64 * 4
    assert 4 * layer < first["activation_bytes"] < 4 * 2 * layer + 5 * layer
    assert last["activation_bytes"] < 7 * layer
    assert (
        costs
        == report("apply", model(deep), "--mesh", "pp=4", "-p", "pipeline:micro_batches=16", "--batch", 4096)["costs"][
            "after"
        ]
    )


def test_pp_is_a_tensor_axis_without_the_pass(model):
    job = rewrite(model("mlp"), "--mesh", "pp=2", "-p", "tensor-parallel")
    assert manifest_of(job)["format"] == 1
    assert "stages" not in manifest_of(job)
    assert manifest_of(rewrite(model("mlp"), *TWO))["format"] == 2


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("mlp", ["--mesh", "dp=2", "-p", "pipeline"], "the mesh has no axis pp"),
        ("mlp", [*TWO, "-p", "gradient-merge:steps=2"], "Give it more of them instead"),
        ("mlp", ["-p", "gradient-merge:steps=2", *TWO], "give its steps as micro_batches"),
        ("mlp", [*TWO, "-p", "pipeline"], "Give the pass once"),
        ("mlp", ["-p", "tensor-parallel", *TWO], "no axis other than dp and pp"),
        ("mlp", ["--mesh", "pp=64", "-p", "pipeline"], "can be cut into at most"),
        ("mlp", ["--mesh", "pp=2", "-p", "pipeline:cuts=x+label"], "2 stages need 1 cuts"),
        ("mlp", ["--mesh", "pp=2", "-p", "pipeline:cuts=nothing"], "there is no variable nothing"),
        ("mlp", ["--mesh", "pp=2", "-p", "pipeline:cuts=x"], "it is no activation"),
        (one_optimizer_op, TWO, "use_multi_tensor=False"),
        ("cond", TWO, "cannot be kept for each micro-batch"),
    ],
)
def test_refusals(model, name, arguments, words):
    assert words in refusal("apply", model(name), *arguments)


def test_the_diff_shows_the_stages_and_the_schedule(model):
    shown = run("apply", model("mlp"), *TWO, "--full").stdout
    assert "pipeline: stage 1 runs it" in shown
    assert "pipeline: send to stage 1" in shown
    assert "F0 F1 B0 B1" in shown
    assert "F0 B0 F1 B1" in shown


@pytest.mark.parametrize(("stages", "micro_batches"), list(itertools.product([2, 3, 4, 7], [1, 2, 5, 16])))
def test_the_schedule_ends_with_blocking_transfers_and_wastes_only_the_bubble(stages, micro_batches):
    turns = schedule.one_forward_one_backward(stages, micro_batches)
    assert [schedule.in_flight(each) for each in turns] == [min(stages - s, micro_batches) for s in range(stages)]
    ends = schedule.end_times(turns, lambda _, op_range: {"forward": 1, "backward": 2}.get(op_range, 0))
    assert list(map(len, ends)) == list(map(len, turns))
    assert 1 - 3 * micro_batches / max(map(max, ends)) == pytest.approx(schedule.bubble(stages, micro_batches))


def test_sends_straight_after_each_pass_would_deadlock():
    first = ["forward 0", "send 0", "forward 1", "send 1", "receive_gradients 0"]
    last = ["receive 0", "forward 0", "backward 0", "send_gradients 0", "receive 1"]
    turns = [[schedule.Turn(turn.split()[0], int(turn[-1])) for turn in each] for each in (first, last)]
    assert list(map(len, schedule.end_times(turns, lambda *_: 1))) == [3, 3]


def averaged():
    loss = classify(linear(linear(features(), WIDTH).tanh(), WIDTH))
    momentum(paddle.optimizer.lr.StepDecay(0.1, 2)).minimize(loss)
    paddle.static.ExponentialMovingAverage(0.9).update()
    return loss


@pytest.mark.parametrize(
    ("name", "specs"),
    [("gpt", [AMP, "recompute", "pipeline:micro_batches=2"]), (averaged, ["pipeline"])],
)
def test_the_diff_names_a_pass_for_every_change(model, name, specs):
    for rank in range(2):
        changes = report("apply", model(name), "--mesh", "pp=2", *passes(*specs), "--rank", rank)["changes"]
        assert changes
        assert [change["op"] for change in changes if "pass" not in change] == []
