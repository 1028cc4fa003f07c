"""Paddle's declarations are not all true. `check` allows for that, and for no more."""

import json

import paddle
import pytest
from paddle import nn

from support import descs
from support.commands import report, rewrite, run
from support.descs import Kind
from support.models.parts import classify, features, linear, momentum
from support.tamper import Tampered


def orthogonal():
    """The initialiser transposes and reshapes in place, so its variables change their shapes on the way."""
    options = {"weight_attr": nn.initializer.Orthogonal()}
    x = nn.Conv2D(2, 4, 3, **options)(features(2, 4, 4)).flatten(1)
    return classify(linear(paddle.tanh(linear(x, 32, **options)), 8, **options)), momentum()


def after_an_unknown_op():
    x = features()
    return classify(x * paddle.tanh(paddle.i0e(x))), momentum()


def found(job, status):
    findings = json.loads(run("check", job.save(), "--format", "json", status=status).stdout)["findings"]
    return {(finding["severity"], finding["rule"]) for finding in findings}


def result_of(job, op_type, **where):
    outputs = descs.outputs(job.ops(op_type, **where)[-1])
    (name,) = outputs.get("Out") or outputs["out"]
    return descs.tensor_of(job.variables(name, **where)[0])


def test_a_variable_that_is_used_again_may_change_its_shape(model):
    serial = model(orthogonal)
    assert report("check", serial)["findings"] == []
    assert report("check", rewrite(serial, "--mesh", "mp=2", "-p", "tensor-parallel"))["findings"] == []


def test_its_last_shape_must_be_the_declared_one(model, tmp_path):
    job = Tampered(model(orthogonal), tmp_path / "job")
    result_of(job, "reshape2", program="startup").dims[0] += 1
    assert ("error", "shape") in found(job, 1)


def test_the_dtype_of_an_unknown_ops_result_is_at_most_a_warning(model, tmp_path):
    job = Tampered(model(after_an_unknown_op), tmp_path / "job")
    for op_type in ("i0e", "tanh"):  # Paddle passes a wrong dtype on
        result_of(job, op_type).data_type = Kind.FP64
    assert found(job, 0) == {("warning", "dtype")}


def test_so_is_its_shape(model, tmp_path):
    job = Tampered(model(after_an_unknown_op), tmp_path / "job")
    result_of(job, "i0e").dims[1] += 1
    assert found(job, 0) == {("warning", "shape")}


@pytest.mark.parametrize("rule", ["dtype", "shape"])
def test_a_fault_beside_an_unknown_op_is_still_an_error(model, tmp_path, rule):
    job = Tampered(model(after_an_unknown_op), tmp_path / "job")
    weight = descs.tensor_of(job.variables(descs.inputs(job.ops("matmul_v2")[0])["Y"][0])[0])
    if rule == "dtype":
        weight.data_type = Kind.FP64
    else:
        weight.dims[0] += 1
    assert ("error", rule) in found(job, 1)


def recomputed_by_paddle():
    x = features()
    hidden = paddle.tanh(linear(paddle.tanh(linear(x, 16).reshape([-1, 4, 4])).reshape([-1, 16]), 8))
    optimizer = paddle.incubate.optimizer.RecomputeOptimizer(momentum())
    optimizer._set_checkpoints([x, hidden])
    return classify(hidden), optimizer


def test_a_block_that_no_op_runs_is_not_held_to_the_declarations(model):
    """Paddle's recompute leaves copies of the forward ops in such blocks, and they keep the sizes of whole tensors."""
    job = rewrite(model(recomputed_by_paddle), "--mesh", "mp=2", "-p", "tensor-parallel")
    assert len(descs.load(job / "rank0/main.pdmodel").blocks) > 1
    assert report("check", job)["findings"] == []
