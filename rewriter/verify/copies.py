"""Temporary copies of the two sides, changed so that real runs of them can be compared."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from meshpass.proto import write_program

from .. import ops as table
from ..analysis.step import Step, step_of
from ..ir import FLOATS, Op, Program, Role, build
from ..ir.attrs import PREDICATED


def drops(op: Op) -> bool:
    rate = op.attr(table.dropout_attr(op))
    return isinstance(rate, float) and rate > 0 and not op.attr("is_test")


def without_dropout(main: Program) -> Program:
    return main.map_ops(lambda op: op.with_attrs({table.dropout_attr(op): 0.0}) if drops(op) else op)


def with_gradients_times(main: Program, factor: float) -> Program:
    def scaled(op: Op) -> Op:
        value = float(op.attr("str_value") or op.attr("value", 1.0)) * factor
        return op.with_attrs({"value": value, "str_value": str(value)})

    seeds = step_of(main).seeds
    return main.map_ops(lambda op: scaled(op) if op in seeds else op)


def clip_factors(step: Step) -> list[str]:
    """Scalars that the update derives from the gradients and applies to them. They hide a scale from the moments."""
    gradients = {gradient.name for gradient in step.gradients}
    derived: set[str] = set()
    applied: set[str] = set()
    for op in step.update:
        if any(step.vars[name].elements(1) > 1 for name in gradients.intersection(op.reads)):
            applied |= derived.intersection(op.reads) - gradients
        if any(name in gradients or name in derived for name in op.reads):
            derived.update(op.writes)
    found = (step.vars[name] for name in sorted(applied & step.vars.keys()))
    return [var.name for var in found if var.elements(1) == 1 and var.dtype in FLOATS and not var.persistable]


def exposing(programs: dict[str, Program], names: Collection[str]) -> dict[str, Program]:
    """Makes these temporaries state, so that they can be fetched even from an update in a conditional block."""
    main, startup = programs["main"], programs["startup"]
    declared = main.declared()
    kept = {name: declared[name].replace(persistable=True) for name in names}

    def declaring(program: Program, more: tuple[Op, ...] = ()) -> Program:
        top, *inner = program.blocks
        inner = [replace(block, vars={n: var for n, var in block.vars.items() if n not in kept}) for block in inner]
        return Program((replace(top, vars=top.vars | kept, ops=top.ops + more), *inner), program.extra)

    def writing(predicate: Op) -> Op:  # the fetch then waits for the block
        written = dict.fromkeys((*predicate.outputs.get("Out", ()), *kept))
        return predicate.replace(outputs=predicate.outputs | {"Out": tuple(written)})

    return {
        "main": declaring(main.map_ops(lambda op: writing(op) if PREDICATED in op.attrs else op)),
        "startup": declaring(startup, tuple(build.fill(var, 0.0, Role.FORWARD) for var in kept.values())),
    }


def write(programs: dict[str, Program], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for title, program in programs.items():
        (folder / f"{title}.pdmodel").write_bytes(write_program(program))
