"""Put output in place in one step, so that a failure or a kill leaves what was there before."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from meshpass.errors import MeshpassError


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path at which to make a file or a folder. It becomes `target` if the block ends without an error."""
    try:
        final = Path(os.path.realpath(target))
        final.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".meshpass-", dir=final.parent))
        try:
            yield scratch / "new"
            _replace(scratch, final)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise MeshpassError(f"cannot write {target}: {error.strerror or error}") from error


def _replace(scratch: Path, target: Path) -> None:
    new, old = scratch / "new", scratch / "old"
    if not (new.is_dir() and target.is_dir()):
        new.replace(target)
    elif not _exchange(new, target):
        try:
            target.rename(old)
            new.rename(target)
        finally:
            if not target.exists():
                old.rename(target)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one system call, where the system has one."""
    if sys.platform != "linux":
        return False
    import ctypes

    current_folder, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    call = getattr(ctypes.CDLL(None), "renameat2", None)
    return call is not None and call(current_folder, bytes(first), current_folder, bytes(second), exchange) == 0
