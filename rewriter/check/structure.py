"""Variables are declared, reads follow writes, and state has an initialiser."""

from collections.abc import Iterator

from meshpass import ops as table
from meshpass.analysis.dataflow import flow_of
from meshpass.check.finding import Flaw
from meshpass.ir import Op, Program, Var, VarKind
from meshpass.ir.attrs import GATE
from meshpass.ir.variable import dtype_name
from meshpass.ops import shapes_agree


def structure_flaws(program: Program) -> Iterator[Flaw]:
    return _Walk(program).block(0, set())


class _Walk:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.ever_written = {name for op in program.all_ops() if op.type not in table.ORDERING for name in op.writes}
        # Old files do not mark their feeds, so there anything that no op writes may be one.
        self.marks_feeds = any(var.is_feed for var in program.vars.values())
        self.reported: set[str] = set()

    def block(self, index: int, written: set[str]) -> Iterator[Flaw]:
        variables = self.program.visible(index)
        for op in self.program.blocks[index].ops:
            for name in op.reads + op.writes:
                if name not in variables and self._first_report(name):
                    yield Flaw("structure", op, f"uses {name}, which is not declared")
            for name in self._values_read(op, written):
                if name in variables and self._needs_writer(variables[name]) and self._first_report(name):
                    when = "by then" if name in self.ever_written else "at all"
                    yield Flaw("structure", op, f"reads {name}, which nothing has written {when}")
            if op.type == "conditional_block" and GATE in op.attrs and not op.attr("is_scalar_condition"):
                yield Flaw("structure", op, "lacks is_scalar_condition, so Paddle ignores its condition")
            for inner in op.blocks:
                yield from self.block(inner, written)
            if op.type not in table.ORDERING:
                written.update(op.writes)

    def _values_read(self, op: Op, written: set[str]) -> list[str]:
        """The inputs that the op needs, and that are not written yet."""
        missing = [name for name in op.reads if name not in written]
        if not missing or op.blocks:  # such an op also lists what only its block fills
            return [name for name in missing if name in (op.input("Cond"), op.input("Condition"))]
        # Paddle lets a gradient op name the gradient of an output that has none.
        incoming = [name for slot, names in op.inputs.items() if slot.endswith(table.GRAD) for name in names]
        if any(name in written for name in incoming):
            missing = [name for name in missing if name not in incoming or name in self.ever_written]
        return missing if table.is_known(op.type) else [name for name in missing if name not in op.writes]

    def _needs_writer(self, var: Var) -> bool:
        if var.persistable or var.is_feed or var.kind != VarKind.DENSE:
            return False
        return self.marks_feeds or var.inserted or table.GRAD in var.name or var.name in self.ever_written

    def _first_report(self, name: str) -> bool:
        known = name in self.reported
        self.reported.add(name)
        return not known


def state_flaws(main: Program, startup: Program, whole: bool) -> Iterator[Flaw]:
    """Without `whole`, the startup holds only what passes added."""
    flow = flow_of(main)
    made = {name for op in startup.all_ops() if op.type not in table.ORDERING for name in op.writes}
    for name, var in main.vars.items():
        if not var.persistable or var.kind != VarKind.DENSE or not (readers := flow.readers(name)):
            continue
        initial = startup.vars.get(name)
        if name not in made:
            if (whole or var.inserted) and flow.producer(name, readers[0]) is None:
                yield Flaw(
                    "state", _innermost(main, readers[0], name), f"reads {name}, which startup does not initialise"
                )
        elif initial is not None and (initial.dtype != var.dtype or not shapes_agree(initial.shape, var.shape)):
            found, wanted = (f"{dtype_name(v.dtype)} {list(v.shape)}" for v in (initial, var))
            yield Flaw(
                "state", _innermost(main, readers[0], name), f"reads {name} as {wanted}, but startup makes {found}"
            )


def _innermost(program: Program, op: Op, name: str) -> Op:
    inner = (reader for block in op.blocks for reader in program.blocks[block].ops if name in reader.reads)
    found = next(inner, None)
    return op if found is None else _innermost(program, found, name)
