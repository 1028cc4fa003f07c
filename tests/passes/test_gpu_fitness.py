"""What a GPU demands of a job, read from its files: kernels, alignment, order and the place of seeds."""

import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
from paddle import nn

from support import descs, feeds
from support.cluster import Cluster
from support.commands import passes, report, rewrite, run
from support.compare import assert_trains_alike
from support.descs import Kind
from support.models.parts import classify, features, linear, momentum


def convolutions():
    x = nn.Conv2D(4, 4, 3, padding=1)(features(4, 6, 6))
    for layer in (nn.Conv2D, nn.Conv2DTranspose):
        for groups in (4, 1):
            x = nn.functional.tanh(layer(4, 4, 3, padding=1, groups=groups)(x))
    return classify(x.flatten(1)), momentum()


def dropping():
    x = linear(nn.functional.relu(linear(features(), 16)), 8)
    return classify(nn.functional.dropout(x, 0.5)), momentum()


def top_block(job, title="main"):
    return descs.load((job / "rank0" if (job / "rank0").exists() else job) / f"{title}.pdmodel").blocks[0]


def findings(job, status=0):
    return json.loads(run("check", job, "--format", "json", status=status).stdout)["findings"]


def tampered(job, folder, change):
    shutil.copytree(job, folder)
    for path in folder.rglob("main.pdmodel"):
        program = descs.load(path)
        change(program.blocks[0])
        path.write_bytes(program.SerializeToString())
    return folder


@pytest.mark.parametrize("order", [("amp", "recompute"), ("recompute", "amp")])
def test_convolutions_go_to_half_only_as_a_gpu_can_run_them(model, order):
    job = rewrite(model(convolutions), *passes(*order))
    block, found = top_block(job), defaultdict(set)
    dtypes = {var.name: descs.dtype_of(var) for var in block.vars}
    ops = [op for op in block.ops if "conv2d" in op.type]
    for op in ops:
        form = dtypes[descs.inputs(op)["Filter"][0]], descs.attribute(op, "use_cudnn")
        found[op.type.removesuffix("_grad")].add(form)
    assert len(ops) > 10  # replays among them
    assert found == {
        "conv2d": {("float16", True)},
        "conv2d_transpose": {("float16", True)},
        "depthwise_conv2d": {("float16", False)},
        "depthwise_conv2d_transpose": {("float32", False)},
    }
    assert findings(job) == []


def test_a_white_op_with_no_kernel_is_noted_and_the_job_trains(model):
    serial, spec = model(convolutions), "amp:init_loss_scaling=256,custom_white_list=depthwise_conv2d_transpose"
    note = "amp: depthwise_conv2d_transpose is on custom_white_list, but keeps its dtype: a GPU has no float16 kernel"
    assert any(line.startswith(note) for line in report("apply", serial, "-p", spec)["notes"])
    assert_trains_alike(serial, rewrite(serial, "-p", spec), "float16")


def test_check_warns_of_a_half_convolution_without_cudnn(model, tmp_path):
    def change(block):
        descs.set_attribute(next(op for op in block.ops if op.type == "conv2d"), "use_cudnn", False)

    (found,) = findings(tampered(rewrite(model(convolutions), "-p", "amp"), tmp_path / "job", change))
    assert (found["rule"], found["severity"]) == ("kernel", "warning")
    assert "conv2d" in found["op"]
    assert "no float16 kernel on a GPU without cuDNN. Set use_cudnn=True" in found["message"]


def test_check_warns_of_an_op_with_no_kernel_for_its_dtype(model, tmp_path):
    def change(block):
        next(op for op in block.ops if op.type == "matmul_v2").type = "matmul"

    job = rewrite(model("line"), "-p", "amp:dtype=bfloat16")
    (found,) = findings(tampered(job, tmp_path / "job", change))
    assert (found["rule"], found["severity"]) == ("kernel", "warning")
    assert "no bfloat16 kernel on a GPU. Give it float16 or float32 or float64 operands" in found["message"]


def test_legacy_bfloat16_gradients_are_all_reduced(model):
    serial, pipeline = model("mlp"), passes("amp:level=o2,dtype=bfloat16", "sharding:stage=2")
    job = rewrite(serial, "--mesh", "dp=2", "--target", "legacy", *pipeline)
    cluster = assert_trains_alike(serial, job, "bfloat16")
    assert {call.type for call in cluster.log if call.dtype == "bfloat16"} == {"c_allreduce_sum", "c_broadcast"}
    assert findings(job) == []


@pytest.mark.parametrize("more", [(), ("amp:level=o2,init_loss_scaling=256",)])
def test_paddle_lays_buckets_out_as_declared_and_their_padding_is_never_used(model, more):
    serial = model("gpt")
    job = rewrite(serial, "--mesh", "dp=2", *passes(*more, "sharding:stage=2"))
    cluster, clean, batch = Cluster(job), Cluster(job), feeds.batches(serial)[0]
    rank, masks = cluster.ranks[0], defaultdict(list)
    for op in (op for op in descs.every_op(rank.main) if op.type == "coalesce_tensor"):
        (buffer,) = descs.outputs(op)["FusedOutput"]
        unit = 256 // (4 if rank.dtype(buffer) == "float32" else 2)
        sizes = [np.prod(descs.tensor_of(rank.variables[name]).dims) for name in descs.inputs(op)["Input"]]
        mask = np.concatenate([np.arange(size + -size % unit) >= size for size in sizes])
        assert list(descs.tensor_of(rank.variables[buffer]).dims) == [mask.size]
        masks[(mask.size,)].append(mask)
    spoiled = []

    def spoil(call, results):
        if call.shape in masks:
            padding = np.all(masks[call.shape], axis=0)
            spoiled.append(padding.sum())
            for result in results:
                result[padding] = np.nan

    cluster.on_collective = spoil
    for each in (cluster, clean):
        each.step(batch)
    assert len(spoiled) == sum(map(len, masks.values()))
    assert sum(spoiled) > 0
    for name in (name for name in rank.persistable if name in rank):
        np.testing.assert_array_equal(rank[name], clean.ranks[0][name], name)


def test_check_finds_a_bucket_declared_without_its_padding(model, tmp_path):
    def change(block):
        (buffer,) = next(descs.outputs(op)["FusedOutput"] for op in block.ops if op.type == "coalesce_tensor")
        descs.tensor_of(next(var for var in block.vars if var.name == buffer)).dims[0] = 9

    job = rewrite(model("line"), "--mesh", "dp=2", "-p", "data-parallel")
    (found,) = findings(tampered(job, tmp_path / "job", change), status=1)
    assert "the shape [128], but it is declared [9]" in found["message"]


def ancestors(ops):
    """For each op, the ops that must have run before it, since they wrote what it reads or writes."""
    found, writer = [], {}
    for index, op in enumerate(ops):
        direct = {writer[name] for _, name in descs.operands(op) if name in writer}
        found.append(direct.union(*(found[earlier] for earlier in direct)))
        writer.update((name, index) for names in descs.outputs(op).values() for name in names if name != "@EMPTY@")
    return found


@pytest.mark.parametrize(
    "pipeline",
    [
        ["data-parallel:bucket_mb=0"],
        ["sharding:stage=2,bucket_mb=0.004"],
        ["amp", "recompute", "sharding:stage=3,bucket_mb=0"],
    ],
    ids=" ".join,
)
def test_the_backward_pass_waits_for_each_reduction(model, pipeline):
    ops = list(top_block(rewrite(model("gpt"), "--mesh", "dp=2", *passes(*pipeline))).ops)
    before = ancestors(ops)
    gradients = [index for index, op in enumerate(ops) if op.type.endswith("_grad")]
    reductions = [index for index, op in enumerate(ops[: gradients[-1]]) if op.type in ("reduce", "all_reduce")]
    assert len(reductions) > 3
    for reduction in reductions:
        assert reduction in before[next(index for index in gradients if index > reduction)]
        assert reduction in before[gradients[-1]]


def test_a_shared_seed_counts_on_the_host(model):
    serial = model(dropping)
    job = rewrite(serial, "--mesh", "mp=2", "-p", "tensor-parallel")
    main, startup = top_block(job), top_block(job, "startup")
    (counter,) = next(descs.inputs(op)["Seed"] for op in main.ops if op.type == "dropout")
    (advance,), (made,) = ([op for op in b.ops if [counter] in descs.outputs(op).values()] for b in (main, startup))
    assert (advance.type, descs.attribute(advance, "op_device")) == ("increment", "cpu")
    assert (made.type, descs.attribute(made, "dst_place_type")) == ("memcpy", 0)
    cluster = Cluster(job)
    variable, first = cluster.ranks[0].variables[counter], cluster.ranks[0][counter]
    assert (variable.persistable, descs.tensor_of(variable).data_type, first.shape) == (True, Kind.INT32, (1,))
    cluster.step(feeds.batches(serial)[0])
    assert [rank[counter] for rank in cluster.ranks] == [first + 1] * 2
