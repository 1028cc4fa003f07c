"""Keep the part of a program between some of its tensors."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ... import ops as table
from ...analysis.dataflow import flow_of
from ...analysis.definitions import state_read_first
from ...analysis.interface import fetch_names, is_training, stored_variables
from ...analysis.liveness import names_changed, with_inner_ops
from ...analysis.randomness import draws_anew
from ...errors import MeshpassError
from ...ir import HALF, Op, Program, build, dtype_name
from ...ir.edit import Edit
from ...ir.job import Job
from ...text import elided
from ..base import Pass, option
from ..pruning import prune
from .ends import new_names, rename_outputs, rewire, shield_inputs
from .region import feeds_of, inputs_of_type, named_tensors, upstream


@dataclass(frozen=True)
class Cut(Pass):
    """Keep only the ops that lead to some tensors, and fetch those.

    With inputs, those tensors are fed, and what only served to make them goes too. A cut of a training program's
    forward pass is an inference model.
    """

    name = "cut"

    outputs: tuple[str, ...] = option((), "The tensors to fetch, in order. By default, those that are fetched now")
    inputs: tuple[str, ...] = option((), "Tensors to feed instead of computing them")
    before: tuple[str, ...] = option((), "Op types to stop at, such as *nms*. Their computed inputs are fetched")
    rename: tuple[str, ...] = option((), "A new name for each output, or OLD:NEW for some")
    test_mode: bool = option(False, "Turn dropout off, and have batch norm use its running statistics")
    weights: Path | None = option(None, "An .npz file with the weights by name: a state_dict, or a checkpoint")

    def run(self, job: Job) -> Edit:
        if job.plan.split:
            raise MeshpassError("the program is already split across ranks. Cut it first")
        if not (self.outputs or self.before or (self != Cut() and fetch_names(job.main))):
            raise MeshpassError("name the tensors to keep, as in cut:outputs=a+b. `meshpass show` lists them")
        # The mode decides what the outputs depend on, since a batch norm in test mode writes no statistics.
        program = job.main.map_ops(table.in_test_mode) if self.test_mode else job.main
        named = list(dict.fromkeys([*named_tensors(program, self.outputs), *inputs_of_type(program, self.before)]))
        outputs, inputs = named or fetch_names(program), named_tensors(program, self.inputs)
        region, needed = upstream(program, outputs, inputs)
        feeds, renamed = feeds_of(program, needed, inputs), new_names(outputs, self.rename)
        fetches = [renamed.get(name, name) for name in outputs]

        edit = Edit(replace(job, has_startup=False) if self.weights else job, self.name)
        kept = dict.fromkeys(op for op, in_mode in zip(job.main.ops, program.ops) if in_mode in region)
        for op in with_inner_ops(job.main, kept):
            if self.test_mode and (in_mode := table.in_test_mode(op)) is not op:
                edit.main.change(op, in_mode, "in test mode")
        shield_inputs(edit.main, kept, inputs)
        copied = rename_outputs(edit.main, kept, renamed, feeds)
        ends = {*rewire(edit.main, feeds, feeding=True), *rewire(edit.main, fetches, feeding=False)}
        holders = {name for name, var in edit.main.vars.items() if var.kind in build.HOLDERS}
        dead = [op for op in job.main.ops if op not in kept and op not in ends and op not in edit.main.removed]
        prune(edit, dead, "the outputs do not depend on it", {*feeds, *fetches, *holders, *copied})
        if self.weights:
            _store_weights(edit, self.weights)

        edit.note(f"the program now takes {elided(feeds) or 'nothing'}, and gives {elided(fetches)}")
        for caveat in (*_caveats(program, region, [*named, *inputs]), *self._on_serving(edit, program, region)):
            edit.note(caveat)
        return edit

    def _on_serving(self, edit: Edit, program: Program, region: Collection[Op]) -> Iterator[str]:
        """What stands between the cut and a model that is fit to serve."""
        ops = [op for op in with_inner_ops(program, region) if not table.is_gradient(op.type)]
        if training := [op for op in ops if _is_in_training_mode(op)]:
            yield f"{training[-1]} is still in training mode. To serve the model, add test_mode=true"
        if self.test_mode and (drawing := [op for op in ops if draws_anew(op)]):
            edit.warn(f"{drawing[-1]} has no test mode, so it still draws random numbers")
        has_weights = self.weights or not is_training(program) or (edit.job.weights and edit.job.weights.tensors())
        if not has_weights and any(program.vars[n].persistable for op in ops for n in op.reads if n in program.vars):
            yield (
                "a training program holds no weights. To serve the model, add weights=FILE.npz, with a file from "
                "Trainer.save or from numpy.savez(FILE, **state_dict)"
            )


def _store_weights(edit: Edit, path: Path) -> None:
    """With a value for all that it stores, the model needs no startup."""
    from .weights import weights_from  # it imports numpy, which is slow to load

    program = edit.main.apply()
    needed, variables = state_read_first(program), stored_variables(program)
    # Paddle's loaders want a tensor for each persistable variable, even for one that a run only writes.
    for block in program.blocks:
        for name in block.vars.keys() & variables.keys() - needed.keys():
            edit.main.declare(block.vars[name].replace(persistable=False), block.index)
    edit.tensors |= weights_from(path, edit.job, [var for name, var in variables.items() if name in needed])
    for op in edit.job.startup.all_ops():
        edit.startup.remove(op, "the weights come from a file")
    edit.startup.undeclare(set(edit.job.startup.declared()))


def _is_in_training_mode(op: Op) -> bool:
    """Some pure ops have a mode too, which does not change their results."""
    matters = bool(table.row(op.type).statistics) or table.effect(op) is not table.Effect.PURE
    is_idle = table.is_frozen(op) or op.attr(table.dropout_attr(op)) == 0
    return matters and not is_idle and table.in_test_mode(op) is not op


def _caveats(program: Program, kept: Collection[Op], named: list[str]) -> Iterator[str]:
    flow = flow_of(program)
    for name in named:
        if len(writers := flow.writers(name)) > 1:
            yield f"several ops write {name}. The cut is at its last value, after {writers[-1].type}"
        if (dtype := program.vars[name].dtype) in HALF:
            yield f"{name} is {dtype_name(dtype)}. To feed and fetch float32, cut before amp"
    if not is_training(program):
        read = {name for op in kept for name in flow.reads[op] if name not in named}
        moved = {name for op in program.ops if op not in kept for name in names_changed(program, op)}
        if state := [n for n, var in program.vars.items() if var.persistable and n in read and n in moved]:
            yield f"ops that update the stored {elided(state)} at each run are gone. To keep them, add it to outputs="
