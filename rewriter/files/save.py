"""Write a job folder, or one program."""

import filecmp
import re
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from meshpass.proto import program_pieces, read_program, write_program, write_text

from ..emit.lift import require_whole
from ..emit.lowered import Lowered
from ..errors import MeshpassError, os_failures
from ..ir import Program
from .atomic import durable, staged, staged_together
from .conversion import changes_at_ties, json_of, pdmodel_of
from .load import alike_ranks
from .locate import MANIFEST, is_pir
from .manifest import manifest_text, parse_manifest
from .weight_files import OLD_MODEL, OLD_WEIGHTS, SUFFIX

_JSON = ".json"
_WRITERS = {".pdmodel": pdmodel_of, ".pbtxt": write_text, _JSON: json_of}
_MOST_COMPARED = 32  # files of one size, so that the work stays linear in the ranks
_JOB_ENTRY = re.compile(r"meshpass\.json|main\.pdiparams(\.info)?|rank\d+|(rank\d+/)?(main|startup)\.pdmodel")

Content = Iterable[bytes] | Path  # a file's bytes in pieces, or an earlier file of the output that has them


def save_job(lowered: Lowered, out: Path, *, force: bool = False, rank: int | None = None) -> list[str]:
    """Returns what the user should know about the output."""
    require_rank(lowered.ranks, rank)
    job, weights = lowered.job, _weights(lowered, out)
    if _is_one_file(out):
        files = dict(output_files(lowered, out, rank))
        if _shares_weights(weights, out):
            files = {out: files[out]}
        _save_files(files, out, force)
        notes = [f"the weights that match are in {next(iter(weights))}"] if weights else []
        notes += changes_at_ties(job.main, to_json=_kind(out) == _JSON)
        if _kind(out) != _JSON and any(op.origin or op.changes for op in lowered.programs(rank or 0)["startup"].ops):
            advice = "It needs the rewritten startup too: write a folder to get both"
            notes.append(f"{out} holds the main program alone. {advice}")
    else:
        require_whole(job)
        _save_folder(output_files(lowered, out, rank), out, force, has_weights=bool(weights))
        notes = [] if job.has_startup or job.lifted else ["no startup was given, so the one written is empty"]
    caveat = job.weights and job.weights.caveat(job.main, written=bool(weights))
    return [*notes, caveat] if caveat else notes


def output_files(lowered: Lowered, out: Path, only: int | None) -> Iterator[tuple[Path, Content]]:
    """One rank at a time, and weights in pieces, so that memory grows with neither."""
    yield from _weights(lowered, out).items()
    if _is_one_file(out):
        if lowered.ranks > 1 and _kind(out) == _JSON:
            raise MeshpassError(f"a job of {lowered.ranks} ranks cannot be written as JSON. Write a folder")
        if lowered.ranks > 1 and only is None:
            raise MeshpassError(f"one file cannot hold {lowered.ranks} ranks. Write a folder, or pick one with --rank")
        yield out, [_WRITERS[_kind(out)](lowered.programs(only or 0)["main"])]
        return
    for ranks in alike_ranks(lowered, range(lowered.ranks) if only is None else [only]):
        first, *others = [out / f"rank{rank}" if lowered.ranks > 1 else out for rank in ranks]
        for title, program in lowered.programs(ranks[0]).items():
            yield (path := first / f"{title}.pdmodel"), program_pieces(program)
            yield from ((folder / path.name, path) for folder in others)
    yield out / MANIFEST, [manifest_text(lowered.manifest).encode()]


def _weights(lowered: Lowered, out: Path) -> dict[Path, Iterator[bytes]]:
    """The weights themselves come first. Paddle loads none beside a text program."""
    weights = lowered.job.weights
    if weights is None or lowered.ranks > 1 or out.suffix.lower() == ".pbtxt":
        return {}
    companions = weights.companions(lowered.job.main)
    if out.name == OLD_MODEL or _kind(out) == _JSON:
        path = out.with_name(OLD_WEIGHTS) if out.name == OLD_MODEL else out.with_suffix(SUFFIX)
        return {path: companions[SUFFIX]} if companions else {}
    main = out if _is_one_file(out) else out / "main.pdmodel"
    return {main.with_suffix(suffix): content for suffix, content in companions.items()}


def _twin(out: Path) -> Path | None:
    """The program in the other format, if one lies beside `out`. Paddle gives both the same file of weights."""
    if _kind(out) == _JSON:
        return twin if (twin := out.with_suffix(".pdmodel")).is_file() else None
    return twin if is_pir(twin := out.with_suffix(_JSON)) else None


def _shares_weights(weights: dict[Path, Iterator[bytes]], out: Path) -> bool:
    """Whether the twin's weights are the very ones that `out` needs, as after a plain conversion. It uses them up."""
    path = out.with_suffix(SUFFIX)
    with os_failures(f"write {out}"):
        return path in weights and _twin(out) is not None and path.is_file() and holds(path, weights[path])


def holds(path: Path, content: Iterable[bytes]) -> bool:
    with path.open("rb") as stream:
        return all(stream.read(len(piece)) == piece for piece in content) and not stream.read(1)


class AsWritten:
    """A job as it would be read back from its files."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self.mesh, self.manifest = lowered.mesh, lowered.manifest

    def fingerprint(self, rank: int) -> Hashable:
        return self._lowered.fingerprint(rank)

    def programs(self, rank: int) -> dict[str, Program]:
        return {title: read_program(write_program(program)) for title, program in self._lowered.programs(rank).items()}


def require_rank(ranks: int, rank: int | None) -> None:
    if rank is not None and not 0 <= rank < ranks:
        known = f"ranks run from 0 to {ranks - 1}" if ranks > 1 else "there is only rank 0"
        raise MeshpassError(f"there is no rank {rank}: {known}")


def require_writable(out: Path, force: bool) -> None:
    """Only an earlier output of the same kind is ever replaced, and nothing that the user put in it."""
    if out.name == MANIFEST:
        raise MeshpassError(f"{MANIFEST} is the name of a job's manifest. Choose another name")
    with os_failures(f"write {out}"):
        if not out.exists() or (out.is_dir() and not _is_one_file(out) and not any(out.iterdir())):
            return
        if _is_one_file(out):
            if not out.is_file():
                raise MeshpassError(f"{out} exists and is not a file. Choose another name")
        elif not _is_job(out):
            raise MeshpassError(f"{out} exists and is not a job folder, so it is never replaced. Choose another name")
        elif lost := [path for path in out.rglob("*") if not _JOB_ENTRY.fullmatch(path.relative_to(out).as_posix())]:
            raise MeshpassError(f"{out} also holds {min(lost)}, which would be lost. Move it, or choose another name")
    if not force:
        raise MeshpassError(f"{out} exists. Add --force to replace it")


def require_replaceable(file: Path, force: bool) -> None:
    if file.is_dir():
        raise MeshpassError(f"{file} is a folder. Choose another name")
    if file.exists() and not force:
        raise MeshpassError(f"{file} exists. Add --force to replace it")


def _is_job(folder: Path) -> bool:
    try:
        return (folder / MANIFEST).is_file() and bool(parse_manifest(folder / MANIFEST))
    except MeshpassError:
        return False


def _kind(out: Path) -> str:
    return ".pdmodel" if out.name == OLD_MODEL else out.suffix.lower()


def is_program_desc(path: Path) -> bool:
    return _is_one_file(path) and _kind(path) != _JSON


def _is_one_file(out: Path) -> bool:
    return _kind(out) in _WRITERS


def _save_folder(files: Iterable[tuple[Path, Content]], out: Path, force: bool, has_weights: bool) -> None:
    def require() -> None:
        require_writable(out, force)
        if not has_weights and (weights := out / f"main{SUFFIX}").exists():
            raise MeshpassError(f"{out} also holds {weights}, which would be lost. Move it, or choose another name")

    with staged(out, require) as folder:
        folder.mkdir()
        drafts, earlier = [], dict[tuple[str, int], deque[Path]]()  # by name and size
        for path, content in files:
            draft = folder / path.relative_to(out)
            draft.parent.mkdir(exist_ok=True)
            _write(draft, folder / content.relative_to(out) if isinstance(content, Path) else content)
            if not isinstance(content, Path):
                # Ranks with other fingerprints may still come out equal, as do those that own nothing under sharding.
                alike = earlier.setdefault((draft.name, draft.stat().st_size), deque(maxlen=_MOST_COMPARED))
                _link_or_remember(draft, alike)
            drafts.append(draft)
        for draft in drafts:
            draft.stat()  # fails if something deleted it meanwhile, so that a part never replaces a whole job


def _link_or_remember(draft: Path, alike: deque[Path]) -> None:
    if equal := next((path for path in alike if filecmp.cmp(path, draft, shallow=False)), None):
        draft.unlink()
        _write(draft, equal)
    else:
        alike.appendleft(draft)


def _save_files(files: dict[Path, Content], out: Path, force: bool) -> None:
    """All are written in full before any takes its place."""

    def require() -> None:
        require_writable(out, force)
        if (weights := out.with_suffix(SUFFIX)) in files and weights.exists() and (twin := _twin(out)):
            raise MeshpassError(f"{weights} holds the weights of {twin}. Choose another name")
        for path in files:
            require_replaceable(path, force)

    with staged_together(list(files), require) as drafts:
        for draft, content in zip(drafts, files.values()):
            _write(draft, content)


def _write(path: Path, content: Content) -> None:
    if isinstance(content, Path):
        with suppress(OSError):  # some file systems have no hard links, and all limit their number
            return path.hardlink_to(content)
        content = [content.read_bytes()]
    with durable(path) as stream:
        return stream.writelines(content)
