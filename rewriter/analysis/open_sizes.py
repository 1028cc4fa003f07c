"""Sizes that the file leaves open, and what they come to."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from meshpass import ops as table
from meshpass.analysis.dataflow import flow_of
from meshpass.analysis.step import forward_name
from meshpass.ir import Op, Program, Shape, Var
from meshpass.ops import Factors


def with_known_sizes(program: Program) -> Program:
    """Paddle declares the heads of reshape([0, 0, -1, 64]) as -1, and all that follows too. Fill such sizes in.

    Only a dimension of known size can be split, so these would keep attention whole.
    """
    variables, flow = dict(program.vars), flow_of(program)
    found: set[str] = set()
    for op in program.ops:
        if found.isdisjoint(op.reads) and not (op.type == "reshape2" and -1 in op.attr("shape", ())):
            continue
        with suppress(ValueError):  # the declared shapes contradict each other, so they stay as they are
            for name, shape in _written_shapes(op, variables, found).items():
                var = variables.get(name)
                if var is None or any(writer is not op and writer.type != "nop" for writer in flow.writers(name)):
                    continue
                known = tuple(new if old < 0 else old for old, new in zip(var.shape, shape, strict=True))
                if known != var.shape:
                    variables[name] = var.replace(shape=known)
                    found.add(name)
    if not found:
        return program
    return Program((replace(program.blocks[0], vars=variables), *program.blocks[1:]), program.extra)


def shapes_at(program: Program, batch: int) -> dict[str, Shape]:
    """The shapes in which a -1 is not the batch size, such as the rows after reshape([-1, hidden])."""
    declared = program.declared()
    is_open = {name for name, var in declared.items() if -1 in var.shape}
    variables = declared | {
        name: declared[name].replace(shape=tuple([batch if size < 0 else size for size in declared[name].shape]))
        for name in is_open
    }
    found: set[str] = set()
    for op in program.all_ops() if is_open else ():
        if is_open.isdisjoint(op.writes) or op.type == "nop":
            continue
        with suppress(ValueError):  # a guess that does not fit, so the usual one stays
            for name, shape in (
                _written_shapes(op, variables, found) or _same_elements(op, variables, declared)
            ).items():
                var = variables.get(name)
                if name in is_open and var is not None and shape != var.shape and min(shape, default=0) >= 0:
                    variables[name] = var.replace(shape=shape)
                    found.add(name)
    return {name: variables[name].shape for name in found}


def _same_elements(op: Op, variables: Mapping[str, Var], declared: Mapping[str, Var]) -> dict[str, Shape]:
    """A reshape by tensors keeps the elements. Its last open size is taken to be what is left of them."""
    x, out = variables.get(op.input("X") or ""), variables.get(op.output("Out") or "")
    if op.type != "reshape2" or x is None or out is None or -1 not in declared[out.name].shape or not out.elements():
        return {}
    last = max(dim for dim, size in enumerate(declared[out.name].shape) if size < 0)
    return {out.name: (*out.shape[:last], x.elements() * out.shape[last] // out.elements(), *out.shape[last + 1 :])}


def _written_shapes(op: Op, variables: Mapping[str, Var], found: set[str]) -> dict[str, Shape]:
    """By the op's rule, but a gradient has the shape of its value."""
    by_slot = {} if table.is_gradient(op.type) else table.output_shapes(op, variables) or {}
    shapes = {name: shape for slot, listed in by_slot.items() for name, shape in zip(op.outputs[slot], listed)}
    return shapes | {name: variables[value].shape for name in op.writes if (value := forward_name(name)) in found}


def factors_of(op: Op, variables: Mapping[str, Var]) -> Factors | None:
    """The op table's factors, and those of a reshape that takes its leading sizes from tensors."""
    factors = table.factors(op, variables)
    if factors is None and table.forward_type(op.type) == "reshape2":
        return _trailing_factors(op, variables)
    return factors


def _trailing_factors(op: Op, variables: Mapping[str, Var]) -> Factors | None:
    """Whatever the leading sizes come to, two dimensions are cut alike if as many elements lie within them."""
    gradient = table.is_gradient(op.type)
    slots, target = op.inputs | op.outputs, op.attr("shape", ())
    x_slot, out_slot = ("X@GRAD", "Out@GRAD") if gradient else ("X", "Out")
    if slots.get("Shape") or not all(slots.get(slot) and slots[slot][0] in variables for slot in (x_slot, out_slot)):
        return None
    x, out = (variables[slots[slot][0]].shape for slot in (x_slot, out_slot))
    if len(target) != len(out) or (not gradient and len(slots.get("ShapeTensor", ())) != len(out)):
        return None
    copied = [i for i, entry in enumerate(target) if entry == 0]  # a 0 would copy the size of a part
    within = {math.prod(x[i:]): i for i in range(len(x)) if min(x[i:]) > 0 and x[i] > 1 and i not in copied}
    out_dims = tuple(
        within.get(math.prod(out[j:])) if min(out[j:]) > 0 and out[j] > 1 and target[j:] == out[j:] else None
        for j in range(len(out))
    )
    x_dims = tuple(i if i in out_dims else None for i in range(len(x)))
    listed = {x_slot: (x_dims,), out_slot: (out_dims,), "XShape": ((None, *x_dims),)}
    return Factors(listed, uneven=frozenset(within.values()))
