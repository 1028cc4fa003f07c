"""Models that are legitimate but rare: each once gave a wrong job, or was refused."""

import shutil

import numpy as np
import paddle
import pytest
from paddle import nn

from support import descs, feeds
from support.cluster import Cluster
from support.commands import manifest_of, passes, refusal, report, rewrite, run
from support.compare import assert_trains_alike
from support.models.parts import adamw, classify, cross_entropy, features, linear, momentum

TENSOR, MERGE = "tensor-parallel", "gradient-merge:steps=2"


def logits():
    return linear(paddle.tanh(linear(features(), 16)), 8)


def adaptive_clip():
    """Each gradient is clipped by the norm of its parameter, which depends on no batch."""
    loss, optimizer = cross_entropy(logits()), momentum()
    clipped = []
    for parameter, gradient in optimizer.backward(loss):
        limit, norm = (paddle.sqrt(paddle.sum(paddle.square(each))) for each in (parameter, gradient))
        limit = 0.05 * limit + 0.01
        clipped.append((parameter, gradient * (limit / paddle.maximum(norm, limit))))
    optimizer.apply_gradients(clipped)
    return loss


def temperature():
    """The clip leaves the gradient of the 0-D parameter declared as [1]."""
    scale = paddle.static.create_parameter([], "float32", "scale", default_initializer=nn.initializer.Uniform())
    return cross_entropy(logits() * paddle.exp(scale)), adamw(clip_norm=0.3)


def scaled_by_paddle():
    """Paddle's own loss scaling. On a CPU it inserts no casts."""
    optimizer = paddle.optimizer.Adam(0.02, epsilon=0.05, grad_clip=nn.ClipGradByGlobalNorm(0.3))
    scaling = {"init_loss_scaling": 128.0, "incr_every_n_steps": 2, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5}
    loss = cross_entropy(linear(paddle.tanh(logits()), 8))
    lists = paddle.static.amp.CustomOpLists(custom_black_list=["matmul_v2", "elementwise_add"])
    paddle.static.amp.decorate(optimizer, lists, use_dynamic_loss_scaling=True, **scaling).minimize(loss)
    return loss


def merged_by_paddle():
    loss = classify(features())
    paddle.incubate.optimizer.GradientMergeOptimizer(paddle.optimizer.SGD(0.1), k_steps=2).minimize(loss)
    return loss


def assert_right(serial, mesh, specs, precision="float32"):
    job = rewrite(serial, *["--mesh", mesh] * bool(mesh), *passes(*specs), "--strict")
    assert_trains_alike(serial, job, precision)
    assert report("check", job)["findings"] == []
    run("verify", serial, job)
    return job


@pytest.mark.parametrize(
    ("mesh", "specs"),
    [
        ("mp=2", [TENSOR]),
        ("mp=2", [TENSOR, MERGE]),
        ("mp=2", [MERGE, TENSOR]),
        ("dp=2,mp=2", [TENSOR, "sharding:stage=2", MERGE]),
        ("dp=2,mp=2", [TENSOR, "sharding:stage=3", MERGE]),
        ("dp=2,mp=2", [TENSOR, "sharding:stage=3"]),
    ],
)
def test_the_norm_of_a_split_parameter_is_summed_once(model, mesh, specs):
    assert_right(model(adaptive_clip), mesh, specs)


SCALARS = "scale", "scale_moment1_0", "scale_moment2_0"
SCALAR_JOBS = [
    ("mp=2", [TENSOR]),
    ("dp=2", ["annotate", "data-parallel"]),
    ("dp=2", ["sharding:stage=3"]),
    ("", ["recompute", MERGE]),
    ("dp=2,mp=2", [TENSOR, "sharding:stage=2", MERGE]),
]


@pytest.mark.parametrize(("mesh", "specs"), SCALAR_JOBS)
def test_a_scalar_parameter_and_its_moments_have_no_dimension_to_map(model, mesh, specs):
    state = manifest_of(assert_right(model(temperature), mesh, specs))["state"]
    assert [state[name]["dims_mapping"] for name in SCALARS] == [[]] * 3


@pytest.mark.parametrize("level", ["o1", "o2"])
def test_a_scalar_parameter_under_amp(model, level):
    specs = [TENSOR, f"amp:level={level},init_loss_scaling=256", "sharding:stage=2"]
    assert_right(model(temperature), "dp=2,mp=2", specs, "float16")


@pytest.mark.parametrize("title", ["main", "startup"])
@pytest.mark.parametrize(("mesh", "specs"), SCALAR_JOBS)
def test_one_program_may_declare_a_scalar_as_a_vector(model, tmp_path, title, mesh, specs):
    serial = shutil.copytree(model(temperature), tmp_path / "serial")
    program = descs.load(serial / f"{title}.pdmodel")
    for variable in (variable for variable in program.blocks[0].vars if variable.name in SCALARS):
        descs.tensor_of(variable).dims.append(1)
    for attribute in (
        a for op in program.blocks[0].ops if {*descs.outputs(op).get("Out", ())} & {*SCALARS} for a in op.attrs
    ):
        if attribute.name == "shape":  # of an initialiser
            attribute.longs.append(1)
    (serial / f"{title}.pdmodel").write_bytes(program.SerializeToString())
    assert_right(serial, mesh, specs)


@pytest.mark.parametrize(
    ("mesh", "specs"),
    [
        ("dp=2", ["data-parallel"]),
        ("dp=2", ["sharding:stage=2"]),
        ("dp=8", ["sharding:stage=1"]),  # two ranks own nothing
        ("dp=2", ["data-parallel", MERGE]),
        ("dp=2,mp=2", [TENSOR, "sharding:stage=3"]),
    ],
)
def test_gradients_are_followed_through_paddles_own_loss_scaling(model, mesh, specs):
    serial = model(scaled_by_paddle)
    assert "update_loss_scaling" in [op.type for op in descs.every_op(descs.load(serial / "main.pdmodel"))]
    assert_right(serial, mesh, specs)


@pytest.mark.parametrize("spec", ["data-parallel", "sharding:stage=2"])
def test_under_paddles_own_loss_scaling_all_replicas_skip_when_one_overflows(model, spec):
    serial = model(scaled_by_paddle)
    cluster = Cluster(rewrite(serial, "--mesh", "dp=2", "-p", spec))
    cluster.on_feed = lambda rank, feed: feed["x"].fill(np.nan if rank else 1)
    before = cluster.state()
    cluster.step(feeds.batches(serial)[0])
    after = cluster.state()
    assert [name for name in before if not np.array_equal(before[name], after[name])] == ["loss_scaling_0"]
    assert after["loss_scaling_0"] == 64


def test_a_block_may_be_its_own_forward_block(model, tmp_path):
    serial = model(merged_by_paddle)
    assert descs.load(serial / "main.pdmodel").blocks[1].forward_block_idx == 1
    assert " = sgd(" in run("show", serial).stdout
    assert report("check", serial)["findings"] == []
    run("apply", serial, "-o", tmp_path / "copy.pdmodel")
    assert (tmp_path / "copy.pdmodel").read_bytes() == (serial / "main.pdmodel").read_bytes()
    assert "inside a sub-block" in refusal("apply", serial, "--mesh", "dp=2", "-p", "data-parallel")
