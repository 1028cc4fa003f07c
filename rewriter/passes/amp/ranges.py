"""What is known, before any run, of whether a value survives a cast to half."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ... import ops as table
from ...ir import FLOATS, DType, Op
from ...ir.job import Job
from ...ops import Trait


class Format(NamedTuple):
    least: float  # normal number
    most: float  # half of the largest number: a mask is added to scores, or to another mask
    whole: int  # every integer up to this one is exact


FORMATS = {DType.FLOAT16: Format(2.0**-14, 2.0**15, 2**11), DType.BFLOAT16: Format(2.0**-126, 2.0**127, 2**8)}
LONG_INTEGERS = (DType.INT16, DType.INT32, DType.INT64)


class Ranges:
    """Follows the forward pass. Each set holds the names of float values."""

    def __init__(self, job: Job, half: DType, parameters: set[str]) -> None:
        self._format, self._vars = FORMATS[half], job.main.declared()
        self._floats = {name for name, var in self._vars.items() if var.dtype in FLOATS}
        unwritten = self._floats - {name for op in job.main.all_ops() for name in op.writes}
        stored = self._stored_sizes(job)
        self.huge = {name for name, size in stored.items() if size > self._format.most}
        # Rounding would spoil these, though not what is computed from them: positions, or a stored epsilon.
        self.delicate = {name for name, size in stored.items() if 0 < size < self._format.least}
        self.delicate |= self._stored_positions(job, half, stored)
        self.unsure = {name for name in unwritten - parameters if self._vars[name].dtype == DType.FLOAT32}
        self.unsure |= self.huge | self.delicate
        # What comes from integers, shapes and constants alone, with an estimate of its size. A buffer is a constant.
        self._fixed = {name: stored.get(name, 1.0) for name in unwritten - parameters if self._vars[name].persistable}

    def _stored_sizes(self, job: Job) -> dict[str, float]:
        """The largest element of the state that startup fills with constants, or that the weights file holds."""
        sizes: dict[str, float] = {}
        for op in job.startup.ops:
            size = _size(op, sizes)
            if table.has(op, Trait.CONSTANT) or size > self._format.most:
                sizes.update(dict.fromkeys(op.writes, size))
            else:
                for name in op.writes:
                    sizes.pop(name, None)
        sizes |= {} if job.weights is None else job.weights.largest()
        return {name: size for name, size in sizes.items() if name in self._floats and self._vars[name].persistable}

    def _stored_positions(self, job: Job, half: DType, sizes: dict[str, float]) -> set[str]:
        """The saved tensors of whole numbers that rounding would change, such as the anchors that a fold computed."""
        large = {name for name, size in sizes.items() if size > self._format.whole}
        if not large or job.weights is None:
            return set()
        from ...ir.numbers import rounded  # numpy is slow to import, and most rewrites read no values

        return {
            name
            for name, tensor in job.weights.tensors().items()
            if name in large and all((piece == piece.round()).all() for piece in tensor.pieces())
            if name not in self.huge and any((rounded(piece, half) != piece).any() for piece in tensor.pieces())
        }

    def is_fixed(self, op: Op) -> bool:
        """Whether the op computes from integers, shapes and constants alone."""
        if table.is_gradient(op.type) or table.row(op.type).is_random or table.has(op, Trait.INPUT):
            return False
        return all(name in self._fixed or name not in self._floats for name in table.operands_read(op))

    def misfit(self, op: Op) -> float | None:
        """The largest constant of the op that the half type would turn into infinity, or lose."""
        least, most, _ = self._format
        sizes = [size for size in _constant_sizes(op) if 0 < size < least or size > most]
        return max(sizes) if sizes else None

    def follow(self, op: Op, *, passes_on: bool) -> None:
        """Step over an op that stays fp32. With `passes_on`, its results are about as large as its operands."""
        results = [name for name in op.writes if name in self._floats]
        if not results:
            return
        bounded, misfit = table.has(op, Trait.BOUNDED), self.misfit(op)
        huge = misfit is not None and misfit > 1 and not table.has(op, Trait.CLAMPS)
        huge = huge or (passes_on and not bounded and not self.huge.isdisjoint(op.reads))
        moves = table.has(op, Trait.REARRANGES) or table.has(op, Trait.JOINS)
        delicate = moves and not self.delicate.isdisjoint(table.operands_read(op))
        if self.is_fixed(op):
            size = _size(op, self._fixed) if (passes_on and not bounded) or table.has(op, Trait.CONSTANT) else 1.0
            self._fixed.update(dict.fromkeys(results, size))
            huge = huge or (passes_on and size > self._format.most)
            delicate = not bounded and self._gives_positions(op, size)
        modest = bounded or (self.unsure.isdisjoint(op.reads) if passes_on else table.has(op, Trait.CONSTANT))
        if huge:
            self.huge.update(results)
        if delicate:
            self.delicate.update(results)
        if huge or delicate or misfit is not None or not modest:
            self.unsure.update(results)

    def forget(self, names: Iterable[str]) -> None:
        """These are about to be written by an op that reads weights or the batch."""
        for name in names:
            self._fixed.pop(name, None)

    def _gives_positions(self, op: Op, size: float) -> bool:
        """Whether the results are, or follow from, whole numbers of which neighbours may round to one value."""
        if table.has(op, Trait.CASTS) and any(
            n in self._vars and self._vars[n].dtype in LONG_INTEGERS for n in op.reads
        ):
            return True
        if table.has(op, Trait.CONSTANT):
            return size > self._format.whole and len(set(_constant_sizes(op))) > 2
        return table.has(op, Trait.COUNTS) or not self.delicate.isdisjoint(table.operands_read(op))


def _constant_sizes(op: Op) -> list[float]:
    """An infinite constant is the same in every format."""
    return [abs(constant) for constant in table.constants(op) if math.isfinite(constant)]


def _size(op: Op, sizes: dict[str, float]) -> float:
    """An estimate of the op's largest result. An operand of which nothing is known counts as 1."""
    operands = [sizes.get(name, 1.0) for name in table.operands_read(op)]
    constants = [] if table.has(op, Trait.CLAMPS) else _constant_sizes(op)
    if table.has(op, Trait.MULTIPLIES):
        return math.prod(operands)
    if table.has(op, Trait.SCALES):
        return math.prod(operands) * max(constants, default=1.0)
    return max(operands + constants, default=0.0)
