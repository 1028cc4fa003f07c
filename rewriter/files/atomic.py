"""Put output in place in one step, so that a failure or a kill leaves what was there before."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from meshpass.errors import MeshpassError
from meshpass.files.signals import uninterrupted, unwinding


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path at which to make a file or a folder. It becomes `target` if the block ends without an error."""
    with staged_together([target]) as (draft,):
        yield draft


@contextmanager
def staged_together(targets: Sequence[Path]) -> Iterator[list[Path]]:
    """The same for files that belong together. Only a SIGKILL between two renames can part them."""
    try:
        with unwinding(), ExitStack() as cleanup:
            finals = [*map(_final, targets)]
            with uninterrupted():
                scratches = [cleanup.enter_context(_scratch(final.parent)) for final in finals]
            yield (drafts := [scratch / "new" for scratch in scratches])
            for draft in drafts:
                _sync_folders(draft)
            with uninterrupted():
                for scratch, final in zip(scratches, finals):
                    _replace(scratch, final)
    except OSError as error:
        raise MeshpassError(f"cannot write {targets[-1]}: {error.strerror or error}") from error


@contextmanager
def durable(draft: Path) -> Iterator[BinaryIO]:
    """A file that is on the disk when the block ends. Else a power cut could leave it empty, in place of an old one."""
    with draft.open("wb") as stream:
        yield stream
        stream.flush()
        _sync(stream.fileno())
        if sys.platform == "linux":
            # The next file reuses these pages of the cache. Fresh ones for gigabytes cost more than the writing.
            with suppress(OSError):
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot
            raise


def _sync_folders(draft: Path) -> None:
    """A file's name is on the disk only once its folder is."""
    for folder, _, _ in os.walk(draft) if sys.platform == "linux" else ():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def _final(target: Path) -> Path:
    """A link to a folder is followed. A link to a file is replaced: the file may be another model's weights."""
    return Path(os.path.realpath(target.parent), target.name) if target.is_file() else Path(os.path.realpath(target))


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """A hidden folder, locked while in use, so that a later write can tell one that a kill left behind."""
    parent.mkdir(parents=True, exist_ok=True)
    # A lock may not be seen from another machine, so each clears only its own.
    prefix = ".meshpass-" if sys.platform == "win32" else f".meshpass-{os.uname().nodename}-"
    with suppress(OSError):
        for left in [path for path in parent.iterdir() if path.name.startswith(prefix)]:
            with suppress(OSError), _locked(left) as mine:
                if mine and os.listdir(left) in ([], ["new"]):  # `old` may be the only copy of an earlier output
                    shutil.rmtree(left)
    while True:
        scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        with _locked(scratch, wait=True):
            if not scratch.is_dir():  # another write cleared it before it was locked
                continue
            try:
                yield scratch
            finally:
                with uninterrupted():
                    shutil.rmtree(scratch, ignore_errors=True)
            return


@contextmanager
def _locked(folder: Path, *, wait: bool = False) -> Iterator[bool]:
    """Whether the lock was had. The system lets go of it when the process dies."""
    with ExitStack() as cleanup:
        held = False
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                cleanup.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                held = True
        yield held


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
