"""Sound jobs of unusual models, and files that are not what they should be."""

import paddle
import pytest
from paddle.static import data

from support.commands import refusal, report, rewrite, run
from support.models import variants
from support.models.parts import classify, features, linear, momentum
from support.tamper import Tampered, writing

SHARE = "--mesh", "dp=2", "-p", "amp", "-p", "sharding:stage=3", "-p", "gradient-merge:steps=2"
SPLIT = "--mesh", "mp=2", "-p", "tensor-parallel"


def divides_by_a_length():
    return classify(linear(features(), 8) / data("length", [-1, 1], "int64").astype("float32")), momentum()


def takes_a_logarithm():
    return classify(paddle.log(features())), momentum()


def never_finite():
    return classify(paddle.log(-(features() ** 2) - 1)), momentum()


@pytest.mark.parametrize(
    ("builder", "note"),
    [
        (divides_by_a_length, "with positive values"),
        (takes_a_logarithm, "with positive values"),
        (variants.fixed_batch, "micro-batches of 16"),
    ],
)
def test_a_sound_job_passes_with_a_note_on_how(model, builder, note):
    verdict = report("verify", model(builder), rewrite(model(builder), *SHARE), "--updates", 2)
    assert any(note in text for text in verdict["notes"])


def test_a_serial_program_that_gives_nan_is_no_fault_of_the_job(model):
    assert "the serial program gives NaN" in refusal(
        "verify", model(never_finite), rewrite(model(never_finite), *SHARE)
    )


def test_state_that_holds_infinity_is_still_compared(model, tmp_path):
    def masked():
        bounds = paddle.static.create_global_var([8], float("inf"), "float32", True, name="bounds")
        return classify(paddle.minimum(linear(features(), 8), bounds)), momentum()

    serial = model(masked)
    job = Tampered(rewrite(serial, "-p", "amp"), tmp_path / "job")
    run("verify", serial, job.save())
    job.set("fill_constant", writing("bounds"), program="startup", attributes={"str_value": "1000"})
    assert "starts from other values" in run("verify", serial, job.save(), status=1).stdout


def test_a_reshape_may_take_sizes_from_tensors(model):
    assert report("check", rewrite(model(variants.run_time_sizes), *SPLIT))["findings"] == []


def test_a_part_of_a_job_is_refused(model):
    serial = model("mlp")
    for part in (rewrite(serial, *SPLIT) / "rank0", rewrite(serial, "-p", "amp") / "main.pdmodel"):
        assert "needs the whole job" in refusal("verify", serial, part)


def test_a_job_written_from_other_files_gets_a_note(model, tmp_path):
    job, newer = rewrite(model("mlp"), *SPLIT), Tampered(model("mlp"), tmp_path / "newer")
    newer.set("matmul_v2", attributes={"op_device": "cpu"})
    assert report("verify", model("mlp"), job)["notes"] == []
    assert "not written from these files" in report("verify", newer.save(), job)["notes"][0]


def entry(**changes):
    return {"state": {"w": {"variable": "linear_0.w_0", "dims_mapping": [-1, 0], "ranks": [0, 1], **changes}}}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        *(({"rings": {"1": groups}}, "groups of ring 1") for groups in ([], [[]], [[0, 2]], [[-1, 0]], [[0, 0]])),
        ({"rings": {"1": [[0, 1], [1]]}}, "groups of ring 1"),
        ({"rings": {"mp": [[0, 1]]}}, "not a ring's number"),
        *((entry(ranks=ranks), "entry for w") for ranks in ([], [0, 2], [-1, 0], [1, 1])),
        (entry(ranks=[1]), "do not hold all its shards"),
        *((entry(dims_mapping=mapping), "dims_mapping of w") for mapping in ([1], [-2], [0, 0])),
        ({"micro_steps": True}, "wrong form"),
        *(({key: ...}, f"has no {key}") for key in ("mesh", "rings", "micro_steps", "loss", "state")),
    ],
)
def test_a_manifest_that_contradicts_itself_is_named(model, tmp_path, changes, words):
    job = Tampered(rewrite(model("mlp"), *SPLIT), tmp_path / "job")
    job.manifest = {key: value for key, value in (job.manifest | changes).items() if value is not ...}
    assert words in refusal("check", job.save())
    assert words in refusal("verify", model("mlp"), job.folder)
