"""Change the shape of a feed, and of all that follows from it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from .. import ops as table
from ..analysis.interface import feed_names, fetch_names, named_in_attributes
from ..analysis.shapes import Walk, covering, named
from ..errors import MeshpassError
from ..ir import FLOATS, Op, Program, Role, Shape, VarKind
from ..ir.edit import Edit
from ..ir.identity import gradients_in
from ..ir.job import Job
from ..ops import Trait
from ..syntax import matching
from ..text import counted, elided
from .base import Pass, option

_ANY_BATCH = 1009  # stands for an open batch size: a prime, which no size of a model is likely to equal or divide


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
        if job.plan.split:
            raise MeshpassError("the program is already split across ranks. Set the shape first")
        if not self.shape or min(self.shape) < -1 or 0 in self.shape:
            raise MeshpassError("give shape= as sizes above 0, or -1 for an open one, as in shape=-1+3+640+640")
        if not self.feed and len(feeds) != 1:
            raise MeshpassError(f"name the feed with feed=. The program has: {elided(feeds) or 'none'}")
        written = {name for op in program.all_ops() if not table.has(op, Trait.FEED) for name in op.writes}
        sources = [n for n, var in program.vars.items() if n in feeds or not (feeds or var.persistable or n in written)]
        chosen = matching(self.feed or feeds, [n for n in sources if n in program.vars], f"feed ({elided(sources)})")
        for name in chosen:
            if len(old := program.vars[name].shape) != len(self.shape):
                raise MeshpassError(f"{name} has the shape {list(old)}, and its number of dimensions cannot change")

        shapes = _NewShapes(program, dict.fromkeys(chosen, self.shape))
        shapes.follow(program.ops)
        if doubtful := [str(op) for op in _check_batch(program, chosen, self.shape)]:
            edit.warn(f"{elided(doubtful)}: the old sizes are built in, and others would spill into the batch")
        if shapes.resizes:
            edit.note(f"{elided([str(op) for op in shapes.resizes])}: still resizes to the size that is built in")
        for block in program.blocks:
            for name, var in block.vars.items():
                if (shape := shapes.covering.get(name, var.shape)) != var.shape and len(shape) == len(var.shape):
                    edit.main.declare(var.replace(shape=shape), block.index)
        if shapes.unsure:
            kinds = elided(sorted({op.type for op in shapes.unsure}))
            edit.note(f"sizes are unknown after {counted(len(shapes.unsure), 'op')} that cannot be followed: {kinds}")
        if outputs := [name for name in fetch_names(program) if name in edit.main.vars]:
            edit.note("the outputs are now " + elided([f"{n} {list(edit.main.vars[n].shape)}" for n in outputs]))
        return edit


def _check_batch(program: Program, feeds: list[str], shape: Shape) -> Iterator[Op]:
    """A reshape with a -1 takes almost any input, and may then mix samples up without an error.

    Refuses one whose result no longer starts with the batch, and yields those for which open sizes decide that.
    """
    old_batch, old = _reshapes(program, {name: program.vars[name].shape for name in feeds})
    new_batch, new = _reshapes(program, dict.fromkeys(feeds, shape))
    for op, (source, result) in new.items():
        old_source, old_result = old.get(op, ((), ()))
        if old_result[:1] != (old_batch,) or result[:1] == (new_batch,) or source == old_source:
            continue
        target = op.attr("shape")
        if target[0] == -1 and result[:1] == (-1,):
            yield op
        elif target[0] == -1 or (old_source[:1], source[:1]) == ((old_batch,), (new_batch,)):
            raise MeshpassError(
                f"{op} has the shape {list(target)} built in, so its result would no longer have one row for each "
                "sample. Export the model again"
            )


def _reshapes(program: Program, fed: dict[str, Shape]) -> tuple[int, dict[Op, tuple[Shape, Shape]]]:
    """The batch size, and the shapes before and after each reshape with a -1, as far as they can be followed."""
    first = next(iter(fed.values()))[0]
    batch = _ANY_BATCH if first < 0 else first
    shapes = _NewShapes(program, {name: (batch, *shape[1:]) for name, shape in fed.items()})
    with suppress(MeshpassError):
        shapes.follow(program.ops)
    return batch, shapes.reshapes


def _has_open_target(op: Op) -> bool:
    target = op.attr("shape")
    given_by_tensors = op.input("Shape") or op.input("ShapeTensor")
    return table.has(op, Trait.RESHAPES) and not given_by_tensors and isinstance(target, tuple) and -1 in target


class _NewShapes(Walk):
    """The walk from feeds of other shapes. What the file declares holds only where they make no difference."""

    def __init__(self, program: Program, fed: dict[str, Shape]) -> None:
        super().__init__(program)
        self.vars |= {name: self.declared[name].replace(shape=shape) for name, shape in fed.items()}
        self.covering = dict(fed)  # covers every value that the variable holds in a run
        # The variables that may have another shape than before, or that hold sizes which may be others.
        self.moved = {name for name, shape in fed.items() if shape != self.declared[name].shape}
        self.sizes: set[str] = set()  # those of them that may hold sizes, even as floats
        self.unsure: dict[Op, None] = {}
        self.resizes: dict[Op, None] = {}  # interpolations whose input has changed, and whose result has not
        self.reshapes: dict[Op, tuple[Shape, Shape]] = {}

    def _visit(self, op: Op) -> None:
        if _has_open_target(op) and (x := op.input("X")) in self.vars and (out := op.output("Out")) in self.vars:
            source = self.vars[x].shape
            self.reshapes[op] = source, ()  # this stands if the sizes do not divide
            self._compute(op)
            self.reshapes[op] = source, self.vars[out].shape
        else:
            self._compute(op)

    def _enter(self, op: Op) -> None:
        """A block may run any number of times, so it is followed until nothing changes."""
        if not table.has(op, Trait.INLINE_BLOCK) and not self.moved.isdisjoint(op.reads):
            # Such an op fills its block's variables, and its own results, in a way of its own.
            self.unsure[op] = None
            for name in (*op.writes, *(name for block in op.blocks for name in self.program.blocks[block].vars)):
                self._write(op, name, None)
        while True:
            before = {name: self.vars[name].shape for name in self.covering}, len(self.moved)
            super()._enter(op)
            for name, shape in before[0].items():
                if self.vars[name].shape != shape:
                    self.vars[name] = self.vars[name].replace(shape=covering(self.vars[name].shape, shape))
            if before == ({name: self.vars[name].shape for name in self.covering}, len(self.moved)):
                return

    def _compute(self, op: Op) -> None:
        values = gradients_in(self.program)
        if op.writes and all(values.get(name) in self.vars for name in op.writes):
            for name in op.writes:  # a gradient has the shape of its value
                self._write(op, name, self.vars[values[name]].shape)
            return
        if self.moved.isdisjoint((*op.reads, *named_in_attributes(op))):
            for name in op.writes:
                if name in self.declared:
                    self._write(op, name, self.declared[name].shape)
            return
        try:
            made = {} if table.is_gradient(op.type) else named(op, table.output_shapes(op, self.vars, self.numbers))
        except ValueError as error:
            raise MeshpassError(
                f"{op} cannot take the new shape: {error}. If the model has the old size built in, export it again. "
                "If another feed must change too, open both sizes with -1 first"
            ) from error
        if not made and any(name in self.declared and self.declared[name].shape for name in op.writes):
            self.unsure[op] = None
        if made and table.has(op, Trait.RESIZES) and self._keeps_its_size(op, made):
            self.resizes[op] = None
        from_sizes = not self.sizes.isdisjoint(op.reads) and self.sizes.issuperset(self.moved.intersection(op.reads))
        for name in op.writes:
            self._write(op, name, made.get(name))
            var = self.declared.get(name)
            if var is not None and not var.persistable and (from_sizes or var.dtype not in FLOATS):
                self.moved.add(name)
                self.sizes.add(name)

    def _keeps_its_size(self, op: Op, made: dict[str, Shape]) -> bool:
        x, out = op.inputs["X"][0], op.outputs["Out"][0]
        stays = -1 not in made[out][1:] and made[out][1:] == self.declared[out].shape[1:]
        return stays and self.vars[x].shape[1:] != self.declared[x].shape[1:]

    def _write(self, op: Op, name: str, shape: Shape | None) -> None:
        var = self.declared.get(name)
        if var is None or var.dtype is None:
            return
        if var.persistable:
            differs = shape is not None and not table.shapes_agree(shape, var.shape)
            if differs and op.role == Role.FORWARD and var.kind == VarKind.DENSE:
                raise MeshpassError(f"{op} would change the shape of {name}, which is stored. Export the model again")
            return
        if shape is None or len(shape) != len(var.shape):
            shape = var.shape if shape is not None and table.shapes_agree(shape, var.shape) else (-1,) * len(var.shape)
        self.covering[name] = covering(self.covering.get(name, shape), shape)
        if shape != self.vars[name].shape:
            self.vars[name] = self.vars[name].replace(shape=shape)
        if shape != var.shape or (-1 in shape and not self.moved.isdisjoint(op.reads)):
            self.moved.add(name)
