import os
import re
import subprocess
import sys

from meshpass.partition.stages import LOSS_STAGES, MODEL_STAGES, REPLICA_STAGES
from support.commands import run

ARGUMENTS = "apply example:gpt --mesh dp=2,mp=2 -p tensor-parallel -p sharding:stage=2"


def test_each_stage_prints_its_own_changes_and_the_job_is_the_same(tmp_path):
    command = [sys.executable, "-c", "from meshpass.cli.main import main; main()", *ARGUMENTS.split(), "-o", tmp_path]
    done = subprocess.run(
        command, env=os.environ | {"MESHPASS_STAGES": "1"}, capture_output=True, text=True, check=True
    )
    _, *parts = re.split(r"(?m)^== (\w[\w-]*)\n", done.stderr)
    printed = dict(zip(parts[::2], parts[1::2]))
    model, replicas = ([stage.__name__ for stage in stages] for stages in (MODEL_STAGES, LOSS_STAGES + REPLICA_STAGES))
    last = "one_tensor_at_a_time", "bind_rings", "write_annotations"
    assert list(printed) == ["tensor-parallel", *model, "sharding", *replicas, *last]
    assert re.search(r"(?m)^\+.*reduce\(", printed["reduce_gradients"])
    assert not re.search(r"(?m)^\+.*reduce\(", printed["broadcast_updated"])
    assert "==" not in done.stdout
    run(*ARGUMENTS.split(), "-o", tmp_path, "--check")
