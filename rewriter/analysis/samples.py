"""How each value on the way to the loss, or to state, depends on the batch."""

from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import suppress
from copy import copy

from .. import ops as table
from ..ir import Op, Program, Var
from ..ir.program import once_per_program
from ..ops import Trait
from .batch_facts import Fact, MaskedOrder, Mixed, MixesSamplesError, Pool, Pooled, Rows
from .batch_rules import Facts, OpRules
from .dataflow import ORDERING
from .interface import needed_inputs
from .liveness import live_ops
from .step import step_of

_COMPARED_DEPTH = 8  # ops. Values that differ only further back count as different
_BOOKKEEPING = ("op_", "meshpass.")  # attributes that begin so do not affect a result


def batched_feeds(program: Program) -> set[str]:
    """The feeds with a row for each sample. Beside one whose first size is open, any other is a setting."""
    first = {var.name: var.shape[0] for var in needed_inputs(program) if var.shape}
    counts = Counter(first.values())
    size = -1 if -1 in counts else max(counts, key=lambda size: (counts[size], size), default=None)
    return {name for name in first if first[name] == size}


class Samples:
    """One walk through the forward pass. Facts are kept by serial name, so copies that passes made need no rules."""

    def __init__(self, program: Program) -> None:
        self.step, self.vars = step_of(program), program.declared()
        self._blocks = program.blocks
        self.facts: Facts = {}
        self.ops: list[Op] = []  # those that the loss or some state depends on
        self.head: list[Op] = []  # those of them that read or make a reduction over the batch
        self.mixing: dict[Op, str] = {}  # the first op that mixes samples, and how
        self.masks: dict[Hashable, str] = {}  # for each selection, its mask
        self._makers: dict[str, Op] = {}
        self._opened: set[str] = set()

        feeds = batched_feeds(program)
        self.size = next((self.vars[name].shape[0] for name in feeds), -1)  # of a share, where the file fixes it
        for var in needed_inputs(program):
            if var.name in feeds:
                self.record(var.name, Rows(0))
            elif -1 in var.shape:
                self.facts[var.name] = Mixed(var.name)
        self.walk(self._relevant(program))

    def continued(self) -> "Samples":
        """A copy that knows the same facts, and lists only the ops that it walks from now on."""
        other = copy(self)
        other.vars, other.facts, other.masks = dict(self.vars), dict(self.facts), dict(self.masks)
        other._makers, other._opened = dict(self._makers), set(self._opened)
        other.ops, other.head, other.mixing = [], [], {}
        return other

    def serial(self, name: str) -> str:
        var = self.vars.get(name)
        return (var and var.identity.stands_for) or name

    def fact(self, name: str) -> Fact | None:
        return self.facts.get(self.serial(name))

    def alike(self, name: str, depth: int = _COMPARED_DEPTH) -> Hashable:
        """Equal for two variables only if their values are. For a constant, that is its value."""
        op = self._makers.get(name := self.serial(name))
        if op is None or not depth or table.row(op.type).effect is not table.Effect.PURE:
            return name, op
        if table.has(op, Trait.FILLS) and not op.reads:
            return float(op.attr("str_value") or op.attr("value", 0))
        settings = tuple(sorted((n, repr(a.value)) for n, a in op.attrs.items() if not n.startswith(_BOOKKEEPING)))
        operands = tuple((slot, self.alike(read, depth - 1)) for slot in sorted(op.inputs) for read in op.inputs[slot])
        return op.type, list(map(self.serial, op.writes)).index(name), settings, operands

    def _relevant(self, program: Program) -> list[Op]:
        """A loss may hold gradients, as a gradient penalty does. Those ops come before the backward pass proper."""
        step, flow = self.step, self.step.flow
        start = flow.position[step.seeds[0]] if step.seeds else 0
        early = {op for op in step.backward if flow.position[op] < start}
        ops = sorted(early.union(step.forward), key=flow.position.__getitem__) if early else step.forward
        state = [name for op in ops for name in flow.writes[op] if name in self.vars and self.vars[name].persistable]
        live = live_ops(program, ops, [step.loss or "", *state])
        return [op for op in ops if op in live and not table.has(op, Trait.FETCH)]

    def walk(self, ops: Iterable[Op], nested: bool = False) -> None:
        for op in ops:
            if op.type in ORDERING or not op.writes or table.has(op, Trait.INPUT):
                continue
            if self._is_copy(op):
                for name in op.writes:  # the fact is known already, but the copy may declare a batch of one too
                    self.record(name, self.fact(name))
                continue
            self.ops.append(op)
            given = {name: fact for name in op.reads if (fact := self.fact(name)) is not None}
            try:
                results = self._results(op, given)
                self._place_in_head(op, results, nested)
            except MixesSamplesError as error:
                self.mixing = self.mixing or {op: str(error)}
                results = self._guess(op, given)
            for name in op.writes:
                # A block may not run, so what it overwrites with a constant may still hold samples.
                if name in results or not (nested or op.blocks):
                    self.record(name, results.get(name))
                self._makers[self.serial(name)] = op

    def _is_copy(self, op: Op) -> bool:
        return op.origin is not None and set(map(self.serial, op.reads)).issuperset(map(self.serial, op.writes))

    def _results(self, op: Op, given: Facts) -> Facts:
        if table.has(op, Trait.INLINE_BLOCK):
            for _ in range(2 if table.has(op, Trait.LOOP) else 1):  # a loop reads what its last round wrote
                if any(map(self.fact, op.inputs.get("Cond") or op.inputs.get("Condition", ()))):
                    raise MixesSamplesError("runs its block on a condition that depends on the batch")
                self.walk(self._blocks[op.blocks[0]].ops, nested=True)
            return {}
        if not given:
            return self._fixed_draw(op)
        if not (table.is_known(op.type) or table.keeps_samples_apart(op)) or op.blocks:
            raise MixesSamplesError("is not in meshpass's op table, and may mix the samples of the batch")
        if mixed := [fact.source for fact in given.values() if isinstance(fact, Mixed)]:
            raise MixesSamplesError(f"reads {mixed[0]}, which may hold the batch in another dimension than the first")
        if table.has(op, Trait.SELECTS):
            if len(set(given.values())) > 1 or op.input("Mask") in given:
                raise MixesSamplesError("joins branches that treat the batch in different ways")
            return dict.fromkeys(op.writes, next(iter(given.values())))
        if not self._opened.isdisjoint(op.reads):
            self._open_results(op)
        try:
            results = OpRules(op, given, self.vars, self.alike, self.size > 0).results()
        except (LookupError, TypeError, ZeroDivisionError):
            raise MixesSamplesError("has operands that do not fit it") from None
        slot, rows = table.mask_slot(op), results.get(op.writes[0])
        if slot and isinstance(rows, Rows) and isinstance(rows.order, MaskedOrder):
            self.masks.setdefault(rows.order, op.inputs[slot][0])
        return results

    def _fixed_draw(self, op: Op) -> Facts:
        """Where the file fixes the batch size, a draw of that many rows is taken to have one for each sample."""
        if self.size < 0 or not table.row(op.type).is_random:
            return {}
        return {name: Rows(0, None) for name in op.writes if self.vars[name].shape[:1] == (self.size,)}

    def _place_in_head(self, op: Op, results: Facts, nested: bool) -> None:
        fact = next(iter(results.values()), None)
        if not (fact.divided_by is op if isinstance(fact, Rows) else isinstance(fact, Pool | Pooled)):
            return
        if nested or any(self.serial(name) in self._makers for name in results):
            raise MixesSamplesError("pools the batch in a sub-block, or into a variable that other ops write too")
        self.head.append(op)

    def _guess(self, op: Op, given: Facts) -> Facts:
        """Past an op that mixes samples, rows are taken to stay put, so that a masked mean is still found."""
        name, rows = next(((name, fact) for name, fact in given.items() if isinstance(fact, Rows)), ("", None))
        results: Facts = dict.fromkeys(op.writes, Mixed(str(op)))
        if rows is not None and name in self.vars:
            kept = self.vars[name].shape[: rows.dim + 1]
            fitting = (n for n in op.writes if n in self.vars and self.vars[n].shape[: rows.dim + 1] == kept)
            results |= dict.fromkeys(fitting, Rows(rows.dim, rows.order, rows.outer, rows.each))
        return results

    def record(self, name: str, fact: Fact | None) -> None:
        if fact is None:
            self.facts.pop(self.serial(name), None)
            return
        self.facts[self.serial(name)] = fact
        if isinstance(fact, Rows) and self.vars[name].shape[fact.dim : fact.dim + 1] == (1,):
            self._open(self.vars[name], fact.dim)

    def _open(self, var: Var, dim: int) -> None:
        """A dimension of size 1 has no factor. Paddle declares some batches so, and others do hold one sample."""
        self.vars[var.name] = var.replace(shape=(*var.shape[:dim], -1, *var.shape[dim + 1 :]))
        self._opened.add(var.name)

    def _open_results(self, op: Op) -> None:
        with suppress(ValueError):
            for slot, shapes in (table.output_shapes(op, self.vars) or {}).items():
                for name, shape in zip(op.outputs[slot], shapes):
                    for dim, (declared, size) in enumerate(zip(self.vars[name].shape, shape)):
                        if declared == 1 and size < 0:
                            self._open(self.vars[name], dim)


samples_of = once_per_program(Samples)
