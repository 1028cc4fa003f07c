"""One run of a program that has one rank."""

import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from ..analysis.liveness import live_ops, names_used, with_inner_ops
from ..ir import Op, Program, Shape
from ..ir.numbers import Array
from .foreign import require_runnable
from .machine import Hook, Machine, Run, Variables, is_simulated
from .ranks import run_together

Values = dict[str, Array]


def ops_for(program: Program, outputs: Iterable[str]) -> list[Op]:
    """The ops of the top block on which the outputs may depend, in order."""
    live = live_ops(program, program.ops, outputs)
    return [op for op in program.ops if op in live]


def foreign_types(program: Program, ops: Sequence[Op]) -> list[str]:
    """The types of those ops that Paddle must run. Raises MeshpassError if it cannot."""
    foreign, declared = [op for op in with_inner_ops(program, ops) if not is_simulated(op)], program.declared()
    for op in foreign:
        require_runnable(op, declared)
    return sorted({op.type for op in foreign})


def run_once(
    program: Program,
    ops: Sequence[Op],
    given: Mapping[str, Array],
    *,
    rounds: bool = False,
    keep: Collection[str] | None = None,
    before: Hook | None = None,
    after: Hook | None = None,
) -> Values:
    """The last value of every variable, or of those in `keep`: the others are then freed after their last use."""
    machine = Machine(0, _draw, rounds=rounds)
    machine.values, machine.before, machine.after = dict(given), before, after
    used = {op: names_used(with_inner_ops(program, [op])) for op in ops}
    last_use = {name: op for op, names in used.items() for name in names}

    def play() -> Run:
        for op in ops:
            yield from machine.play(program, [op])
            for name in used[op]:
                if keep is not None and name not in keep and last_use[name] is op:
                    machine.values.pop(name, None)

    run_together([play()], {})
    return {name: value for name, value in machine.values.items() if keep is None or name in keep}


def run_alone(op: Op, variables: Variables, operands: Mapping[str, Array]) -> Values:
    """The operands, and the results of one op on them."""
    machine = Machine(0, _draw, rounds=False)
    machine.variables, machine.values = variables, dict(operands)
    machine.compute(op)
    return machine.values


def _draw(_: Machine, op: Op, shape: Shape) -> Array:
    """An op draws the same values each time that it runs."""
    seed = op.attr("seed") or op.writes
    return np.asarray(np.random.default_rng(zlib.crc32(ascii(seed).encode())).uniform(1e-12, 1, shape))
