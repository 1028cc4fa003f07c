"""Put output in place in one step, so that a failure or a kill leaves what was there before."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from meshpass.errors import MeshpassError


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path at which to make a file or a folder. It becomes `target` if the block ends without an error."""
    with staged_together([target]) as (draft,):
        yield draft


@contextmanager
def staged_together(targets: Sequence[Path]) -> Iterator[list[Path]]:
    """The same for files that belong together. Only a SIGKILL between two renames can part them."""
    try:
        with ExitStack() as cleanup:
            finals, scratches = [Path(os.path.realpath(target)) for target in targets], []
            for final in finals:
                final.parent.mkdir(parents=True, exist_ok=True)
                scratches.append(Path(tempfile.mkdtemp(prefix=".meshpass-", dir=final.parent)))
                cleanup.callback(shutil.rmtree, scratches[-1], ignore_errors=True)
            yield [scratch / "new" for scratch in scratches]
            with _uninterrupted():
                for scratch, final in zip(scratches, finals):
                    _replace(scratch, final)
    except OSError as error:
        raise MeshpassError(f"cannot write {targets[-1]}: {error.strerror or error}") from error


@contextmanager
def _uninterrupted() -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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
