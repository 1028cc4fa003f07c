"""Remove the ops whose result equals a value that is already there."""

from ... import ops as table
from ...ir import Op
from ...ir.edit import Edit
from ...ops import Trait
from .uses import Uses


def remove_identities(edit: Edit) -> None:
    program = edit.job.main
    uses = Uses(program)
    original: dict[str, str] = {}  # for each copy, the variable that first holds its value
    new_name: dict[str, str] = {}  # for an original, the name of the copy that it takes over
    for op in program.ops:
        source, copy = _source(op, uses), op.output("Out")
        if source is None or copy is None or not uses.only_result(op, "Out") or uses.must_stay(op):
            continue
        cancels = not table.is_identity(op, uses.vars)
        if cancels or source != copy:
            if not (uses.is_fixed(source) and uses.writer(copy) is op):
                continue
            source = original.get(source, source)
            if copy in uses.pinned:
                # An output keeps its name, so the op that computes the value has to write it there.
                if source in uses.pinned or source in new_name or uses.writer(source) is None:
                    continue
                new_name[source] = copy
            original[copy] = source
        edit.main.remove(op, "it undoes the cast before it" if cancels else "its result equals its input")
    names = {copy: new_name.get(source, source) for copy, source in original.items() if copy not in uses.pinned}
    names |= new_name
    for op in program.ops:
        if op not in edit.main.removed and not names.keys().isdisjoint(op.reads + op.writes):
            edit.main.change(op, op.renamed(names, new_name), "an op beside it changed nothing, and is gone")


def _source(op: Op, uses: Uses) -> str | None:
    """The variable whose value the op's result equals."""
    if table.is_identity(op, uses.vars):
        return op.input("X")
    first = uses.writer(op.input("X") or "") if table.has(op, Trait.CASTS) else None
    if first is None or not table.has(first, Trait.CASTS) or first.reads == op.writes or uses.is_quantized(first):
        return None
    # By way of a narrower type, the two casts round, which the model may rely on.
    start, middle, end = first.attr("in_dtype"), first.attr("out_dtype"), op.attr("out_dtype")
    return first.input("X") if start == end and table.holds_exactly(middle, start) else None
