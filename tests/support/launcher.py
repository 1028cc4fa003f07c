"""Paddle's launcher, in a network namespace that has only loopback: its store listens on every address.

LAUNCH_PYTHON names another interpreter for the launched processes, such as one with Paddle 3.
"""

import functools
import os
import shutil
import subprocess
import sys

import pytest

# A new namespace starts with loopback down. The numbers are SIOCSIFFLAGS and IFF_UP.
_LOOPBACK_UP_THEN = """
import fcntl, os, socket, struct, sys
with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
    fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])
"""
_ISOLATED = ["unshare", "-rn", sys.executable, "-c", _LOOPBACK_UP_THEN]
_PATIENCE = 300  # seconds. Only ranks that wait for each other in vain come near it


@functools.cache
def _obstacle():
    if shutil.which("unshare") is None:
        return "there is no unshare"
    trial = subprocess.run([*_ISOLATED, "true"], capture_output=True, text=True)
    return trial.returncode and (trial.stderr.strip().rpartition("\n")[2] or "unshare failed")


def launch(ranks, folder, *script):
    """Run the script as that many processes, in the folder. Returns what rank 0 printed."""
    if _obstacle():
        pytest.skip(f"ranks run only in a network namespace of their own, and {_obstacle()}")
    python = os.environ.get("LAUNCH_PYTHON", sys.executable)
    options = ["--nproc_per_node", ranks, "--host", "127.0.0.1", "--log_dir", "log"]
    command = [*_ISOLATED, python, "-m", "paddle.distributed.launch", *map(str, (*options, *script))]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)  # the launcher counts its entries, even in a CPU build
    with open(folder / "launcher.log", "w") as log:
        launcher = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        launcher.wait(_PATIENCE)
    except subprocess.TimeoutExpired:
        launcher.terminate()  # it then stops its ranks
        launcher.wait()
    logs = [*sorted(folder.glob("log/workerlog.*")), folder / "launcher.log"]
    assert launcher.returncode == 0, "\n".join(f"{path.name}:\n{path.read_text()[-2000:]}" for path in logs)
    return logs[0].read_text()
