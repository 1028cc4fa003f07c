"""Files of format 1 stay readable. Never write those in `format1/` again: a new format gets a folder beside it.

`serial` is example:mlp without call stacks, `job` is what `recipe.toml` made of it, and `checkpoint.npz` is `serial`
after two of the made-up batches.
"""

from pathlib import Path

import numpy as np
import pytest

from support import feeds, scenes
from support.commands import manifest_of, report, rewrite
from support.compare import assert_trains_alike

STORED = Path(__file__).parent / "format1"
SERIAL, JOB = STORED / "serial", STORED / "job"


def test_the_job_opens_checks_and_verifies():
    assert report("check", JOB)["findings"] == []
    assert report("verify", SERIAL, JOB)["ok"]
    assert len(report("stats", JOB)["ranks"]) == 2
    passes = {change["pass"] for change in report("diff", SERIAL, JOB)["changes"] if change["kind"] == "inserted"}
    assert passes == {"sharding", "gradient-merge"}


def test_the_job_trains_in_paddle_as_its_serial_program_does():
    assert_trains_alike(SERIAL, JOB)


def test_the_recipe_means_what_it_did_and_the_manifest_loses_no_key():
    stored, new = manifest_of(JOB), manifest_of(rewrite(SERIAL, "--recipe", STORED / "recipe.toml"))
    assert new.keys() >= stored.keys()
    for key in ("format", "pipeline", "mesh", "micro_steps", "loss"):
        assert new[key] == stored[key]
    assert all(new["state"][name].keys() >= entry.keys() for name, entry in stored["state"].items())


@pytest.mark.parametrize("passes", [(), ("-p", "gradient-merge:steps=2")])
def test_the_checkpoint_resumes_where_it_stopped(passes):
    batches = feeds.batches(SERIAL)
    straight = scenes.train(SERIAL, batches)
    resumed = scenes.train(rewrite(SERIAL, *passes), batches[2:], load=STORED / "checkpoint.npz")
    assert resumed["updates"] == straight["updates"] == 3
    for name, expected in straight["state"].items():
        np.testing.assert_allclose(resumed["state"][name], expected, 1e-4, 1e-6, err_msg=name)
