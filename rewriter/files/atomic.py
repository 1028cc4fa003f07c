"""Write output into a hidden folder and rename it into place, so that a failure loses nothing."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR
from typing import BinaryIO, NamedTuple

from ..errors import MeshpassError

Snapshot = dict[Path, tuple[int, int] | None]  # the size and modification time of each file, and None for a folder


@contextmanager
def staged(target: Path, require: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """A path at which to make a file or a folder. It becomes `target` if the block ends without an error.

    `require` raises if `target` may not be replaced. If `target` then changes, it is kept, with a refusal.
    """
    with staged_together([target], require) as (draft,):
        yield draft


@contextmanager
def staged_together(targets: Sequence[Path], require: Callable[[], None]) -> Iterator[list[Path]]:
    """The same for files that belong together: all take their places, or none does."""
    drafts: list[_Draft] = []
    try:
        require()  # so that nothing is made, and no large folder is walked, for a target that is refused
        for target in targets:
            drafts.append(_draft(target))
        require()  # after the snapshots, so that whatever appears is seen either here or by them
        yield [draft.new for draft in drafts]
        _commit(drafts)
    except OSError as error:
        raise MeshpassError(f"cannot write {targets[-1]}: {error.strerror or error}") from error
    finally:
        if kept := [str(draft.old) for draft in drafts if os.path.lexists(draft.old) and drafts[-1].new.exists()]:
            raise MeshpassError(f"{targets[-1]} was neither replaced nor restored. It is now in {', '.join(kept)}")
        for draft in drafts:
            shutil.rmtree(draft.new.parent, ignore_errors=True)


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


def sync_folder(folder: str | Path) -> None:
    """A file's name is on the disk only once its folder is."""
    if sys.platform == "linux":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


class _Draft(NamedTuple):
    target: Path
    before: Snapshot  # of the target, when the write began
    new: Path
    old: Path  # where the target is set aside


def _draft(target: Path) -> _Draft:
    # A link to a folder is followed. A link to a file is replaced: the file may be another model's weights.
    target = Path(os.path.realpath(target.parent), target.name) if target.is_file() else Path(os.path.realpath(target))
    before = _snapshot(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    hidden = Path(tempfile.mkdtemp(prefix=".meshpass-", dir=target.parent))
    return _Draft(target, before, hidden / "new", hidden / "old")


def _commit(drafts: list[_Draft]) -> None:
    for draft in drafts:
        draft.new.stat()  # fails if it was deleted. Below, a missing draft means one that has taken its place
        for folder, _, _ in os.walk(draft.new):
            sync_folder(folder)
    try:
        for target, before, new, old in drafts:
            # One rename replaces a lone file. All else is set aside first, where nothing more is added to it.
            moves = bool(before) and (new.is_dir() or len(drafts) > 1)
            if moves:
                target.rename(old)
            if _snapshot(old if moves else target) != before:
                raise MeshpassError(f"something else wrote to {target} meanwhile, so it was left as it is")
        for draft in drafts:
            draft.new.replace(draft.target)
    finally:
        # The disk tells how far the renames came, since an interrupt can arrive between any two statements.
        if drafts[-1].new.exists():
            for target, _, new, old in drafts:
                if not new.exists():
                    target.rename(new)
                if os.path.lexists(old) and not os.path.lexists(target):
                    old.rename(target)


def _snapshot(root: Path) -> Snapshot:
    if not os.path.lexists(root):
        return {}
    stats = {path.relative_to(root): path.lstat() for path in (root, *root.rglob("*"))}
    return {path: None if S_ISDIR(stat.st_mode) else (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}
