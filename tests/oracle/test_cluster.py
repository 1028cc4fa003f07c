"""The oracle itself, on jobs that are made by hand: it must accept the right ones and reject the wrong ones."""

import json

import numpy as np
import pytest

from support import descs, feeds
from support.cluster import Cluster
from support.compare import assert_trains_alike
from support.descs import JobFault, Kind, conditional, declare, new_op

BACKWARD = 1


def two_replicas(serial, folder, exchange):
    """A dp=2 job. `exchange(rank, program, gradients)` gives the ops that follow the backward pass."""
    for rank in range(2):
        main, startup = descs.load(serial / "main.pdmodel"), descs.load(serial / "startup.pdmodel")
        ops = list(main.blocks[0].ops)
        gradients = [f"{name}@GRAD" for op in ops for name in descs.inputs(op).get("Param", [])]
        end = 1 + max(i for i, op in enumerate(ops) if descs.attribute(op, "op_role", 0) & BACKWARD)
        descs.replace_ops(main.blocks[0], [*ops[:end], *exchange(rank, main, gradients), *ops[end:]])
        (folder / f"rank{rank}").mkdir()
        (folder / f"rank{rank}/main.pdmodel").write_bytes(main.SerializeToString())
        (folder / f"rank{rank}/startup.pdmodel").write_bytes(startup.SerializeToString())
    state = {
        v.name: {"variable": v.name, "dims_mapping": [-1] * len(descs.tensor_of(v).dims), "ranks": [0, 1]}
        for v in main.blocks[0].vars
        if v.persistable
    }
    (folder / "meshpass.json").write_text(json.dumps({"mesh": {"dp": 2}, "rings": {"0": [[0, 1]]}, "state": state}))
    return folder


def collective(name, op_type="all_reduce", **attributes):
    source, target = ("X", "Out") if op_type.startswith("c_") else ("x", "out")
    return new_op(op_type, {source: [name]}, {target: [name]}, ring_id=0, **attributes)


def scaled(names, factor=0.5):
    return [new_op("scale", {"X": [name]}, {"Out": [name]}, scale=factor) for name in names]


def averaged(rank, program, gradients):
    return [*map(collective, gradients), *scaled(gradients)]


def legacy(rank, program, gradients):
    return [*(collective(name, "c_allreduce_sum") for name in gradients), *scaled(gradients)]


def through_rank_1(rank, program, gradients):
    sums = [collective(name, "reduce", root_id=1) for name in gradients]
    return [*sums, *scaled(gradients), *(collective(name, "broadcast", root=1) for name in gradients)]


def fused(rank, program, gradients):
    buffer = declare(program.blocks[0], "buffer", Kind.FP32)
    writes = {"Output": gradients, "FusedOutput": [buffer]}
    fuse = new_op("coalesce_tensor", {"Input": gradients}, writes, dtype=Kind.FP32, copy_data=True)
    tie = new_op("nop", {"X": [*gradients, buffer]}, {"Out": gradients})
    return [fuse, collective(buffer), *scaled([buffer]), tie]


def nested(rank, program, gradients):
    top = program.blocks[0]
    outer = program.blocks.add(idx=len(program.blocks), parent_idx=0)
    inner = program.blocks.add(idx=len(program.blocks), parent_idx=outer.idx, ops=map(collective, gradients))
    always = declare(top, "always", Kind.BOOL)
    outer.ops.extend([conditional(outer, always, inner.idx, gradients), *scaled(gradients)])
    true = new_op("fill_constant", {}, {"Out": [always]}, shape=[1], dtype=Kind.BOOL, value=1.0)
    return [true, conditional(top, always, outer.idx, gradients)]


@pytest.mark.parametrize("name", ["line", "schedule"])
@pytest.mark.parametrize("exchange", [averaged, legacy, through_rank_1, fused, nested])
def test_a_right_job_passes(model, tmp_path, name, exchange):
    assert_trains_alike(model(name), two_replicas(model(name), tmp_path, exchange))


@pytest.mark.parametrize("name", ["cond", "while_loop"])
def test_a_collective_may_part_control_flow_from_its_gradient(model, tmp_path, name):
    job = two_replicas(model(name), tmp_path, averaged)
    for path in job.glob("*/main.pdmodel"):
        main = descs.load(path)
        ops = list(main.blocks[0].ops)
        start = next(i for i, op in enumerate(ops) if descs.attribute(op, "op_role", 0) & BACKWARD)
        ops.insert(start, collective("linear_0.w_0", "broadcast", root=0))
        descs.replace_ops(main.blocks[0], ops)
        path.write_bytes(main.SerializeToString())
    assert_trains_alike(model(name), job)


WRONG = {
    "trains differently": lambda rank, _, gradients: [*map(collective, gradients), *scaled(gradients, 0.51)],
    "replicas of .* differ": lambda rank, program, gradients: averaged(rank, program, gradients[1:]),
    "would hang": lambda rank, program, gradients: averaged(rank, program, gradients[: 1 + rank]),
    "ranks disagree": lambda rank, _, gradients: [collective(name, "broadcast", root=rank) for name in gradients],
    "is not declared": lambda *_: [collective("misspelt")],
    "holds no value": lambda rank, program, _: [collective(declare(program.blocks[0], "unwritten", Kind.FP32))],
}


@pytest.mark.parametrize("complaint", WRONG)
def test_a_wrong_job_fails(model, tmp_path, complaint):
    with pytest.raises(AssertionError, match=complaint):
        assert_trains_alike(model("gpt"), two_replicas(model("gpt"), tmp_path, WRONG[complaint]))


def test_a_reduce_leaves_nan_off_the_root(model, tmp_path):
    cluster = Cluster(two_replicas(model("line"), tmp_path, lambda *_: [collective("y", "reduce", root_id=1)]))
    batch = feeds.batches(model("line"))[0]
    cluster.step(batch)
    assert np.isnan(cluster.ranks[0]["y"]).all()
    np.testing.assert_array_equal(cluster.ranks[1]["y"], batch["y"][:8] + batch["y"][8:])
    assert [(call.type, call.ring, call.bytes, call.dtype) for call in cluster.log] == [("reduce", 0, 32, "float32")]


def test_unseeded_ranks_start_apart_without_a_broadcast(model, tmp_path):
    cluster = Cluster(two_replicas(model("line"), tmp_path, averaged), seeded=False)
    with pytest.raises(JobFault, match=r"replicas of linear_0\.w_0 differ"):
        cluster.state()


def test_hooks_reach_one_rank(model, tmp_path):
    def spoil_feed(rank, feed):
        feed["y"][:] = rank

    cluster = Cluster(two_replicas(model("line"), tmp_path, averaged))
    cluster.on_feed = spoil_feed
    cluster.on_collective = lambda call, results: results[1].fill(np.inf)
    cluster.step(feeds.batches(model("line"))[0])
    assert [rank["y"].mean() for rank in cluster.ranks] == [0, 1]
    assert [np.isfinite(rank["linear_0.w_0"]).all() for rank in cluster.ranks] == [True, False]


def test_empty_memory_is_nan_and_a_fused_half_buffer_is_rounded(model, tmp_path):
    def exchange(rank, program, gradients):
        part, buffer, unfilled = (declare(program.blocks[0], name, Kind.FP16) for name in ("a", "b", "c"))
        writes = {"Output": [part], "FusedOutput": [buffer]}
        return [
            new_op("empty", {}, {"Out": [unfilled]}, shape=[2], dtype=Kind.FP16),
            new_op("fill_constant", {}, {"Out": [part]}, shape=[2], dtype=Kind.FP16, value=[2048.0, 1.0][rank]),
            new_op("coalesce_tensor", {"Input": [part]}, writes, dtype=Kind.FP16, copy_data=True),
            collective(buffer),
            *scaled([buffer]),
        ]

    cluster = Cluster(two_replicas(model("line"), tmp_path, exchange))
    cluster.step(feeds.batches(model("line"))[0])
    assert cluster.log[0].dtype == "float16"
    assert cluster.ranks[1]["a"].tolist() == [1024, 1024]
    assert np.isnan(cluster.ranks[1]["c"]).all()


def test_state_joins_the_pieces_of_a_split_tensor(model, tmp_path):
    cluster = Cluster(two_replicas(model("line"), tmp_path, averaged))
    cluster.manifest["state"]["linear_0.w_0"]["dims_mapping"] = [-1, 0]
    for number, rank in enumerate(cluster.ranks):
        rank["linear_0.w_0"] = np.full([8, 1], number)
    assert cluster.state()["linear_0.w_0"].tolist() == [[0, 1]] * 8
