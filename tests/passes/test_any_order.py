"""Any set of passes, in any order, on any model, is right, warns, or is refused. And `verify` agrees with Paddle."""

import json
import os
import re
import shlex

import pytest

from meshpass.partition import slices, startup_order
from support import compare
from support.commands import invoke, manifest_of, report, rewrite
from support.drawn import SCALAR, draw_loss, draw_model, draw_pipeline
from support.models import losses

FIRST, COUNT = map(int, os.environ.get("DRAWS", "0,55").split(","))  # for a longer search by hand
REFUSALS = [
    "is part of the update but reads",  # an update by hand that reads a gradient
    "no split layer has a result of the shape",  # sequence=true, with shards that leave no partial sum
    "can be cut into at most",
]
FOUND_FAULTS = [] if "DRAWS" in os.environ else [120, 1110]


@pytest.mark.parametrize("seed", [*range(FIRST, FIRST + COUNT), *FOUND_FAULTS])
def test_a_drawn_job_trains_as_the_serial_program_or_warns(seed, tmp_path, monkeypatch):
    if seed % 3 == 1:  # so that ZeRO slices these small weights
        monkeypatch.setattr(slices, "LARGE_BYTES", 200)
        monkeypatch.setattr(startup_order, "LARGE_BYTES", 200)
    serial, job = losses.export(draw_model(seed), tmp_path / "serial"), tmp_path / "job"
    arguments, precision = draw_pipeline(seed, serial)
    print(f"loss: {draw_loss(seed)}\n{shlex.join(['meshpass', 'apply', str(serial), *arguments])}")
    result = invoke("apply", serial, *arguments, "-o", job)
    if order := result.stderr.partition("This order works: ")[2]:
        arguments[arguments.index("-p") :] = shlex.split(order)
        result = invoke("apply", serial, *arguments, "-o", job)
    elif "Put -p amp before this pass" in result.stderr:  # no order works, and the cause is still to be named
        result = invoke("apply", serial, *in_float32(arguments), "-o", job)
        assert result.exit_code
    if result.exit_code:
        assert result.exit_code == 2
        assert re.fullmatch(f"error: .*({'|'.join(REFUSALS)}).*\n", result.stderr), result.stderr
        assert not job.exists()
        print("outcome: refused")
        return
    assert [found for found in report("check", job)["findings"] if found["rule"] == "kernel"] == []

    same_batches = "--feeds", serial / "feeds.npz"
    # Paddle's CPU cast to half truncates, and a loss of squares doubles that bias.
    mean_loss = draw_loss(seed) in (losses.MEANS if precision == "float32" else ["mean", "batchmean"])
    # The gradient of a 0-D parameter is a sum of terms that cancel, so in half precision it is mostly rounding.
    # `verify` compares it in its run without rounding.
    options = {"mean_loss": mean_loss, "ignore": [] if precision == "float32" else [f"{SCALAR}*"]}
    if not manifest_of(job).get("warnings"):
        assert_trains_alike(serial, job, precision, **options)
        result = invoke("verify", serial, job, "--updates", 2, *same_batches * (seed % 2))
        if "every gradient of the serial program is zero" in result.output:  # a mask may drop every made-up label
            result = invoke("verify", serial, job, "--updates", 2, *same_batches)
        is_rounding = precision != "float32" and f"cannot tell: the gradient of {SCALAR}" in result.output
        assert result.exit_code == (2 if is_rounding else 0), result.output
        print("outcome: exact")
        return

    found = json.loads(invoke("verify", serial, job, *same_batches, "--format", "json").stdout)
    print(f"outcome: warned, {found['verdict']}\n{found}")
    if found["verdict"] == "equal" and "batch norm" not in found["summary"]:
        assert_trains_alike(serial, job, precision, **options)
    if found["verdict"] == "different":
        # Half precision would hide a small difference, which `verify` finds in its run without rounding.
        with pytest.raises(AssertionError, match="trains differently"):
            compare.assert_trains_alike(serial, rewrite(serial, *in_float32(arguments)), mean_loss=mean_loss)


def assert_trains_alike(serial, job, precision, ignore, mean_loss):
    """A job need not repeat what the serial program does not, such as the average of a bias before a softmax."""
    try:
        compare.assert_trains_alike(serial, job, precision, ignore=ignore, mean_loss=mean_loss)
    except AssertionError:
        diverges, names = compare.unrepeatable(serial, precision)
        if diverges:
            pytest.skip(f"the serial program does not repeat its own losses after one rounding to {precision}")
        print(f"not compared, as the serial program does not repeat them: {names}")
        compare.assert_trains_alike(serial, job, precision, ignore=[*ignore, *names], mean_loss=mean_loss)


def in_float32(arguments):
    pairs = zip(arguments[::2], arguments[1::2])
    return [word for pair in pairs if not pair[1].startswith(("amp", "master-grad")) for word in pair]
