"""Which parts of the forward pass are replayed, and the memory that this saves."""

import re

import paddle
import pytest
from paddle.distributed.auto_parallel.interface import exclude_ops_in_recompute, recompute

import meshpass
from meshpass.analysis.memory import Timeline
from support import descs
from support.commands import contents, manifest_of, passes, refusal, rewrite, run
from support.models.parts import WIDTH, classify, features, linear, momentum
from support.peak import real_peak
from support.replays import assert_identical, recomputed, replayed_types, replays

BATCH = 8192


def block(x):
    return paddle.sin(linear(paddle.tanh(linear(x, WIDTH)), WIDTH))


def blocks():
    return classify(block(block(block(features())))), momentum()


def marked():
    def partly_excluded(x):
        return block(paddle.exp(exclude_ops_in_recompute(paddle.nn.functional.sigmoid)(x * 2)))

    x = recompute(partly_excluded)(linear(features(), WIDTH))
    return classify(recompute(block)(block(x))), momentum()


def deep():
    x = features(32)
    for _ in range(16):
        x = x + linear(paddle.nn.functional.gelu(linear(x, 128)), 32)
    return classify(x), momentum()


def replayed_blocks(job):
    return sorted(int(re.search(r"\d+", descs.outputs(op)["Out"][0])[0]) for op in replays(job) if op.type == "tanh")


def estimate(folder):
    return Timeline(meshpass.load(folder).main, BATCH).peak()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("checkpoints=sin_*", [0, 1, 2]),
        ("checkpoints=sin_0.tmp_0", [0]),
        ("checkpoints=sin_*,no_recompute_segments=1", [0, 2]),
        ("checkpoints=sin_*+tanh_1.tmp_0", [0, 2]),
    ],
)
def test_checkpoints_end_the_segments(model, options, expected):
    job = recomputed(model(blocks), options)
    assert replayed_blocks(job) == expected
    assert "sin" not in replayed_types(job)
    assert_identical(model(blocks), job)


@pytest.mark.parametrize("names", ["sin_1.tmp_0+sin_0.tmp_0", "sin_0.tmp_0+x+sin_1.tmp_0+sin_0.tmp_0"])
def test_the_order_of_checkpoints_does_not_matter_nor_one_that_cuts_nothing(model, names):
    plain, job = (recomputed(model(blocks), f"checkpoints={given}") for given in ("sin_0.tmp_0+sin_1.tmp_0", names))
    assert replayed_blocks(job) == [0, 1]
    assert contents(job, "main.pdmodel") == contents(plain, "main.pdmodel")


def test_it_says_so_when_nothing_can_be_replayed(model):
    assert "nothing that can be replayed" in run("apply", model(blocks), "-p", "recompute:checkpoints=x").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("checkpoints=sin_0.tmp_0+sin_1.tnp_0", "sin_1.tnp_0 matches no activation.*sin_1.tmp_0"),
        ("checkpoints=linear_0.w_0", "matches no activation"),
        ("checkpoints=sin_*,no_recompute_segments=3", "segment 3, but there are 3"),
        ("budget=1GB", "needs batch=N"),
    ],
)
def test_bad_options_are_refused(model, options, message):
    assert re.search(message, refusal("apply", model(blocks), "-p", f"recompute:{options}"))


@pytest.mark.parametrize(("options", "expected"), [("", [0, 2]), ("no_recompute_segments=1", [0])])
def test_paddles_marks_are_the_segments(model, options, expected):
    job = recomputed(model(marked), options)
    assert replayed_blocks(job) == expected
    assert "exp" in replayed_types(job)
    assert "sigmoid" not in replayed_types(job)
    assert_identical(model(marked), job)


def test_replays_are_held_back_so_the_real_peak_falls(model):
    # The first step runs in the file's order, and only later ones by dependency.
    assert real_peak(recomputed(model(deep)), BATCH, steps=3) < estimate(model(deep)) / 2


def test_a_budget_that_is_too_small_names_the_least_that_fits(model):
    message = refusal("apply", model(deep), "-p", f"recompute:budget=1MB,batch={BATCH}")
    shown, least = re.search(r"least that fits is (\S+ \w+) \((\d+) bytes\)", message).groups()
    for budget in (shown, least):
        assert replays(recomputed(model(deep), f"budget={budget},batch={BATCH}"))
    assert estimate(recomputed(model(deep), f"budget={least},batch={BATCH}")) <= int(least)
    assert "too small" in refusal("apply", model(deep), "-p", f"recompute:budget={int(least) - 1},batch={BATCH}")


def test_a_budget_takes_its_batch_from_the_command_and_the_manifest_keeps_it(model):
    serial, budget = model(deep), estimate(model(deep)) // 2
    job = rewrite(serial, "-p", f"recompute:budget={budget}", "--batch", BATCH)
    assert replays(job)
    assert contents(job) == contents(rewrite(serial, *passes(*manifest_of(job)["pipeline"])))
    assert not replays(rewrite(serial, "-p", f"recompute:budget={budget},batch=2", "--batch", BATCH))


def test_segments_go_by_the_sizes_that_the_model_computes(model):
    def rows_merged():
        x = features(64, WIDTH)
        rows = block(block(x)).reshape([paddle.shape(x)[0] * 64, WIDTH])
        return paddle.mean(block(block(block(block(rows))))), momentum()

    def rows_kept():
        return paddle.mean(block(block(block(block(block(block(features(64, WIDTH)))))))), momentum()

    assert estimate(recomputed(model(rows_merged))) <= 1.1 * estimate(recomputed(model(rows_kept)))


def test_a_larger_budget_replays_less(model):
    serial = model(deep)
    budgets = [estimate(serial) * percent // 100 for percent in (30, 45, 80, 100)]
    jobs = [recomputed(serial, f"budget={budget},batch={BATCH}") for budget in budgets]
    assert all(estimate(job) <= budget for job, budget in zip(jobs, budgets))
    counts = [len(replays(job)) for job in jobs]
    assert counts[0] > counts[1] > counts[2] > counts[3] == 0
    assert "matmul_v2" not in replayed_types(jobs[2])  # cheaper ops free enough
    assert_identical(serial, jobs[1])
    assert real_peak(jobs[1], BATCH, steps=1) <= budgets[1]
