"""Paddle's launcher, in a network namespace that has only loopback: its store listens on every address.

LAUNCH_PYTHON names another interpreter for the launched processes, such as one with Paddle 3.
"""

import os
import pickle
import sys

import pytest

from meshpass.verify.launcher import launcher, obstacle, run
from support import scenes

_PATIENCE = 300  # seconds. Only ranks that wait for each other in vain come near it


def skip_unless_isolated():
    if obstacle():
        pytest.skip(f"ranks run only in a network namespace of their own, and {obstacle()}")


def launch(ranks, folder, *script):
    """Run the script as that many processes, in the folder. Returns what rank 0 printed."""
    skip_unless_isolated()
    python = os.environ.get("LAUNCH_PYTHON", sys.executable)
    status = run([*launcher(ranks, python), *map(str, script)], folder, _PATIENCE)
    logs = [*sorted(folder.glob("log/workerlog.*")), folder / "launcher.log"]
    assert status == 0, "\n".join(f"{path.name}:\n{path.read_text()[-2000:]}" for path in logs)
    return logs[0].read_text()


def played(ranks, folder, plan):
    """{title: [each rank's result]}"""
    (folder / "plan.pickle").write_bytes(pickle.dumps(plan))
    launch(ranks, folder, scenes.__file__)
    results = [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(ranks)]
    return {title: [result[title] for result in results] for title in plan}
