"""What a rank does on a GPU, with no GPU: calls into NCCL are recorded, and the oracle runs the adapted programs."""

import json
import shutil
import subprocess
import sys
from collections import defaultdict
from itertools import chain
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import pytest

from meshpass.files.load import Stored
from meshpass.ir import DType
from meshpass.proto import write_program
from meshpass.runtime.backend import widened
from meshpass.runtime.device import gpu
from meshpass.runtime.launch import Process
from support import half
from support.commands import manifest_of, passes, rewrite, run
from support.compare import assert_trains_alike

TWO_AXES = "--mesh", "dp=2,mp=2", *passes("tensor-parallel", "sharding:stage=2", "gradient-merge:steps=2")
JOBS = {
    "two axes": ("float32", *TWO_AXES),
    "legacy": ("float32", *TWO_AXES, "--target", "legacy"),
    "bfloat16": ("bfloat16", "--mesh", "dp=4", *passes("amp:level=o2,dtype=bfloat16", "sharding:stage=2,degree=2")),
}


def device_of(rank, ranks, rings, major):
    """The device of a new process, and the groups that it made: {id: (position, size)}."""
    core, peers = mock.Mock(), SimpleNamespace(process=Process(rank, ranks, rank), timeout=60)
    fake = SimpleNamespace(CUDAPlace=lambda _: paddle.CPUPlace(), set_flags=mock.Mock())
    anew = mock.patch.multiple(gpu, core=core, paddle=fake, store=mock.Mock(), _group_ids={}, _made={})
    with anew, mock.patch.object(paddle.version, "major", major):
        device = gpu.Gpu(peers, rings)
    made = {}
    for name, arguments, _ in core.mock_calls:
        if name == "CommContextManager.set_device_id":
            assert arguments == (rank,)
        elif major == "3":
            assert name == "ProcessGroupNCCL.create"
            made[arguments[3]] = arguments[1:3]
        else:
            assert name == "CommContextManager.create_nccl_comm_context"
            made[int(arguments[1])] = arguments[2:4]
    assert list(made) == sorted(made), "ranks that make their groups in different orders wait for each other"
    return device, made


@pytest.mark.parametrize("major", ["2", "3"])
@pytest.mark.parametrize("title", JOBS)
def test_each_collective_reaches_its_own_group(model, tmp_path, title, major):
    """The adapted job's rings are what the ranks told NCCL, so a wrong id, position or size shows in training."""
    precision, *arguments = JOBS[title]
    job = shutil.copytree(rewrite(model("gpt"), *arguments), tmp_path / "job")
    stored, manifest, members, types = Stored(str(job)), manifest_of(job), defaultdict(dict), set()
    for rank in range(stored.ranks):
        device, made = device_of(rank, stored.ranks, stored.manifest.rings, major)
        for group_id, place in made.items():
            members[group_id][place] = rank
        for name, program in stored.programs(rank).items():
            with mock.patch.object(paddle.version, "major", major):
                adapted = device.adapt(program)
            types |= {op.type for op in adapted.all_ops() if "ring_id" in op.attrs and not op.blocks}
            assert {op.attr("ring_id") for op in adapted.all_ops()} <= {None, *made}
            (job / f"rank{rank}/{name}.pdmodel").write_bytes(write_program(adapted))
    assert {op_type.startswith("c_") for op_type in types} == {major == "2"}
    groups = {str(key): [[ranks[at, len(ranks)] for at in range(len(ranks))]] for key, ranks in members.items()}
    assert sorted(group for (group,) in groups.values()) == sorted(chain(*manifest["rings"].values()))
    (job / "meshpass.json").write_text(json.dumps(manifest | {"rings": groups}))
    assert_trains_alike(model("gpt"), job, precision)
    assert "warning [" not in run("check", job).stdout


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16])
def test_half_state_is_stored_in_two_bytes(dtype):
    value = np.array([1 + 2.0**-8, 1 + 3 * 2.0**-8, np.nan, np.inf, -0.3], "float32")
    stored = device_of(0, 1, {}, "2")[0].stored(value, dtype)
    assert stored.itemsize == 2
    np.testing.assert_array_equal(widened(stored), half.rounded(value, dtype.name.lower()))


@pytest.mark.parametrize(
    ("wait", "said"),
    [
        ("time.sleep(60)", "rank 3 waited 0.2 s for the other ranks to run a step."),
        (
            "ctypes.PyDLL(None).sleep(60)",
            "Timeout",
        ),  # as some of Paddle's calls do, it keeps other threads from running
    ],
)
def test_a_wait_that_cannot_be_interrupted_ends_the_process(wait, said):
    script = (
        "import ctypes, time; from meshpass.runtime.launch import watchdog\n"
        f"with watchdog(3, 0.2, 'the other ranks to run a step'): {wait}"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, said in done.stderr) == (1, True), done.stderr
