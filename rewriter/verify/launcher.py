"""Processes on this machine, kept to loopback where it allows that: Paddle's store listens on every address."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

# A new namespace starts with loopback down. The numbers are SIOCSIFFLAGS and IFF_UP.
_LOOPBACK_UP_THEN = """
import fcntl, os, socket, struct, sys
with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
    fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])
"""
_ISOLATED = ("unshare", "-rn", sys.executable, "-c", _LOOPBACK_UP_THEN)
_GRACE = 45  # seconds. The launcher gives its ranks 30, and then kills them


@cache
def obstacle() -> str | None:
    """Why processes cannot have a network namespace of their own here."""
    if shutil.which("unshare") is None:
        return "there is no unshare"
    trial = subprocess.run([*_ISOLATED, "true"], capture_output=True, text=True)
    return (trial.stderr.strip().rpartition("\n")[2] or "unshare failed") if trial.returncode else None


def launcher(ranks: int, python: str = sys.executable) -> list[str]:
    """The command that runs a script as that many ranks, each of which prints to log/workerlog.RANK."""
    options = ["--nproc_per_node", str(ranks), "--host", "127.0.0.1", "--log_dir", "log"]
    return [python, "-m", "paddle.distributed.launch", *options]


def run(command: Sequence[str], folder: Path, timeout: float, *, on_gpus: bool = False) -> int | None:
    """Returns the exit code, or None if the time ran out. The output goes to launcher.log in the folder."""
    # A cluster's settings would make the launcher wait for other machines.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PADDLE_", "POD_IP"))}
    environment["NVIDIA_TF32_OVERRIDE"] = "0"  # TF32 would give fp32 matmuls the mantissa of float16
    if sys.platform == "linux":
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    if not on_gpus:
        environment.pop("CUDA_VISIBLE_DEVICES", None)  # the launcher counts its entries, even in a CPU build
    words = command if obstacle() else [*_ISOLATED, *command]
    with open(folder / "launcher.log", "w") as log:
        # In a session of its own it gets one signal, from here. A second would cut its clean-up short.
        process = subprocess.Popen(
            words, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        process.terminate()  # the launcher then stops its ranks, even if a second interrupt ends this wait
        try:
            process.wait(_GRACE)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
