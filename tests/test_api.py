import pytest

import meshpass
from support.commands import contents, passes, report, rewrite

SPECS = ["data-parallel", "gradient-merge:steps=2"]


def test_the_api_gives_what_the_commands_give(model, tmp_path):
    serial = meshpass.load(model("line"))
    job = meshpass.apply(serial, SPECS, mesh="dp=2")
    assert meshpass.save(job, tmp_path / "job") == []
    assert contents(tmp_path / "job") == contents(rewrite(model("line"), "--mesh", "dp=2", *passes(*SPECS)))
    printed = report("diff", model("line"), tmp_path / "job", "--rank", 1)
    assert meshpass.diff(serial, job, rank=1) == {key: printed[key] for key in ("changes", "variables")}


def test_passes_can_be_applied_one_at_a_time_and_leave_their_input_alone(model, tmp_path):
    serial = meshpass.load(model("line"))
    job = meshpass.apply(meshpass.apply(serial, SPECS[:1], mesh="dp=2"), SPECS[1:])
    meshpass.save(job, tmp_path / "job")
    meshpass.save(serial, tmp_path / "serial")
    assert contents(tmp_path / "job") == contents(rewrite(model("line"), "--mesh", "dp=2", *passes(*SPECS)))
    assert contents(tmp_path / "serial", "*.pdmodel") == contents(model("line"), "*.pdmodel")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda job, out: meshpass.load(out), "no such file"),
        (lambda job, out: meshpass.apply(job, "data-parallel"), "lists"),
        (lambda job, out: meshpass.save(job, out, target="old"), "current or legacy"),
        (lambda job, out: meshpass.save(job, out, rank=1), "no rank 1"),
        (lambda job, out: meshpass.diff(job, job, rank=1), "no rank 1"),
    ],
)
def test_bad_input_raises_the_packages_error(tmp_path, call, message):
    with pytest.raises(meshpass.MeshpassError, match=message):
        call(meshpass.load("example:mlp"), tmp_path / "out")
    assert not any(tmp_path.iterdir())
