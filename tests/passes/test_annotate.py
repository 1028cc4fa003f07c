import paddle
import pytest

from support import descs
from support.commands import contents, refusal, rewrite, run
from support.compare import assert_trains_alike
from support.models.variants import biased_pair

MESH = "--mesh", "dp=2,mp=2"
SHARDS = "--shard", "up.w=-,mp", "--shard", "down.w=mp,-"
DP, MP, WHOLE = 0, 1, -1


@pytest.fixture
def serial(model):
    return model(biased_pair)


@pytest.fixture
def annotated(serial):
    return rewrite(serial, *MESH, *SHARDS, "-p", "annotate")


def mappings(path):
    return {
        var.name: list(attr.ints)
        for block in descs.load(path).blocks
        for var in block.vars
        for attr in var.attrs
        if attr.name == "meshpass.dims_mapping"
    }


@pytest.mark.parametrize("name", ["gpt", "while_loop"])
def test_no_op_comes_or_goes_and_all_are_annotated(model, name):
    job = rewrite(model(name), *MESH, "--shard", "linear_0.w_0=-,mp", "-p", "annotate")
    for file in ("main.pdmodel", "startup.pdmodel"):
        before, after = descs.load(model(name) / file), descs.load(job / file)
        old, new = (
            [(op.type, descs.inputs(op), descs.outputs(op)) for op in descs.every_op(p)] for p in (before, after)
        )
        assert new == old
        assert {tuple(descs.attribute(op, "meshpass.mesh_shape")) for op in descs.every_op(after)} == {(2, 2)}
        assert mappings(job / file).keys() == {var.name for block in before.blocks for var in block.vars}


def test_by_default_the_batch_is_on_dp_and_the_rest_is_replicated(serial):
    found = mappings(rewrite(serial, *MESH, "-p", "annotate") / "main.pdmodel")
    assert found["x"] == found["tanh_0.tmp_0"] == found["tanh_0.tmp_0@GRAD"] == [DP, WHOLE]
    assert found["up.w"] == found["up.w@GRAD"] == [WHOLE, WHOLE]
    assert not any(MP in mapping for mapping in found.values())


def test_mappings_spread_through_forward_backward_and_optimizer(annotated):
    found = mappings(annotated / "main.pdmodel")
    assert found["tanh_0.tmp_0"] == found["tanh_0.tmp_0@GRAD"] == [DP, MP]
    assert found["up.w@GRAD"] == found["up.w_velocity_0"] == [WHOLE, MP]
    assert found["up.b"] == found["up.b_velocity_0"] == [MP]
    assert (found["down.b"], found["tanh_1.tmp_0"]) == ([WHOLE], [DP, WHOLE])
    assert mappings(annotated / "startup.pdmodel")["down.w"] == [MP, WHOLE]


def test_paddle_trains_the_annotated_file(serial, annotated):
    assert_trains_alike(serial, annotated)


def test_annotations_survive_paddles_own_load_and_save(annotated, tmp_path):
    for file in ("main.pdmodel", "startup.pdmodel"):
        program = paddle.static.Program.parse_from_string((annotated / file).read_bytes())
        (tmp_path / file).write_bytes(program.desc.serialize_to_string())
    assert mappings(tmp_path / "main.pdmodel") == mappings(annotated / "main.pdmodel")
    job = rewrite(tmp_path, "-p", "tensor-parallel", "-p", "data-parallel")
    assert mappings(job / "rank1/main.pdmodel")["up.w"] == [WHOLE, MP]


def test_show_and_diff_display_them(serial, annotated):
    for output in (run("show", annotated, "--vars").stdout, run("diff", serial, annotated).stdout):
        assert any("up.w" in line and "{-, mp}" in line for line in output.splitlines()), output


def test_a_second_apply_partitions_by_them(serial):
    """The automatic choice would be another."""
    shards, then = ("--shard", "up.w=mp,-"), ("-p", "tensor-parallel", "-p", "data-parallel")
    job = rewrite(rewrite(serial, *MESH, *shards, "-p", "annotate"), *then)
    found = mappings(job / "rank0/main.pdmodel")
    assert (found["up.w"], found["down.w"]) == ([MP, WHOLE], [WHOLE, WHOLE])
    assert found == mappings(rewrite(serial, *MESH, *shards, *then) / "rank0/main.pdmodel")
    assert_trains_alike(serial, job)


def test_annotating_again_changes_nothing(annotated):
    assert contents(rewrite(annotated, "-p", "annotate"), "*.pdmodel") == contents(annotated, "*.pdmodel")


def test_a_later_shard_keeps_the_parameters_that_were_split(annotated):
    found = mappings(rewrite(annotated, "--shard", "down.w=-,mp", "-p", "annotate") / "main.pdmodel")
    assert found["up.w"] == found["down.w"] == found["down.w_velocity_0"] == [WHOLE, MP]


@pytest.mark.parametrize("name", ["annotate", "tensor-parallel"])
@pytest.mark.parametrize(
    ("mesh", "shard", "words"),
    [
        ("mp=2", "up.w=mp", "up.w cannot have the mapping mp: it has the shape [8, 16]"),
        ("mp=2", "up.w=mp,mp", "up.w cannot have the mapping mp,mp: it uses the axis mp twice"),
        ("mp=3", "up.w=-,mp", "up.w cannot have the mapping -,mp: mp=3 does not divide its dimension 1"),
        ("mp=2", "up.w=-,tp", "no axis tp"),
        ("mp=2", "tanh_0.tmp_0=mp,-", "tanh_0.tmp_0 cannot have the mapping mp,-: the size of its dimension 0"),
        ("mp=2", "upper.*=-,mp", "upper.*"),
    ],
)
def test_an_invalid_mapping_is_refused_by_name(serial, name, mesh, shard, words):
    assert words in refusal("apply", serial, "--mesh", mesh, "--shard", shard, "-p", name)


def test_it_needs_a_mesh(serial):
    assert "--mesh" in refusal("apply", serial, "-p", "annotate")
