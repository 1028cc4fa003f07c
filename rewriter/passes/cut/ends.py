"""The two ends of a cut: its feed and fetch ops, and the names of its outputs."""

from collections.abc import Collection

from ... import ops as table
from ...analysis.dataflow import flow_of
from ...analysis.interface import MARKED_OUTPUT, named_in_attributes
from ...errors import MeshpassError
from ...ir import Op, Role, Var, VarKind, build
from ...ir.edit import ProgramEdit
from ...ops import Trait
from ...syntax import suggestion
from ...text import counted, elided


def shield_inputs(edit: ProgramEdit, kept: Collection[Op], inputs: list[str]) -> None:
    """An op that stays for its other results must not overwrite what is fed."""
    for op in kept:
        if fed := [name for name in flow_of(edit.program).writes[op] if name in inputs]:
            spare = {name: edit.temporary(f"{name}.unused", edit.vars[name]).name for name in fed}
            edit.change(op, edit.current(op).renamed({}, spare), "this result is now fed")


def new_names(outputs: list[str], entries: tuple[str, ...]) -> dict[str, str]:
    """By old name. The entries are OLD:NEW pairs, or else one name for each output."""
    if any(":" in entry for entry in entries):
        pairs = [entry.rpartition(":")[::2] for entry in entries]
    elif entries and len(entries) != len(outputs):
        raise MeshpassError(
            f"rename= gives {counted(len(entries), 'name')} for {counted(len(outputs), 'output')}: {elided(outputs)}. "
            "Give one for each, or pairs, as in rename=OLD:NEW"
        )
    else:
        pairs = list(zip(outputs, entries))
    for entry, (old, new) in zip(entries, pairs):
        if not (old and new):
            raise MeshpassError(f"write {entry} as OLD:NEW. Either all the names in rename= are pairs, or none is")
        if old not in outputs:
            raise MeshpassError(f"{old} is not among the outputs, {elided(outputs)}.{suggestion(old, outputs)}")
        if sum(old == first or new == second for first, second in pairs) > 1:
            raise MeshpassError(f"rename= has {old} or {new} twice")
    return {old: new for old, new in pairs if old != new}


def rename_outputs(edit: ProgramEdit, kept: Collection[Op], names: dict[str, str], feeds: list[str]) -> list[str]:
    """Each new variable has the identity of the old one, so that `verify` can pair the two.

    Returns the old names that have to stay, and whose values are copied.
    """
    flow, copied = flow_of(edit.program), []
    for old, new in names.items():
        if new.startswith(MARKED_OUTPUT):
            raise MeshpassError(f"paddle.jit.load drops the op that writes a name like {new}. Choose another")
        if new in build.HOLDERS.values() or edit.temporary(new, edit.vars[old]).name != new:
            raise MeshpassError(f"another variable has the name {new}. Choose a new one")
        users = [op for op in kept if old in (*flow.reads[op], *flow.writes[op])]
        in_attributes = any(old in named_in_attributes(op) for op in edit.program.all_ops())
        if old in feeds or edit.vars[old].persistable or in_attributes or any(op.blocks for op in users):
            edit.append([build.assign(old, new, Role.FORWARD)], "the output has a new name")
            copied.append(old)
        else:
            for op in users:
                edit.change(op, edit.current(op).renamed({old: new}, {old: new}), f"{old} is now named {new}")
    return copied


def rewire(edit: ProgramEdit, names: list[str], *, feeding: bool) -> list[Op]:
    """One feed or fetch op for each name. Returns those of the program's own that stay."""
    ops = edit.program.ops
    kind = VarKind.FEED_MINIBATCH if feeding else VarKind.FETCH_LIST
    holder = next((name for name, var in edit.vars.items() if var.kind == kind), None)
    holder = holder or edit.temporary(build.HOLDERS[kind], Var("", kind=kind), persistable=True, attrs={}).name
    own = [op for op in ops if table.has(op, Trait.FEED if feeding else Trait.FETCH)]
    ends = [(op.writes if feeding else op.reads)[:1] for op in own]
    # The executor goes by the columns. paddle.jit.load goes by the order of the ops, and expects the last feed first.
    columns = sorted(enumerate(names), reverse=feeding)
    if [(op.attr("col"), *end) for op, end in zip(own, ends)] == columns:
        return own
    for op in own:
        edit.remove(op, f"the {'inputs' if feeding else 'outputs'} are others now")
    made = [(build.feed if feeding else build.fetch)(holder, name, column) for column, name in columns]
    if feeding and ops:
        edit.before(ops[0], made, "an input of the cut")
    else:
        edit.append(made, f"an {'input' if feeding else 'output'} of the cut")
    for name in names:
        if feeding and not edit.vars[name].is_feed and (name,) not in ends:
            edit.declare(edit.vars[name].as_temporary().replace(is_feed=True))
    return []
