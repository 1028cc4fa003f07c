"""The file of `apply --report`."""

from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path

from meshpass.errors import MeshpassError
from meshpass.files.atomic import staged
from meshpass.files.save import require_replaceable

from .render.report import Report, print_report

_FORMATS = {
    ".md": "markdown",
    ".markdown": "markdown",
    ".html": "html",
    ".htm": "html",
    ".json": "json",
    ".txt": "terminal",
    ".diff": "terminal",
}


def require_report(path: Path, force: bool, out: Path | None, inputs: Iterable[str | Path | None]) -> None:
    """Refuses a name that will not do, before the job is written."""
    whole = path.resolve()
    if path.suffix.lower() not in _FORMATS:
        raise MeshpassError(f"--report {path} must end in .md, .html, .json or .txt, which gives its format")
    if out is not None and whole.is_relative_to(out.resolve()):
        raise MeshpassError(f"--report {path} is inside the job folder, which holds only the job")
    if path.name == "meshpass.json" or any(whole == Path(name).resolve() for name in inputs if name):
        raise MeshpassError(f"--report {path} names an input or a job's manifest. Choose another name")
    if not (parent := next(parent for parent in whole.parents if parent.exists())).is_dir():
        raise MeshpassError(f"cannot write {path}: {parent} is not a folder")
    require_replaceable(path, force)


def write_report(report: Report, path: Path, force: bool) -> None:
    """The file is whole, whatever stdout shows."""
    output_format = _FORMATS[path.suffix.lower()]
    with (
        staged(path, lambda: require_replaceable(path, force)) as draft,
        draft.open("w", encoding="utf-8") as stream,
        redirect_stdout(stream),
    ):
        print_report(report, output_format, ops=True, tables=True)
