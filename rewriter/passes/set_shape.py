"""Change the shape of a feed, and of all that follows from it."""

from dataclasses import dataclass

from meshpass import ops as table
from meshpass.analysis.interface import feed_names, fetch_names, named_in_attributes
from meshpass.analysis.step import forward_name
from meshpass.diffing.text import counted, elided
from meshpass.errors import MeshpassError
from meshpass.ir import Op, Program, Shape, VarKind
from meshpass.ir.edit import Edit
from meshpass.ir.job import Job
from meshpass.ir.variable import FLOATS
from meshpass.passes.base import Pass, matching, option


@dataclass(frozen=True)
class SetShape(Pass):
    """Declare another shape for a feed.

    The shapes after it follow where meshpass knows the op, and become unknown where it does not. No op is changed,
    so one that has the old size in an attribute is refused.
    """

    name = "set-shape"

    feed: tuple[str, ...] = option((), "The feed, or several that get one shape. Not needed if there is only one")
    shape: tuple[int, ...] = option((), "The sizes, with -1 for one that is open, as in -1+3+640+640")

    def run(self, job: Job) -> Edit:
        program, edit, feeds = job.main, Edit(job, self.name), feed_names(job.main)
        if job.split:
            raise MeshpassError("the program is already split across ranks. Set the shape first")
        if not self.shape or min(self.shape) < -1 or 0 in self.shape:
            raise MeshpassError("give shape= as sizes above 0, or -1 for an open one, as in shape=-1+3+640+640")
        if not self.feed and len(feeds) != 1:
            raise MeshpassError(f"name the feed with feed=. The program has: {elided(feeds) or 'none'}")
        written = {name for op in program.all_ops() if op.type != "feed" for name in op.writes}
        sources = [n for n, var in program.vars.items() if n in feeds or not (feeds or var.persistable or n in written)]
        named = matching(self.feed or feeds, [n for n in sources if n in program.vars], f"feed ({elided(sources)})")
        for name in named:
            if len(old := program.vars[name].shape) != len(self.shape):
                raise MeshpassError(f"{name} has the shape {list(old)}, and its number of dimensions cannot change")

        shapes = _Shapes(program, dict.fromkeys(named, self.shape))
        shapes.follow(0)
        for block in program.blocks:
            for name, var in block.vars.items():
                if (shape := shapes.declared.get(name, var.shape)) != var.shape and len(shape) == len(var.shape):
                    edit.main.declare(var.replace(shape=shape), block.index)
        if shapes.unsure:
            kinds = elided(sorted({op.type for op in shapes.unsure}))
            edit.note(f"sizes are unknown after {counted(len(shapes.unsure), 'op')} that cannot be followed: {kinds}")
        if outputs := [name for name in fetch_names(program) if name in edit.main.vars]:
            edit.note("the outputs are now " + elided([f"{n} {list(edit.main.vars[n].shape)}" for n in outputs]))
        return edit


def _covering(first: Shape, second: Shape) -> Shape:
    return (
        tuple(a if a == b else -1 for a, b in zip(first, second)) if len(first) == len(second) else (-1,) * len(first)
    )


class _Shapes:
    def __init__(self, program: Program, fed: dict[str, Shape]) -> None:
        self.program = program
        self.old = {name: var for block in reversed(program.blocks) for name, var in block.vars.items()}
        self.now = self.old | {name: self.old[name].replace(shape=shape) for name, shape in fed.items()}
        self.declared = dict(fed)  # covers every value that the variable holds in a run
        # The variables that may have another shape than before, or that hold sizes which may be others.
        self.moved = {name for name, shape in fed.items() if shape != self.old[name].shape}
        self.unsure: dict[Op, None] = {}

    def follow(self, block: int) -> None:
        for op in self.program.blocks[block].ops:
            if op.blocks:
                self._control(op)
            elif op.type not in ("feed", "nop"):
                self._compute(op)

    def _control(self, op: Op) -> None:
        """A block may run any number of times, so it is followed until nothing changes."""
        if op.type not in ("while", "conditional_block") and not self.moved.isdisjoint(op.reads):
            # Such an op fills its block's variables, and its own results, in a way of its own.
            self.unsure[op] = None
            for name in (*op.writes, *(name for block in op.blocks for name in self.program.blocks[block].vars)):
                self._write(op, name, None)
        while True:
            before = {name: self.now[name].shape for name in self.declared}, len(self.moved)
            for block in op.blocks:
                self.follow(block)
            for name, shape in before[0].items():
                if self.now[name].shape != shape:
                    self.now[name] = self.now[name].replace(shape=_covering(self.now[name].shape, shape))
            if before == ({name: self.now[name].shape for name in self.declared}, len(self.moved)):
                return

    def _compute(self, op: Op) -> None:
        if op.writes and all(name != (value := forward_name(name)) and value in self.now for name in op.writes):
            for name in op.writes:  # a gradient has the shape of its value
                self._write(op, name, self.now[forward_name(name)].shape)
            return
        if self.moved.isdisjoint((*op.reads, *named_in_attributes(op))):
            for name in op.writes:
                if name in self.old:
                    self._write(op, name, self.old[name].shape)
            return
        try:
            by_slot = table.output_shapes(op, self.now)
        except ValueError as error:
            raise MeshpassError(
                f"{op} cannot take the new shape: {error}. If the model has the old size built in, export it again. "
                "If another feed must change too, open both sizes with -1 first"
            ) from error
        made = {
            name: shape for slot, shapes in (by_slot or {}).items() for name, shape in zip(op.outputs[slot], shapes)
        }
        if not made and any(name in self.old and self.old[name].shape for name in op.writes):
            self.unsure[op] = None
        for name in op.writes:
            self._write(op, name, made.get(name))
            var = self.old.get(name)
            if var is not None and not var.persistable and var.dtype not in FLOATS:
                self.moved.add(name)  # it may hold sizes, as the result of `shape` does

    def _write(self, op: Op, name: str, shape: Shape | None) -> None:
        var = self.old.get(name)
        if var is None or var.dtype is None:
            return
        if var.persistable:
            if (
                shape is not None
                and not table.shapes_agree(shape, var.shape)
                and op.role == 0
                and var.kind == VarKind.DENSE
            ):
                raise MeshpassError(f"{op} would change the shape of {name}, which is stored. Export the model again")
            return
        if shape is None or len(shape) != len(var.shape):
            shape = var.shape if shape is not None and table.shapes_agree(shape, var.shape) else (-1,) * len(var.shape)
        self.declared[name] = _covering(self.declared.get(name, shape), shape)
        if shape != self.now[name].shape:
            self.now[name] = self.now[name].replace(shape=shape)
        if shape != var.shape or (-1 in shape and not self.moved.isdisjoint(op.reads)):
            self.moved.add(name)
