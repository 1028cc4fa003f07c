import numpy as np
import paddle
import pytest

from support import descs, feeds, models
from support.cluster import Cluster, divide
from support.commands import passes, refusal, report, rewrite
from support.compare import assert_trains_alike
from support.models.parts import WIDTH, classify, features, linear, momentum


def merged(serial, options="steps=2"):
    return rewrite(serial, "-p", f"gradient-merge:{options}")


def accumulators(program):
    return [variable for variable in program.blocks[0].vars if variable.name.endswith("@GRAD.merged")]


@pytest.mark.parametrize("name", ["finetune", "derived_weight", "llama", "schedule", "cond", "while_loop", "gru"])
def test_the_job_trains_as_the_serial_program(model, name):
    assert_trains_alike(model(name), merged(model(name)))


@pytest.mark.parametrize(
    "choice",
    [("adamax", "global_norm", "l2"), ("adagrad", "norm", "l1"), ("rmsprop", "value", None), ("adadelta", None, "l2")],
)
def test_clip_and_decay_read_the_merged_gradient(model, choice):
    serial = model(models.with_optimizer(*choice))
    assert_trains_alike(serial, merged(serial, "steps=4"))


def test_the_schedule_and_the_weights_move_once_for_each_update(model):
    serial = model("schedule")
    cluster = Cluster(merged(serial, "steps=3"))
    moved = []
    for _ in range(6):
        before = cluster.state()
        cluster.micro_step(feeds.batches(serial)[0])
        moved.append({name for name, value in cluster.state().items() if not np.array_equal(value, before[name])})
    assert [bool(names) for names in moved] == [False, False, True] * 2
    assert {"@LR_DECAY_COUNTER@", "learning_rate", "linear_0.w_0"} <= moved[-1]


def test_without_avg_the_gradients_are_summed(model):
    builder = models.with_optimizer("sgd")

    def doubled():
        loss, optimizer = builder()
        return loss * 2, optimizer

    job, expected = Cluster(merged(model(builder), "steps=2,avg=false")), Cluster(model(doubled))
    for batch in feeds.batches(model(builder)):
        job.step(batch)
        expected.step(batch)
    for name, value in expected.state().items():
        np.testing.assert_allclose(job.state()[name], value, atol=1e-6, err_msg=name)


def test_the_accumulators_sum_and_are_cleared_by_the_update(model):
    serial = model("mlp")
    cluster = Cluster(merged(serial))
    (rank,) = cluster.ranks
    names = [variable.name for variable in accumulators(rank.main)]
    assert len(names) == 8
    first, second = divide(feeds.batches(serial)[0], 2)
    cluster.micro_step(first)
    for name in names:
        np.testing.assert_array_equal(rank[name], rank[name.removesuffix(".merged")])
    cluster.micro_step(second)
    assert not any(rank[name].any() for name in names)


def test_bfloat16_gradients_are_accumulated_in_float32(model, tmp_path):
    for which in ("main", "startup"):
        program = descs.load(model("mlp") / f"{which}.pdmodel")
        for variable in program.blocks[0].vars:
            if variable.name.startswith("linear") and "velocity" not in variable.name:
                descs.tensor_of(variable).data_type = descs.Kind.BF16
        (tmp_path / f"{which}.pdmodel").write_bytes(program.SerializeToString())
    main, startup = (descs.load(merged(tmp_path) / f"{which}.pdmodel") for which in ("main", "startup"))
    for program in (main, startup):
        assert [descs.dtype_of(variable) for variable in accumulators(program)] == ["float32"] * 8
    fills = [op for op in startup.blocks[0].ops if descs.outputs(op)["Out"][0].endswith(".merged")]
    assert [descs.attribute(op, "dtype") for op in fills] == [descs.Kind.FP32] * 8


def test_a_name_that_the_model_uses_is_not_taken(model):
    def clashing():
        weight = paddle.ParamAttr(name="micro_step")
        return classify(paddle.tanh(linear(features(), WIDTH, weight_attr=weight))), momentum()

    assert_trains_alike(model(clashing), merged(model(clashing)))


def test_one_step_needs_no_change(model):
    result = report("apply", model("line"), "-p", "gradient-merge")
    assert result["changes"] == []
    assert "nothing to merge" in result["notes"][0]


def test_a_sparse_gradient_is_refused_by_name(model):
    message = refusal("apply", model("sparse_embedding"), "-p", "gradient-merge:steps=2")
    assert all(word in message for word in ("lookup_table_v2_grad", "embedding_0.w_0", "SELECTED_ROWS"))


def test_the_pass_is_refused_the_second_time(model):
    spec = "gradient-merge:steps=2"
    assert "already accumulates" in refusal("apply", model("line"), *passes(spec, spec))
    assert "already accumulates" in refusal("apply", merged(model("line")), "-p", spec)
