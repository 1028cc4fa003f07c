"""Faults planted in written jobs. Each names the commands that must catch it, and what they must say."""

import json

import pytest

from support import descs
from support.commands import invoke, rewrite, run
from support.descs import Kind
from support.tamper import Tampered, by, having, writing

REPLICATED = "gpt", "--mesh dp=2 -p data-parallel:bucket_mb=0"
BUCKETED = "gpt", "--mesh dp=2 -p data-parallel"
MERGED = "schedule", "--mesh dp=2 -p data-parallel -p gradient-merge:steps=2"
OWNED = "gpt", "--mesh dp=2 -p sharding:stage=2,bucket_mb=0"
NESTED = "mlp", "--mesh dp=4 -p sharding:stage=2,degree=2"
LENT = "mlp", "--mesh dp=2 -p sharding:stage=3"
SCALED = "mlp", "--mesh dp=2 -p amp:level=o2,init_loss_scaling=256 -p sharding:stage=2"
SPLIT = "gpt", "--mesh mp=2 -p tensor-parallel"
SPLIT_DROPOUT = "gpt_dropout", "--mesh mp=2 -p tensor-parallel"
REPLAYED_DROPOUT = "gpt_dropout", "-p recompute"
REPLAYED_NORM = "convnet", "-p recompute"
SPLIT_SCALED = "mlp", "--mesh mp=2 -p tensor-parallel -p amp:level=o2,init_loss_scaling=256"
REPLICATED_NORM = "convnet", "--mesh dp=2 -p data-parallel"
REPLICATED_DROPOUT = "gpt_dropout", "--mesh dp=2,mp=2 -p tensor-parallel -p data-parallel"
FROZEN = "finetune", "--mesh dp=2 -p data-parallel"
BFLOAT = "mlp", "-p amp:level=o2,dtype=bfloat16"
STAGED = "gpt", "--mesh pp=3 -p pipeline:micro_batches=2"

FAULTS = []
is_replay = having("meshpass.recomputed", True)


def fault(job, **said):
    """`check=` and `verify=` give words that the command's report must have."""

    def register(plant):
        FAULTS.append(pytest.param(job, plant, said, id=plant.__name__))

    return register


@fault(REPLICATED, check="never summed over dp", verify="the gradient that reaches the update differs")
def dropped_reduction(job):
    job.drop("all_reduce", which=3)


@fault(BUCKETED, check="a second time", verify="2 times what it should be")
def doubled_reduction(job):
    job.double("all_reduce")


@fault(BUCKETED, verify="2 times what it should be")
def wrong_scale_behind_a_clip_and_adam(job):
    job.set("scale", by("data-parallel"), attributes={"scale": 1.0})


@fault(REPLICATED, verify="1.01 times what it should be")
def scale_of_one_gradient_off_by_a_hundredth(job):
    job.set("scale", by("data-parallel"), which=-1, attributes={"scale": 0.505})


@fault(BUCKETED, check="never summed over dp", verify="the gradient that reaches the update differs")
def maximum_for_a_sum(job):
    job.set("all_reduce", attributes={"reduce_type": 1})


@fault(REPLICATED, check="meets another collective", verify="the ranks would hang")
def rank_skips_a_collective(job):
    job.drop("all_reduce", ranks=[1])


@fault(REPLICATED, check="rank 1 makes no further collective", verify="has finished")
def rank_skips_its_last_collective(job):
    job.drop("all_reduce", which=-1, ranks=[1])


@fault(OWNED, check="tensors (")
def rank_swaps_two_collectives(job):
    job.move("broadcast", by=1, ranks=[1])


@fault(BUCKETED, check="no group for this rank", verify="in no group of ring 7")
def unknown_ring(job):
    job.set("all_reduce", attributes={"ring_id": 7})


@fault(NESTED, check="summed over 2 replicas, not 4", verify="the gradient that reaches the update differs")
def outer_ring_left_out(job):
    job.drop("all_reduce", which=None)


@fault(OWNED, check="was reduced to another rank", verify="NaN")
def wrong_root_of_a_reduction(job):
    job.set("reduce", attributes={"root_id": lambda root: 1 - root})


@fault(OWNED, verify="differs after the update")
def wrong_root_of_a_broadcast(job):
    job.set("broadcast", attributes={"root": lambda root: 1 - root})


@fault(OWNED, check="root 0 against 1|root 1 against 0", verify="the ranks would hang")
def ranks_disagree_on_a_root(job):
    job.set("broadcast", ranks=[1], attributes={"root": lambda root: 1 - root})


@fault(OWNED, verify="differs after the update")
def updated_parameter_not_shared(job):
    job.drop("broadcast", which=2)


@fault(OWNED, verify="differs after the update")
def global_norm_not_shared(job):
    job.bypass("all_reduce")


@fault(LENT, verify="NaN")
def parameter_not_lent(job):
    job.drop("broadcast")


@fault(BUCKETED, verify="differs from its replica")
def startup_leaves_replicas_unequal(job):
    job.drop("broadcast", which=None, program="startup")


@fault(BUCKETED, check="startup", verify="has finished")
def rank_skips_a_collective_of_startup(job):
    job.drop("broadcast", ranks=[1], program="startup")


@fault(MERGED, check="not cleared", verify="update 2")
def accumulator_never_cleared(job):
    job.drop("fill_constant", writing(".merged"))


@fault(MERGED, check="startup does not initialise", verify="holds no value")
def accumulator_never_initialised(job):
    job.drop("fill_constant", writing(".merged"), program="startup")


@fault(MERGED, verify="2 times what it should be")
def merged_gradient_not_averaged(job):
    job.drop("scale", by("gradient-merge"))


@fault(MERGED, verify="update 1")
def update_at_every_micro_step(job):
    job.set("fill_constant", writing("period"), attributes={"str_value": "1"})


@fault(MERGED, check="is_scalar_condition", verify="update 1")
def condition_ignored(job):
    job.set("conditional_block", by("gradient-merge"), attributes={"is_scalar_condition": False})


@fault(MERGED, verify="differs after the update")
def schedule_advances_twice(job):
    job.double("increment", by(None))


@fault(SCALED, verify="overflows")
def overflow_flag_not_shared(job):
    job.bypass("all_reduce", having("reduce_type", 1))


@fault(SCALED, verify="changed in a step that overflows")
def update_despite_an_overflow(job):
    for op in job.ops("logical_not"):
        fill = descs.new_op("fill_constant", {}, descs.outputs(op), dtype=Kind.BOOL, shape=[1], value=1.0, op_role=2)
        op.CopyFrom(fill)


@fault(SCALED, verify="256 times what it should be")
def gradients_left_scaled(job):
    for op in job.ops("check_finite_and_unscale"):
        del next(slot for slot in op.outputs if slot.parameter == "Out").arguments[:]


@fault(SCALED, verify="differs from its master")
def half_parameter_not_refreshed(job):
    job.drop("cast", lambda op: descs.inputs(op)["X"][0].endswith(".master"))


@fault(SCALED, check="mixes dtypes")
def cast_left_out(job):
    job.rewire("matmul_v2", slots={"X": lambda names: [names[0].removesuffix(".float16")]})


@fault(SCALED, check="out_dtype=bfloat16")
def cast_to_another_dtype(job):
    job.set("cast", attributes={"out_dtype": Kind.BF16})


@fault(REPLAYED_DROPOUT, verify="dropout")
def replay_with_a_new_seed(job):
    job.rewire("dropout", is_replay, slots={"Seed": lambda names: []})


@fault(REPLAYED_DROPOUT, verify="dropout")
def one_mask_for_every_step(job):
    job.set("seed", which=None, attributes={"seed": 7})


@fault(REPLAYED_DROPOUT, check="nothing has written by then", verify="holds no value")
def replay_after_its_reader(job):
    job.move("matmul_v2", is_replay, by=2)


@fault(REPLAYED_NORM, verify="differs after the update")
def statistics_moved_twice(job):
    job.double("batch_norm", by(None))


@fault(SPLIT, check="not yet summed over mp", verify="it is off by")
def partial_result_not_summed(job):
    job.bypass("all_reduce")


@fault(SPLIT, check="not yet summed over mp", verify="@GRAD")
def partial_gradient_not_summed(job):
    job.bypass("all_reduce", writing("@GRAD"))


@fault(SPLIT, verify="starts from other values")
def ranks_take_the_same_slice(job):
    (first,) = job.ops("slice", ranks=[0], program="startup")
    job.ops("slice", ranks=[1], program="startup")[0].CopyFrom(first)


@fault(SPLIT, check="but it is declared|do not fit", verify="do not fit")
def shape_attribute_left_whole(job):
    job.set("reshape2", attributes={"shape": lambda shape: [*shape[:-1], 2 * shape[-1]]})


@fault(SPLIT_DROPOUT, verify="dropout")
def replicas_draw_different_masks(job):
    job.rewire("dropout", which=None, slots={"Seed": lambda names: []})


@fault(SPLIT, verify="differs after the update")
def other_weight_decay(job):
    job.set("adamw", which=0, attributes={"coeff": 0.5})


@fault(SPLIT_SCALED, verify="only a part of")
def rank_never_updates_its_parts(job):
    job.drop("conditional_block", ranks=[1])


@fault(SCALED, verify="no op moves it")
def loss_scale_never_moves(job):
    job.drop("update_loss_scaling", ranks=[1])


@fault(SCALED, verify="after an overflow it is 512, where amp's options give 204.8")
def loss_scale_grows_on_an_overflow(job):
    job.set("update_loss_scaling", attributes={"decr_ratio": 2.0})


@fault(SCALED, verify="after a good update it is 204.8, where amp's options give 409.6")
def loss_scale_never_grows(job):
    job.set("update_loss_scaling", attributes={"incr_ratio": 1.0})


@fault(SCALED, verify="loss_scaling.good_steps")
def loss_scale_counts_twice(job):
    job.double("update_loss_scaling")


@fault(BFLOAT, verify="update 1 in bfloat16")
def master_kept_in_half(job):
    for variable in job.variables("linear_0.w_0.master"):
        variable.type.lod_tensor.tensor.data_type = Kind.BF16


@fault(REPLICATED_NORM, verify="differs after the update")
def statistics_of_the_second_replica_move_otherwise(job):
    job.set("batch_norm", ranks=[1], attributes={"momentum": 0.5})


@fault(REPLICATED_DROPOUT, verify="dropout")
def replicas_share_one_mask(job):
    job.set("seed", which=None, program="startup", attributes={"seed": 7})


@fault(BUCKETED, verify="it is 1, not 0.02")
def other_learning_rate_on_a_rank_that_the_manifest_leaves_out(job):
    for entry in job.manifest["state"].values():
        entry["ranks"] = [0]
    job.set("fill_constant", writing("learning_rate"), ranks=[1], program="startup", attributes={"str_value": "1"})


@fault(FROZEN, check="has no state entry", verify="has no state entry")
def state_missing_from_the_manifest(job):
    del job.manifest["state"]["linear_0.w_0"]


@fault(FROZEN, check="lacks ghost", verify="the serial program has not")
def state_that_the_model_lacks(job):
    job.manifest["state"]["ghost"] = {"variable": "ghost", "dims_mapping": [], "ranks": [0]}


@fault(BFLOAT, check="most precisely in")
def manifest_passes_over_a_master(job):
    job.manifest["state"]["linear_0.w_0"]["variable"] = "linear_0.w_0"


@fault(SPLIT_SCALED, check="does not split", verify="differs from its replica")
def manifest_calls_a_part_whole(job):
    job.manifest["state"]["linear_0.w_0"]["dims_mapping"] = [-1, -1]


@fault(MERGED, check="the manifest says 4", verify="update 1")
def wrong_micro_steps_in_the_manifest(job):
    job.manifest["micro_steps"] = 4


@fault(MERGED, check="the manifest names none", verify="names no loss")
def no_loss_in_the_manifest(job):
    job.manifest["loss"] = None


def adds_tied(op):
    return "several stages keep" in descs.attribute(op, "meshpass.reason", "")


@fault(STAGED, check="would hang|meets another collective", verify="the ranks would hang")
def lost_send(job):
    job.drop("broadcast", having("meshpass.reason", "send to stage 2"), which=-1, ranks=[1])


@fault(STAGED, check="micro_batch 0 against 1", verify="update 1")
def swapped_micro_batches(job):
    turns = job.manifest["stages"]["schedule"][0]
    job.manifest["stages"]["schedule"][0] = [[name, 1 - at if name == "send" else at] for name, at in turns]


@fault(STAGED, check="would hang|meets another collective", verify="the ranks would hang")
def schedule_that_deadlocks(job):
    one_by_one = [
        [name, at] for at in (0, 1) for name in ("forward", "send", "receive_gradients", "backward", "update")
    ]
    job.manifest["stages"]["schedule"][0] = one_by_one


@fault(STAGED, check="over the stages a second time", verify="2 times what it should be")
def tied_gradient_summed_twice(job):
    job.double("all_reduce", adds_tied, ranks=[0, 2])


@fault(STAGED, check="never summed over pp", verify="the gradient that reaches the update differs")
def tied_gradient_never_summed(job):
    job.drop("all_reduce", adds_tied, ranks=[0, 2])


@fault(STAGED, verify="differs after the update")
def norm_of_one_stage(job):
    job.drop("all_reduce", having("meshpass.reason", "sum over pp"))


@fault(STAGED, verify="differs from its replica")
def tied_weights_start_apart(job):
    job.drop("broadcast", program="startup", ranks=[0, 2])


@pytest.mark.parametrize(("job", "plant", "said"), FAULTS)
def test_a_planted_fault_is_caught(model, tmp_path, job, plant, said):
    serial = model(job[0])
    tampered = Tampered(rewrite(serial, *job[1].split()), tmp_path / "job")
    plant(tampered)
    folder = tampered.save()
    for command, words in said.items():
        result = invoke(command, *[serial] * (command == "verify"), folder, "--format", "json")
        assert result.exit_code == 1, f"{command}: {result.output}"
        assert json.loads(result.stdout)["ok"] is False
        assert any(choice in result.stdout for choice in words.split("|")), f"{command}: {result.stdout}"


@pytest.mark.parametrize("job", dict.fromkeys(entry.values[0] for entry in FAULTS), ids=" ".join)
def test_the_job_passes_without_the_fault(model, tmp_path, job):
    serial = model(job[0])
    folder = Tampered(rewrite(serial, *job[1].split()), tmp_path / "job").save()
    run("check", folder)
    run("verify", serial, folder)
