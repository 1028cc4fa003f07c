"""The batch facts of one op's results, from those of its operands."""

from collections.abc import Callable, Hashable, Mapping

from .. import ops as table
from ..ir import Op, Var
from ..ops import BatchUse, Trait
from ..ops.sizes import product
from .batch_facts import SAMPLES, BatchSizes, Fact, MaskedOrder, MixesSamplesError, Pool, Pooled, RowNumbers, Rows

Facts = dict[str, Fact]
_ACROSS = "works across the samples of the batch"
_POSITIONS = "uses the positions of samples, which are others in the whole batch"


class OpRules:
    """`given` has the facts of the operands that depend on the batch. `alike` tells which values are computed alike."""

    def __init__(
        self, op: Op, given: Facts, variables: Mapping[str, Var], alike: Callable[[str], Hashable], fixed: bool
    ) -> None:
        self.op, self.given, self.vars, self.alike, self.fixed = op, given, variables, alike, fixed
        self.rows = {name: fact for name, fact in given.items() if isinstance(fact, Rows)}
        self.use = table.batch_use(op)

    def results(self) -> Facts:
        """Raises MixesSamplesError where no rule shows that the samples stay apart."""
        op, use = self.op, self.use
        if use in (BatchUse.SHAPE, BatchUse.ELEMENT_COUNT):
            return self._measure()
        sized = use in (BatchUse.FILLS_SHAPE, BatchUse.TILES) or table.has(op, Trait.RESHAPES)
        is_plain = all(isinstance(fact, Rows | BatchSizes) for fact in self.given.values())
        if sized and is_plain and not isinstance(self._fact("X"), BatchSizes):
            return self._all(self._reshape() if table.has(op, Trait.RESHAPES) else self._fill())
        if not self.rows:
            return self._of_sizes() if is_plain else self._all(Pooled(op))
        if len(self.rows) < len(self.given):
            return self._divide()
        if slot := table.mask_slot(op):
            return self._select(slot)
        if use in (BatchUse.PICKS_ALONG_AXIS, BatchUse.PICKS_BY_POSITION) and (picked := self._pick()):
            return self._all(picked)
        return self._by_factors()

    def _all(self, fact: Fact | None) -> Facts:
        return {} if fact is None else dict.fromkeys(table.values_written(self.op), fact)

    def _fact(self, slot: str) -> Fact | None:
        return self.given.get(self.op.input(slot) or "")

    def _shape(self, slot: str) -> tuple[int, ...]:
        return self.vars[self.op.input(slot) or self.op.output(slot) or ""].shape

    def _measure(self) -> Facts:
        if not self.rows:
            return {}
        ((name, rows),) = self.rows.items()
        rows = rows._replace(numbers=None, divided_by=None)
        if self.use is BatchUse.ELEMENT_COUNT:
            return self._all(BatchSizes((rows._replace(each=None),)))
        return self._all(
            BatchSizes(tuple(rows if dim == rows.dim else None for dim in range(len(self.vars[name].shape))))
        )

    def _entries(self, names: tuple[str, ...]) -> list[Rows | None]:
        """The sizes that these variables hold, one after another."""
        entries: list[Rows | None] = []
        for name in names:
            fact = self.given.get(name)
            if isinstance(fact, Rows):
                raise MixesSamplesError("takes a size from the samples of the batch")
            entries += fact.entries if isinstance(fact, BatchSizes) else [None] * self.vars[name].elements()
        return entries

    def _of_sizes(self) -> Facts:
        """Arithmetic that keeps sizes proportional to the batch. Any other counts as a reduction over the batch."""
        op, entries = self.op, self._entries(tuple(filter(self.given.__contains__, self.op.reads)))
        batched = list(filter(None, entries))
        if table.has(op, Trait.JOINS):
            entries = self._entries(op.inputs["X"])
        elif table.has(op, Trait.SPLICES):
            starts, ends = op.attr("starts", ()), op.attr("ends", ())
            if len(op.reads) != 1 or len(starts) != 1 or op.attr("strides", (1,)) != (1,):
                return self._all(Pooled(op))
            entries = entries[starts[0] : ends[0]]
        elif self.use is BatchUse.RANGE:
            return self._all(self._count_up())
        elif not table.has(op, Trait.REARRANGES) or table.truncates(op):
            scales = table.has(op, Trait.SCALES) and not op.attr("bias")
            multiplies = scales or table.has(op, Trait.MULTIPLIES) or self.use is BatchUse.PRODUCT
            if not multiplies or len(batched) != 1 or self.vars[op.writes[0]].elements() != 1:
                return self._all(Pooled(op))
            entries = [batched[0]._replace(each=None)]
        return self._all(BatchSizes(tuple(entries)) if any(entries) else None)

    def _count_up(self) -> Fact:
        end = self._fact("End")
        bounds = [self.alike(self.op.input(slot) or "") for slot in ("Start", "Step")]
        if not isinstance(end, BatchSizes) or end.entries[0] is None or bounds != [0, 1]:
            return Pooled(self.op)
        return end.entries[0]._replace(dim=0, numbers=RowNumbers(end.entries[0]))

    def _target(self) -> tuple[int, Rows] | None:
        """The dimension of the result that a tensor gives the batch's size, and the rows that this size counts."""
        rank = len(self._shape("Out"))
        for slot, names in self.op.inputs.items():
            if slot != "X" and not self.given.keys().isdisjoint(names):
                entries = self._entries(names)
                batched = [(rank - len(entries) + index, rows) for index, rows in enumerate(entries) if rows]
                if len(batched) != 1 or slot in table.ANY_DTYPE:
                    raise MixesSamplesError("makes a tensor that grows faster than the batch")
                return batched[0]
        return None

    def _fill(self) -> Rows:
        source, target = self._fact("X"), self._target()
        if not isinstance(source, Rows):
            assert target is not None
            dim, rows = target
            return Rows(dim, rows.order if isinstance(rows.order, MaskedOrder) else None, each=rows.each)
        rank = len(self._shape("Out"))
        dim = source.dim + rank - len(self._shape("X"))
        if self.use is BatchUse.TILES:
            repeats = self.op.attr("repeat_times") or self.op.attr("expand_times", ())
            fits = target is None and bool(repeats) and ((1,) * rank + repeats)[dim - rank] == 1
        else:
            fits = target is None or target[0] == dim
        if not fits or (source.numbers is not None and source.numbers.column is not None):
            raise MixesSamplesError("repeats the batch")
        return source.moved(dim)

    def _reshape(self) -> Rows:
        """The samples stay apart if what lies in front of them divides evenly over the dimensions in front."""
        source, target = self._fact("X"), self._target()
        if not isinstance(source, Rows):
            raise MixesSamplesError("gives the batch's size to a tensor that does not hold the batch")
        x, out, wanted = self._shape("X"), self._shape("Out"), self.op.attr("shape", ())
        outer = product((*x[: source.dim], source.outer))
        copies = wanted[source.dim : source.dim + 1] == (0,)
        if target is not None or copies:
            dim = source.dim if target is None else target[0]
        elif self.fixed and x[source.dim] < 0 and out[: source.dim + 1] == (*x[: source.dim], 1):
            dim = source.dim  # a batch of one sample, which `Samples` has opened, keeps its place
        elif self.fixed:
            dim = next((dim for dim in range(len(out)) if product(out[:dim]) == outer and out[dim] != 1), 0)
        else:  # the size that is left to be inferred, among those that tensors give too
            dim = wanted.index(-1) if -1 in wanted else 0
        in_front = product(out[:dim])
        if copies and wanted[:dim] == (0,) * dim:
            outer, in_front = source.outer, 1
        if not out or min(outer, in_front) <= 0 or outer % in_front or not (self.fixed or self._may_grow(dim)):
            raise MixesSamplesError("spreads the samples of the batch over several dimensions")
        if source.numbers is not None and source.numbers.column is not None:
            raise MixesSamplesError(_ACROSS)
        within, now = product(x[source.dim + 1 :]), product(out[dim + 1 :])
        # Several runs of samples lie end to end, so a row that is wider than one sample's part may span two runs.
        if outer > in_front and not self.fixed and source.each and min(within, now) > 0 and source.each * within % now:
            raise MixesSamplesError("puts several samples of the batch into one row")
        each = source.each * within // now if source.each and min(within, now) > 0 and not within % now else None
        each = source.each if copies else target[1].each if target else each
        return source._replace(dim=dim, outer=outer // in_front, each=each)

    def _may_grow(self, dim: int) -> bool:
        wanted = self.op.attr("shape", ())
        return len(wanted) <= dim or wanted[dim] <= 0

    def _divide(self) -> Facts:
        rows = self._fact("X")
        if not table.has(self.op, Trait.DIVIDES) or not isinstance(rows, Rows) or rows.divided_by or rows.numbers:
            raise MixesSamplesError("combines each sample with a reduction over the batch")
        dim = rows.dim + len(self._shape("Out")) - len(self._shape("X"))
        return self._all(rows._replace(dim=dim, divided_by=self.op))

    def _select(self, slot: str) -> Facts:
        mask, values = self._fact(slot), self._fact("X")
        order = self._joined().order
        if any(rows.numbers or rows.divided_by for rows in self.rows.values()) or isinstance(order, MaskedOrder):
            raise MixesSamplesError("selects among rows that were selected or weighted before")
        if not isinstance(mask, Rows):  # every sample keeps the same entries
            assert isinstance(values, Rows)
            return self._all(Rows(0, (order, self.alike(self.op.inputs[slot][0])), each=None))
        rows = Rows(0, MaskedOrder(self.alike(self.op.inputs[slot][0])), each=None)
        if self.use is BatchUse.SELECTS_POSITIONS:
            rows = rows._replace(numbers=RowNumbers(mask, mask.dim if len(self._shape(slot)) > 1 else None))
        return self._all(rows)

    def _pick(self) -> Rows | None:
        """Rows that are picked by their numbers within the share. None for an index into another dimension."""
        source, index = self._fact("X"), self._fact("Index")
        if not isinstance(index, Rows) or index.numbers is None:
            return None
        numbered, column = index.numbers
        if self.use is BatchUse.PICKS_BY_POSITION:
            axis, dim = column or 0, index.dim
            fits = column is not None or self._shape("Index")[-1] == 1
        else:
            axis = dim = self.op.attr("axis", self.op.attr("dim", 0)) % len(self._shape("X"))
            fits = column is None and not self.op.input("Axis")
        if not (fits and isinstance(source, Rows) and source.dim == axis and not (source.numbers or source.divided_by)):
            raise MixesSamplesError(_POSITIONS)
        is_own = source.order in (None, numbered.order) and source.outer == numbered.outer
        if not is_own or (not isinstance(index.order, MaskedOrder) and not numbered.each == source.each is not None):
            raise MixesSamplesError(_ACROSS)
        return index._replace(dim=dim, numbers=None)

    def _joined(self) -> Rows:
        """The rows of all operands, which must be in one order."""
        ordered = [rows for rows in self.rows.values() if rows.order is not None] or [*self.rows.values()]
        if any((rows.order, rows.outer) != (ordered[0].order, ordered[0].outer) for rows in ordered[1:]):
            raise MixesSamplesError("pairs rows that belong to different samples")
        return ordered[0]

    def _by_factors(self) -> Facts:
        op, factors = self.op, table.sample_factors(self.op, self.vars)
        slots = {} if factors is None else factors.slots
        carried = {
            dims[self.rows[name].dim] if self.rows[name].dim < len(dims) else None
            for slot, names in op.inputs.items()
            for name, dims in zip(names, slots.get(slot) or [()] * len(names))
            if name in self.rows
        }
        if factors is None or carried == {None}:
            return self._across()
        if len(carried) > 1:
            raise MixesSamplesError("pairs each sample with the others of the batch")
        rows, results = self._passed_on(), dict[str, Fact]()
        (factor,) = carried
        if factor in factors.uneven:
            rows = rows._replace(each=None)
        for slot, names in op.outputs.items():
            for name, dims in zip(names, slots.get(slot, ())):
                if factor in dims:
                    results[name] = self._own_numbers(rows, slot, name).moved(dims.index(factor))
                elif slot in factors.summed:
                    results[name] = Pool(op, rows, summed=True)
        return results

    def _across(self) -> Facts:
        """For an op that takes the batch's dimension whole."""
        op = self.op
        if (average := table.average_of(op)) is not None:
            rows = self._passed_on()
            pools: Facts = {average.result: Pool(op, rows, summed=False, divisor=average.divisor)}
            return pools | ({average.divisor: Pool(op, rows, summed=True)} if average.divisor else {})
        parts = [self.rows[name] for name in op.reads if name in self.rows]
        if table.has(op, Trait.JOINS) and table.has(op, Trait.SPLICES) and set(op.reads) == self.rows.keys():
            is_even = not any(isinstance(rows.order, MaskedOrder) or rows.numbers or rows.divided_by for rows in parts)
            if is_even and {rows.dim for rows in parts} == {op.attr("axis", 0) % len(self._shape("X"))}:
                order = tuple((rows.order or SAMPLES, rows.outer, rows.each) for rows in parts)
                return self._all(Rows(parts[0].dim, order, each=None))
        raise MixesSamplesError(_ACROSS)

    def _passed_on(self) -> Rows:
        op, rows = self.op, self._joined()
        if not any(each.numbers or each.divided_by for each in self.rows.values()):
            return rows
        divided = [self.rows[name].divided_by for name in op.reads if name in self.rows and self.rows[name].divided_by]
        if divided and not self._keeps_divisor(divided):
            raise MixesSamplesError(f"is non-linear in what {divided[0]} divided by a reduction over the batch")
        numbered = [each.numbers for each in self.rows.values() if each.numbers]
        numbers = numbered[0] if numbered else None
        if numbers is not None:
            moves = table.has(op, Trait.REARRANGES) or not table.is_known(op.type)
            if len(numbered) > 1 or not (moves if numbers.column is None else table.has(op, Trait.CASTS)):
                raise MixesSamplesError(_POSITIONS)
        return rows._replace(numbers=numbers, divided_by=divided[0] if divided else None)

    def _keeps_divisor(self, divided: list[Op | None]) -> bool:
        op = self.op
        if table.has(op, Trait.MULTIPLIES):
            return len(divided) == 1
        if table.has(op, Trait.DIVIDES):
            return len(divided) == 1 and getattr(self._fact("X"), "divided_by", None) is not None
        is_linear = table.has(op, Trait.LINEAR) and not op.attr("bias") and not table.truncates(op)
        return is_linear and divided == [divided[0]] * len(op.reads)

    def _own_numbers(self, rows: Rows, slot: str, result: str) -> Rows:
        """Where the row numbers stand in one result of an op that has several operands."""
        op = self.op
        if rows.numbers is None or len(op.reads) == 1:
            return rows
        (index,) = (index for index, name in enumerate(op.reads) if getattr(self.given.get(name), "numbers", None))
        if not table.has(op, Trait.JOINS):  # each operand has a result of its own
            return rows if op.outputs[slot].index(result) == index else rows._replace(numbers=None)
        out = self.vars[result].shape
        if op.attr("axis", 0) % len(out) != len(out) - 1 or out[-1] != len(op.reads):
            raise MixesSamplesError(_POSITIONS)
        return rows._replace(numbers=RowNumbers(rows.numbers.of, index))
