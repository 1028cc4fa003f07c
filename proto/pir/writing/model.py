"""From an inference model's program to its JSON."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshpass.errors import MeshpassError
from meshpass.ir import Op, Program, Shape

from ..inference import FEED
from ..state import FETCH
from ..translate import listed_once
from .document import JsonValue, TensorType
from .older import has_translation, respelled
from .rows import write_op
from .values import Bindings


class Interface(NamedTuple):
    feeds: Sequence[str]
    fetches: Sequence[str]
    weights: Sequence[str]  # every tensor in the weights file
    # A variable that is written several times declares only one shape. These are the shapes that each op gives it.
    reused: Mapping[Op, Mapping[str, Shape]]


def write_json(program: Program, interface: Interface) -> bytes:
    bindings, problems = Bindings(program), []
    try:
        for name in interface.weights:
            if name in program.vars:  # any other belongs to a block, whose op is refused
                bindings.add_weight(name)
        for name in interface.feeds:
            bindings.add_feed(name)
    except MeshpassError as error:
        problems.append(f"the input {error}")
    for op in program.ops:
        for name, shape in interface.reused.get(op, {}).items():
            bindings.variables[name] = bindings.variables[name].replace(shape=shape)
        if op.type not in (FEED, FETCH) and (problem := _write(op, bindings)):
            problems.append(problem)
            # Later ops are tried too, so that one message names all that stands in the way.
            failed = (bindings.variables[name] for name in op.writes if name in bindings.variables)
            bindings.tensors.update({var.name: JsonValue(0, var.dtype, var.shape) for var in failed})
    problems += [f"the output {name}, which nothing computes" for name in {*interface.fetches} - {*bindings.tensors}]
    if problems:
        raise MeshpassError(
            f"meshpass cannot translate these into Paddle 3's JSON: {listed_once(problems)}. "
            "Leave them out with -p cut, or write a .pdmodel file"
        )
    _fetch(interface, bindings)
    return bindings.document.encoded()


def _fetch(interface: Interface, bindings: Bindings) -> None:
    """In Paddle 3, an output cannot share its name or its value with an input or another output."""
    taken = {*interface.feeds}
    for column, name in enumerate(interface.fetches):
        value = bindings.read(name)
        if name in taken:
            value = bindings.document.compute("assign", [value], TensorType(value.dtype, value.shape), {})
            while name in taken or name in bindings.variables:
                name += f"_{column}"
        taken.add(name)
        bindings.document.fetch(value, name, column)


def _write(op: Op, bindings: Bindings) -> str | None:
    """Gives the problem, if there is one."""
    if not has_translation(op.type):
        return op.type + " (control flow)" * bool(op.blocks)
    try:
        for each in respelled(op, bindings):
            write_op(each, bindings)
    except MeshpassError as error:
        return f"{op.type} with {error}"
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        return f"{op.type} with inputs or attributes that it cannot have"
    return None
