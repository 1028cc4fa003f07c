"""A pass from another package, found through a real entry point."""

import sys

import pytest

from support import descs
from support.commands import manifest_of, passes, refusal, rewrite, run
from support.compare import assert_trains_alike

MODULE = '''
from dataclasses import dataclass

from meshpass import Edit, Pass, make_op, option


@dataclass(frozen=True)
class CopyFeeds(Pass):
    """Keep a copy of each feed."""

    name = "copy-feeds"

    suffix: str = option("copy", "The end of each copy's name")

    def run(self, job):
        edit = Edit(job, self.name)
        for feed in [var for var in job.main.vars.values() if var.is_feed]:
            copy = edit.main.temporary(f"{feed.name}.{self.suffix}", feed)
            edit.main.before(job.main.ops[0], [make_op("assign", {"X": feed.name}, {"Out": copy.name}, 0)], "a copy")
        return edit
'''
ENTRY_POINTS = """
[meshpass.passes]
copy-feeds = their_passes:CopyFeeds
misnamed = their_passes:CopyFeeds
missing = their_passes:Missing
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    info = tmp_path / "their_passes-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: their-passes\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "their_passes.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("their_passes", None)


def test_it_runs_among_the_built_in_passes(model):
    specs = ["data-parallel", "copy-feeds:suffix=kept", "gradient-merge:steps=2"]
    job = rewrite(model("line"), "--mesh", "dp=2", *passes(*specs))
    assert manifest_of(job)["pipeline"] == specs
    rank, _ = assert_trains_alike(model("line"), job).ranks
    assert (rank["x.kept"] == rank["x"]).all()
    assert descs.attribute(rank.main.blocks[0].ops[0], "meshpass.pass") == "copy-feeds"


def test_it_is_listed_though_its_neighbours_are_broken():
    listing = run("passes")
    assert "Keep a copy of each feed." in listing.stdout
    assert "their_passes:Missing" in listing.stderr
    assert "suffix=copy" in run("passes", "copy-feeds").stdout


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing", "failed to load"), ("misnamed", "with the name misnamed"), ("copy-feed", "Did you mean copy-feeds?")],
)
def test_a_pass_that_cannot_be_had_is_named(name, message):
    assert message in refusal("apply", "example:mlp", "-p", name)
