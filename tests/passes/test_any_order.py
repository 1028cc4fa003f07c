"""Any set of passes, in any order, on any model, is right or is refused with an order that works."""

import os
import shlex

import pytest

from support import compare, models
from support.commands import invoke, report, run
from support.drawn import draw_model, draw_pipeline

FIRST, COUNT = map(int, os.environ.get("DRAWS", "0,60").split(","))  # for a longer search by hand


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_a_drawn_job_trains_as_the_serial_program(seed, tmp_path):
    serial, job = models.export(draw_model(seed), tmp_path / "serial"), tmp_path / "job"
    arguments, precision = draw_pipeline(seed, serial)
    print(shlex.join(["meshpass", "apply", str(serial), *arguments]))
    result = invoke("apply", serial, *arguments, "-o", job)
    if result.exit_code:
        _, found, order = result.stderr.partition("This order works: ")
        assert found, result.stderr
        run("apply", serial, *arguments[: arguments.index("-p")], *shlex.split(order), "-o", job)
    compare.assert_trains_alike(serial, job, precision)
    assert [found for found in report("check", job)["findings"] if found["rule"] == "kernel"] == []
    run("verify", serial, job, "--updates", 2)
