import pytest

from support.commands import contents, manifest_of, passes, refusal, rewrite

RECIPE = """
mesh = { dp = 2 }

[[passes]]
name = "data-parallel"
bucket_mb = 0
skip = ["linear_0.b_0", "linear_2.*"]

[[passes]]
name = "gradient-merge"
steps = 2
avg = false
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_gives_the_job_of_the_same_arguments(model, tmp_path, encoding):
    (tmp_path / "recipe.toml").write_text(RECIPE, encoding)
    specs = passes("data-parallel:bucket_mb=0,skip=linear_0.b_0+linear_2.*", "gradient-merge:steps=2,avg=false")
    typed = rewrite(model("mlp"), "--mesh", "dp=2", *specs)
    assert contents(rewrite(model("mlp"), "--recipe", tmp_path / "recipe.toml")) == contents(typed)


def test_the_command_lines_mesh_wins_and_its_passes_come_last(model, tmp_path):
    (tmp_path / "recipe.toml").write_text('mesh = "dp=2"\npasses = ["data-parallel"]')
    job = rewrite(model("line"), "--recipe", tmp_path / "recipe.toml", "--mesh", "dp=4", "-p", "gradient-merge:steps=2")
    assert manifest_of(job)["mesh"] == {"dp": 4}
    assert manifest_of(job)["pipeline"] == ["data-parallel", "gradient-merge:steps=2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("passes = [", "not a TOML recipe"),
        ("", "lists no passes"),
        ('pases = ["data-parallel"]', "Did you mean passes?"),
        ("[[passes]]\nsteps = 2", "needs a name"),
        ('[[passes]]\nname = "gradient-merge"\nsteps = [2]', "must be a whole number"),
        ('mesh = { dp = true }\npasses = ["data-parallel"]', "whole size"),
        ('shard = 3\npasses = ["data-parallel"]', "shard must be a table"),
    ],
)
def test_a_bad_recipe_is_named(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text)
    printed = refusal("apply", "example:mlp", "--recipe", tmp_path / "recipe.toml")
    assert "recipe.toml" in printed
    assert message in printed
