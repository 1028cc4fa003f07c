from dataclasses import dataclass
from typing import Literal

import pytest

from meshpass import MeshpassError, Pass
from meshpass.passes.options import Size, build, format_pass
from meshpass.registry import parse_pass


@dataclass(frozen=True)
class Tunable(Pass):
    name = "tunable"

    dtype: Literal["float16", "bfloat16"] = "float16"
    budget: Size | None = None

    def run(self, job):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("typed", "spelled"),
    [
        ("Data_Parallel:Bucket-MB=0.5", "data-parallel:bucket_mb=0.5"),
        ("data-parallel:bucket_mb=32", "data-parallel"),
        ("data-parallel: rings = 2, skip=a*+b", "data-parallel:rings=2,skip=a*+b"),
        ("gradient-merge:k_steps=4,avg=no", "gradient-merge:steps=4,avg=false"),
    ],
)
def test_a_pass_is_spelled_so_that_it_reads_back(typed, spelled):
    assert format_pass(parse_pass(typed)) == spelled
    assert parse_pass(spelled) == parse_pass(typed)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("data-paralel", "Did you mean data-parallel"),
        ("gradient-merge:step=2", "Did you mean steps"),
        ("gradient-merge:steps", "not KEY=VALUE"),
        ("gradient-merge:steps=", "must be a whole number"),
        ("gradient-merge:steps=2.5", "must be a whole number"),
        ("gradient-merge:steps=4294967296", "must be a whole number"),
        ("gradient-merge:steps=0", "at least 1"),
        ("gradient-merge:steps=2,k_steps=2", "given twice"),
        ("gradient-merge:avg=maybe", "true or false"),
        ("data-parallel:bucket_mb=nan", "must be a number"),
        ("data-parallel:bucket_mb=-1", "at least 0"),
        ("data-parallel:skip=a,b", r"joined by \+"),
    ],
)
def test_a_bad_option_is_named(typed, message):
    with pytest.raises(MeshpassError, match=message):
        parse_pass(typed)


def test_choices_and_sizes():
    assert build(Tunable, [("dtype", "BF16"), ("budget", "1.5GB")]) == Tunable("bfloat16", 1_500_000_000)
    assert build(Tunable, [("budget", "2 MiB")]).budget == 2 * 2**20
    with pytest.raises(MeshpassError, match="float16 or bfloat16"):
        build(Tunable, [("dtype", "int8")])
    with pytest.raises(MeshpassError, match="a size such as"):
        build(Tunable, [("budget", "lots")])
