"""Jobs of format 1 whose variables carry no identity and whose manifest has no loss scaling. Never write them again.

`amp` and `tensor-parallel` are what the first release made of `serial`, by the passes in their manifests.
"""

import json
import shutil
from pathlib import Path

import pytest

from support.commands import manifest_of, passes, report, rewrite, run
from support.compare import assert_trains_alike
from support.tamper import Tampered

STORED = Path(__file__).parent / "format1"
SERIAL = STORED / "serial"
JOBS = {"amp": "float16", "tensor-parallel": "float32"}


@pytest.mark.parametrize("name", JOBS)
def test_the_job_checks_verifies_and_trains(name):
    assert report("check", STORED / name)["findings"] == []
    assert report("verify", SERIAL, STORED / name)["ok"]
    assert_trains_alike(SERIAL, STORED / name, JOBS[name])


@pytest.mark.parametrize("name", JOBS)
def test_it_costs_what_the_same_passes_give_today(name):
    manifest = manifest_of(STORED / name)
    mesh = ["--mesh", "mp=2"] if manifest["mesh"] else []
    assert report("stats", STORED / name) == report("stats", rewrite(SERIAL, *mesh, *passes(*manifest["pipeline"])))


def test_its_loss_scale_is_still_held_to_its_options(tmp_path):
    job = Tampered(STORED / "amp", tmp_path / "job")
    job.set("update_loss_scaling", attributes={"incr_ratio": 2.0})
    assert "where amp's options give" in run("verify", SERIAL, job.save(), status=1).stdout


def test_it_takes_further_passes():
    job = rewrite(STORED / "amp", "--mesh", "dp=2", "-p", "sharding:stage=2")
    assert manifest_of(job)["loss_scaling"]["incr_ratio"] == 4
    assert report("verify", SERIAL, job)["ok"]


def test_summed_micro_steps_are_read_from_the_pipeline(tmp_path):
    job = shutil.copytree(rewrite(SERIAL, "-p", "gradient-merge:steps=2,avg=false"), tmp_path / "job")
    older = {key: value for key, value in manifest_of(job).items() if key not in ("loss_scaling", "average")}
    (job / "meshpass.json").write_text(json.dumps(older))
    assert report("verify", SERIAL, job)["ok"]
