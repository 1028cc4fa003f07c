"""Keep the part of a program between some of its tensors."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from .. import ops as table
from ..analysis.dataflow import flow_of
from ..analysis.interface import feed_names, fetch_names, is_training
from ..analysis.liveness import names_changed, slice_between
from ..diffing import elided
from ..errors import MeshpassError
from ..ir import HALF, Op, Program, Var, VarKind, build, dtype_name
from ..ir.edit import Edit, ProgramEdit
from ..ir.job import Job
from ..ops import Trait
from ..syntax import matching
from .base import Pass, option
from .pruning import prune


@dataclass(frozen=True)
class Cut(Pass):
    """Keep only the ops that lead to some tensors, and fetch those.

    With inputs, those tensors are fed, and what only served to make them goes too.
    """

    name = "cut"

    outputs: tuple[str, ...] = option((), "The tensors to fetch, in order. By default, those that are fetched now")
    inputs: tuple[str, ...] = option((), "Tensors to feed instead of computing them")

    def run(self, job: Job) -> Edit:
        program, edit = job.main, Edit(job, self.name)
        if job.plan.split:
            raise MeshpassError("the program is already split across ranks. Cut it first")
        if not (self.outputs or (self.inputs and fetch_names(program))):
            raise MeshpassError("name the tensors to keep, as in cut:outputs=a+b. `meshpass show` lists them")
        outputs, inputs = _tensors(program, self.outputs) or fetch_names(program), _tensors(program, self.inputs)
        kept, needed = _upstream(program, outputs, inputs)
        for name in inputs:
            if name not in needed:
                raise MeshpassError(f"the outputs do not depend on the input {name}. Leave it out")
        unwritten = [n for n in program.vars if n in needed and _is_fed(program, n) and not flow_of(program).writers(n)]
        feeds = list(dict.fromkeys([*(name for name in feed_names(program) if name in needed), *unwritten, *inputs]))

        _shield_inputs(edit.main, kept, inputs)
        ends = {*_rewire(edit.main, feeds, feeding=True), *_rewire(edit.main, outputs, feeding=False)}
        holders = {name for name, var in edit.main.vars.items() if var.kind in build.HOLDERS}
        dead = [op for op in program.ops if op not in kept and op not in ends and op not in edit.main.removed]
        prune(edit, dead, "the outputs do not depend on it", {*feeds, *outputs, *holders})
        edit.note(f"the program now takes {elided(feeds) or 'nothing'}, and gives {elided(outputs)}")
        for caveat in _caveats(program, kept, [*outputs, *inputs] if self.outputs else inputs):
            edit.note(caveat)
        return edit


def _caveats(program: Program, kept: Collection[Op], named: list[str]) -> Iterator[str]:
    flow = flow_of(program)
    for name in named:
        if len(writers := flow.writers(name)) > 1:
            yield f"several ops write {name}. The cut is at its last value, after {writers[-1].type}"
        if (dtype := program.vars[name].dtype) in HALF:
            yield f"{name} is {dtype_name(dtype)}. To feed and fetch float32, cut before amp"
    modal = [op for op in kept if table.has(op, Trait.TAKES_SEED) or table.row(op.type).statistics]
    modal += [op for op in table.having(kept, Trait.DROPS_INSIDE) if table.effect(op) is table.Effect.RANDOM]
    modal = [op for op in modal if "is_test" in op.attrs and not (table.is_frozen(op) or table.is_gradient(op.type))]
    if modal:
        yield f"{modal[-1]} is still in training mode. To serve the model, cut one that was saved for inference"
    if not is_training(program):
        read = {name for op in kept for name in flow.reads[op] if name not in named}
        moved = {name for op in program.ops if op not in kept for name in names_changed(program, op)}
        if state := [n for n, var in program.vars.items() if var.persistable and n in read and n in moved]:
            yield f"ops that update the stored {elided(state)} at each run are gone. To keep them, add it to outputs="


def _tensors(program: Program, patterns: tuple[str, ...]) -> list[str]:
    for block in program.blocks[1:]:
        for name in patterns:
            if name in block.vars and name not in program.vars:
                raise MeshpassError(
                    f"{name} exists only inside block {block.index}. Cut before or after the op that runs it"
                )
    names = matching(patterns, program.vars, "variable")
    for name in names:
        if program.vars[name].kind != VarKind.DENSE:
            raise MeshpassError(f"{name} is not a dense tensor, so it cannot be fed or fetched")
        for op in flow_of(program).writers(name):
            if name in op.writes and name not in table.values_written(op):
                raise MeshpassError(f"{name} records a shape and holds no values. Cut at {op.output('Out')}")
    return names


def _is_fed(program: Program, name: str) -> bool:
    """For a variable that no op writes. Files without feed ops need not mark their feeds."""
    var = program.vars[name]
    return var.kind == VarKind.DENSE and not (var.persistable or var.identity.gradient_of or feed_names(program))


def _upstream(program: Program, outputs: list[str], inputs: list[str]) -> tuple[Collection[Op], set[str]]:
    """The ops to keep, last first, and what they need from outside."""
    flow = flow_of(program)
    for name in outputs:
        var = program.vars.get(name)
        if var is None or not (flow.writers(name) or flow.readers(name) or var.persistable or var.is_feed):
            raise MeshpassError(f"no op makes {name}")
    kept, needed = slice_between(program, inputs, outputs)
    for op, reads in kept.items():
        if op.blocks and (fed := [name for name in flow.writes[op] if name in inputs]):
            others = sorted(needed.intersection(flow.writes[op]).difference(inputs))
            raise MeshpassError(
                f"{op.type} makes {fed[0]}, and must stay for {elided(others)}. "
                "Feed all of its results that are needed, or cut after them"
            )
        for name in reads.intersection(inputs):
            if (writers := flow.writers(name)) and flow.position[writers[-1]] >= flow.position[op]:
                raise MeshpassError(f"{op} reads {name} before {writers[-1]} overwrites it. Cut at another tensor")
    return kept, needed


def _shield_inputs(edit: ProgramEdit, kept: Collection[Op], inputs: list[str]) -> None:
    """An op that stays for its other results must not overwrite what is fed."""
    for op in kept:
        if fed := [name for name in flow_of(edit.program).writes[op] if name in inputs]:
            spare = {name: edit.temporary(f"{name}.unused", edit.vars[name]).name for name in fed}
            edit.change(op, op.renamed({}, spare), "this result is now fed")


def _rewire(edit: ProgramEdit, names: list[str], *, feeding: bool) -> list[Op]:
    """One feed or fetch op for each name. Returns those of the program's own that stay."""
    ops = edit.program.ops
    kind = VarKind.FEED_MINIBATCH if feeding else VarKind.FETCH_LIST
    holder = next((name for name, var in edit.vars.items() if var.kind == kind), None)
    holder = holder or edit.temporary(build.HOLDERS[kind], Var("", kind=kind), persistable=True, attrs={}).name
    own = [op for op in ops if table.has(op, Trait.FEED if feeding else Trait.FETCH)]
    ends = [(op.writes if feeding else op.reads)[:1] for op in own]
    if ends == [(name,) for name in names] and [op.attr("col") for op in own] == list(range(len(names))):
        return own
    # Paddle's loaders go by the order of these ops, and its executor by their columns, so both are made anew.
    for op in own:
        edit.remove(op, f"the {'inputs' if feeding else 'outputs'} are others now")
    made = [(build.feed if feeding else build.fetch)(holder, name, column) for column, name in enumerate(names)]
    if feeding and ops:
        edit.before(ops[0], made, "an input of the cut")
    else:
        edit.append(made, f"an {'input' if feeding else 'output'} of the cut")
    for name in names:
        if feeding and not edit.vars[name].is_feed and (name,) not in ends:
            edit.declare(edit.vars[name].replace(is_feed=True, persistable=False, is_parameter=False))
    return []
