"""Temporary copies of the two sides, changed so that real runs of them can be compared."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from meshpass.analysis.step import Step, step_of
from meshpass.ir import Op, Program, Role, build
from meshpass.ir.attrs import GATE
from meshpass.ir.variable import FLOATS
from meshpass.proto import write_program


def drops(op: Op) -> bool:
    rate = op.attr("dropout_prob")
    return isinstance(rate, float) and rate > 0 and not op.attr("is_test")


def without_dropout(main: Program) -> Program:
    return _mapped(main, lambda op: op.with_attrs({"dropout_prob": 0.0}) if drops(op) else op)


def with_gradients_times(main: Program, factor: int) -> Program:
    def scaled(op: Op) -> Op:
        value = float(op.attr("str_value") or op.attr("value", 1.0)) * factor
        return op.with_attrs({"value": value, "str_value": str(value)})

    seeds = step_of(main).seeds
    return _mapped(main, lambda op: scaled(op) if op in seeds else op)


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

    def writing(gate: Op) -> Op:  # the fetch then waits for the block
        return gate.replace(outputs=gate.outputs | {"Out": tuple(dict.fromkeys((*gate.outputs.get("Out", ()), *kept)))})

    return {
        "main": declaring(_mapped(main, lambda op: writing(op) if GATE in op.attrs else op)),
        "startup": declaring(startup, tuple(build.fill(var, 0.0, Role.FORWARD) for var in kept.values())),
    }


def write(programs: dict[str, Program], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for title, program in programs.items():
        (folder / f"{title}.pdmodel").write_bytes(write_program(program))


def _mapped(program: Program, change: Callable[[Op], Op]) -> Program:
    return Program(tuple(replace(block, ops=tuple(map(change, block.ops))) for block in program.blocks), program.extra)
