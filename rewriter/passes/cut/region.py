"""Where a cut lies: the tensors that the options name, and the ops between them."""

from collections.abc import Collection

from ... import ops as table
from ...analysis.dataflow import flow_of
from ...analysis.interface import feed_names
from ...analysis.liveness import names_changed, slice_between, with_inner_ops
from ...errors import MeshpassError
from ...ir import Op, Program, VarKind
from ...ops import Trait
from ...syntax import matching
from ...text import elided


def named_tensors(program: Program, patterns: tuple[str, ...]) -> list[str]:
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


def inputs_of_type(program: Program, patterns: tuple[str, ...]) -> list[str]:
    """What the program computes for the ops of these types, as far as it can without running one of them."""
    if not patterns:
        return []
    present = dict.fromkeys(op.type for op in program.all_ops() if not table.is_gradient(op.type))
    types = matching(patterns, present, "op type in the program")
    flow, found, later = flow_of(program), list[str](), set[str]()
    for op in program.ops:
        stops = [inner for inner in with_inner_ops(program, [op]) if inner.type in types]
        is_later = not later.isdisjoint(flow.reads[op])
        if op.type in types:
            found += (name for name in op.reads if name not in later and _is_computed(program, name, op))
        elif stops and not is_later:
            raise MeshpassError(f"{stops[0]} runs inside {op}. Name the tensors before that with outputs=")
        if stops or is_later:
            later |= names_changed(program, op)
    if not found:
        raise MeshpassError(f"the first {elided(types)} reads only feeds and weights, so no op comes before it")
    return named_tensors(program, tuple(found))


def _is_computed(program: Program, name: str, reader: Op) -> bool:
    """Refuses a value that cannot be fetched, since a name stands for its last one."""
    flow = flow_of(program)
    source = flow.producer(name, reader)
    if source is None or table.has(source, Trait.INPUT) or (name in program.vars and program.vars[name].persistable):
        return False
    if (last := flow.writers(name)[-1]) is not source:
        raise MeshpassError(f"{reader} reads {name}, which {last} then overwrites. Name tensors with outputs=")
    return True


def feeds_of(program: Program, needed: set[str], inputs: list[str]) -> list[str]:
    """The old feeds that are still needed, and then the new ones."""
    unwritten = [n for n in program.vars if n in needed and _is_fed(program, n) and not flow_of(program).writers(n)]
    return list(dict.fromkeys([*(name for name in feed_names(program) if name in needed), *unwritten, *inputs]))


def _is_fed(program: Program, name: str) -> bool:
    """For a variable that no op writes. Files without feed ops need not mark their feeds."""
    var = program.vars[name]
    return var.kind == VarKind.DENSE and not (var.persistable or var.identity.gradient_of or feed_names(program))


def upstream(program: Program, outputs: list[str], inputs: list[str]) -> tuple[Collection[Op], set[str]]:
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
    for name in inputs:
        if name not in needed:
            raise MeshpassError(f"the outputs do not depend on the input {name}. Leave it out")
    return kept, needed
