import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import descs, feeds
from support.cluster import Cluster

EXAMPLES = Path(__file__).parents[2] / "examples"
FILES = [f"{name}/{program}.pdmodel" for name in ("mlp", "gpt") for program in ("main", "startup")]


def export(*arguments):
    return subprocess.run([sys.executable, EXAMPLES / "export.py", *arguments], capture_output=True, text=True)


def test_the_script_reproduces_the_packaged_files(tmp_path):
    assert export("--out", tmp_path).returncode == 0
    stale = [file for file in FILES if (tmp_path / file).read_bytes() != (EXAMPLES / "programs" / file).read_bytes()]
    assert not stale, "run python examples/export.py"


@pytest.mark.parametrize("file", FILES)
def test_call_stacks_name_only_the_script(file):
    assert set(re.findall(rb'File "([^"]*)"', (EXAMPLES / "programs" / file).read_bytes())) == {b"examples/export.py"}


@pytest.mark.parametrize("name", ["mlp", "gpt"])
def test_an_example_starts_the_same_each_time_and_learns(name):
    folder = EXAMPLES / "programs" / name
    cluster, batch = Cluster(folder), feeds.batches(folder)[0]
    losses = [cluster.step(batch) for _ in range(10)]
    assert Cluster(folder).step(batch) == losses[0]
    assert losses[-1] < 0.9 * losses[0]


def test_a_gpt_of_another_size(tmp_path):
    assert export("--layers", "3", "--hidden", "8", "--out", tmp_path).returncode == 0
    variables = descs.load(tmp_path / "main.pdmodel").blocks[0].vars
    shapes = {v.name: list(descs.tensor_of(v).dims) for v in variables if v.name.endswith(".up.weight")}
    assert shapes == {f"layer{i}.mlp.up.weight": [8, 32] for i in range(3)}
