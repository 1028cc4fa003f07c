"""Keep the outputs of an inference model where `paddle.jit.load` looks for them."""

from . import ops as table
from .analysis.dataflow import flow_of
from .analysis.interface import MARKED_OUTPUT, marks_output
from .ir import build
from .ir.edit import Edit
from .ir.job import Job
from .ops import Trait

_REASON = "paddle.jit.load finds each output by a scale op and its name"


def with_marked_outputs(job: Job, pass_name: str) -> Job:
    """That loader skips the fetch op of a marked name. It would drop or reorder outputs without a word."""
    program = job.main
    fetches = [op for op in table.having(program.ops, Trait.FETCH) if op.reads]
    marked = [op for op in fetches if op.reads[0].startswith(MARKED_OUTPUT)]
    if not marked:
        return job
    plain = {op: op.reads[0] for op in fetches if op not in marked}
    found = [plain.get(op) or op.writes[0] for op in program.ops if op in plain or marks_output(op)]
    if found == [op.reads[0] for op in fetches]:
        return job
    edit, flow, fetched = Edit(job, pass_name), flow_of(program), {op.reads[0] for op in marked}
    writers = {fetch: flow.producer(fetch.reads[0], fetch) for fetch in marked}
    # A marked name must belong to an output that a scale op writes, so any other such value gets a plain one.
    strays = [op.writes[0] for op in program.ops if marks_output(op) and op.writes[0] not in fetched]
    strays += (fetch.reads[0] for fetch, op in writers.items() if op and not (op.blocks or marks_output(op)))
    names = {name: edit.main.temporary(name.rpartition("/")[2], program.vars[name]).name for name in strays}
    for op in program.ops:
        if op not in writers and not names.keys().isdisjoint(op.reads + op.writes):
            edit.main.change(op, op.renamed(names, names), _REASON)
    for fetch, writer in writers.items():
        if (name := fetch.reads[0]) in names:
            edit.main.before(fetch, [build.scale(name, 1.0, fetch.role).renamed(names, {})], _REASON)
        elif writer is not None and marks_output(writer):
            edit.main.move(writer, fetch)
    return edit.apply()
