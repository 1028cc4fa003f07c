"""Lists of ranks."""

import pytest

from meshpass.cli.render.ranges import ranges_text
from support.commands import rewrite, run


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([3], "3"),
        (range(512), "0-511"),
        ([0, 2, 4, 6], "0, 2, 4, 6"),
        (range(1, 1024, 2), "1, 3, ..., 1023"),
        ([rank for rank in range(1024) if rank % 4 < 2], "0-1, 4-5, ..., 1020-1021"),
        ([rank for rank in range(64) if rank != 9], "0-8, 10-63"),
        ([rank for rank in range(0, 64, 2) if rank != 20], "0, 2, ..., 18, 22, 24, ..., 62"),
        ([n * n for n in range(2, 14)], "4, 9, 16, 25, 36, 49, 64, 81 and 4 more"),
    ],
)
def test_ranks_are_written_by_the_ends_of_their_runs(ranks, text):
    assert ranges_text(ranks) == text


def test_the_tables_of_a_pipeline_give_ranges():
    job = rewrite("example:mlp", "--mesh", "pp=2,dp=8", "-p", "data-parallel", "-p", "pipeline:micro_batches=2")
    for command in (["stats", job], ["diff", "example:mlp", job, "--stat"]):
        assert "8-15 " in run(*command).stdout
