"""What the written ops and variables say about themselves."""

import pytest

from support import descs, models
from support.commands import manifest_of, passes, rewrite

BACKWARD, OPTIMIZE = 1, 2
MERGE = "gradient-merge:steps=2"
PIPELINES = [("data-parallel",), ("data-parallel", MERGE), (MERGE, "data-parallel:bucket_mb=0")]


def written(serial, pipeline, which="main"):
    return descs.load(rewrite(serial, "--mesh", "dp=2", *passes(*pipeline)) / f"rank1/{which}.pdmodel")


def marks(variable):
    return {attr.name: attr.s or list(attr.ints) for attr in variable.attrs}


def role_pairs(op):
    names = descs.attribute(op, "op_role_var", [])
    return list(zip(names[::2], names[1::2]))


@pytest.mark.parametrize("pipeline", PIPELINES, ids="+".join)
@pytest.mark.parametrize("which", ["main", "startup"])
def test_what_is_inserted_has_its_role_mesh_and_mapping(model, pipeline, which):
    serial, program = descs.load(model("finetune") / f"{which}.pdmodel"), written(model("finetune"), pipeline, which)
    variables = {variable.name: variable for block in program.blocks for variable in block.vars}
    inserted = [op for op in descs.every_op(program) if descs.attribute(op, "meshpass.pass")]
    assert len(inserted) == len([*descs.every_op(program)]) - len([*descs.every_op(serial)]) > 0
    for op in inserted:
        assert descs.attribute(op, "op_role") in ({BACKWARD, OPTIMIZE} if which == "main" else {0}), op.type
        assert descs.attribute(op, "meshpass.mesh_axes") == "dp", op.type
        assert descs.attribute(op, "meshpass.mesh_shape") == [2], op.type
        assert len(descs.attribute(op, "meshpass.operand_mappings")) == len(descs.operands(op)), op.type
    for name in variables.keys() - {variable.name for variable in serial.blocks[0].vars}:
        if descs.is_dense(variables[name]):
            found = marks(variables[name])
            assert (found["meshpass.mesh_axes"], found["meshpass.mesh_shape"]) == ("dp", [2]), name
            assert found["meshpass.dims_mapping"] == [-1] * len(descs.tensor_of(variables[name]).dims), name


@pytest.mark.parametrize("pipeline", PIPELINES, ids="+".join)
@pytest.mark.parametrize("builder", ["gpt", models.with_optimizer("adam", "norm", "l2")], ids=["gpt", "clip+decay"])
def test_op_role_var_is_never_stale(model, builder, pipeline):
    ops = list(descs.every_op(written(model(builder), pipeline)))
    update = [op for op in ops if descs.attribute(op, "op_role") & OPTIMIZE]
    read_in_update = {name for op in update for names in descs.inputs(op).values() for name in names}
    updated = []
    for op in update:
        reads = descs.inputs(op)
        if "Param" in reads:
            assert role_pairs(op) == [(*reads["Param"], *reads["Grad"])]
            updated += reads["Param"]
        assert {gradient for _, gradient in role_pairs(op)} <= read_in_update, descs.describe(op)

    announced = []
    for op in (op for op in ops if descs.attribute(op, "op_role") & BACKWARD):
        for parameter, gradient in role_pairs(op):
            assert any(gradient in names for names in descs.outputs(op).values()), descs.describe(op)
            assert gradient in read_in_update
            announced.append(parameter)
    assert sorted(announced) == sorted(updated)


def test_the_manifest_describes_the_job(model):
    serial = descs.load(model("finetune") / "main.pdmodel").blocks[0].vars
    manifest = manifest_of(
        rewrite(model("finetune"), "--mesh", "dp=3", *passes("data-parallel:rings=2,bucket_mb=0", MERGE))
    )
    assert (manifest["format"], manifest["mesh"], manifest["micro_steps"]) == (1, {"dp": 3}, 2)
    assert manifest["rings"] == {"1": [[0, 1, 2]], "2": [[0, 1, 2]]}
    assert manifest["pipeline"] == ["data-parallel:bucket_mb=0,rings=2", MERGE]
    assert manifest["state"] == {
        v.name: {"variable": v.name, "dims_mapping": [-1] * len(descs.tensor_of(v).dims), "ranks": [0, 1, 2]}
        for v in serial
        if v.persistable
    }
