"""Remove the Python call stacks that Paddle records with each op."""

from dataclasses import dataclass

from ..analysis.source import without_stack
from ..ir.attrs import CALL_STACK
from ..ir.edit import Edit
from ..ir.job import Job
from ..syntax import format_size
from ..text import counted
from .base import Pass


@dataclass(frozen=True)
class StripCallstacks(Pass):
    """Remove each op's Python call stack: often most of the file, and a record of its author's folders.

    Reports and Paddle's errors then no longer name the model's source lines.
    """

    name = "strip-callstacks"

    def run(self, job: Job) -> Edit:
        edit, count, size = Edit(job, self.name), 0, 0
        for part in (edit.main, edit.startup):
            for op in part.program.all_ops():
                if CALL_STACK in op.attrs:
                    count, size = count + 1, size + len(op.attrs[CALL_STACK].raw or b"")
                    part.change(op, without_stack(op), None)
        removed = f"removed {counted(count, 'call stack')} of {format_size(size)} in all, which a diff does not show"
        edit.note(removed if count else "the program has no call stacks")
        return edit
