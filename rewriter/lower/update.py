"""The update, when ranks hold different pieces or own different parameters.

The global norm and the overflow flag follow one rule: reduce over the spans on which the terms differ, count
replicas once, and use the identity where a rank has no term.
"""

from collections import defaultdict
from collections.abc import Iterable

from meshpass import ops as table
from meshpass.analysis.phases import Phase
from meshpass.analysis.step import UNSCALE, Step
from meshpass.errors import MeshpassError
from meshpass.ir import DType, Guard, Op, Role, Span, Var, build
from meshpass.ir.edit import ProgramEdit
from meshpass.ir.mesh import BATCH_AXIS
from meshpass.lower.owners import Owners

ROLE = Role.OPTIMIZE
Spans = frozenset[Span]
_NONE: Spans = frozenset()


class Update:
    """One walk through the update, which tracks where each value is."""

    def __init__(
        self, edit: ProgramEdit, step: Step, pieces: dict[str, Spans], owners: Owners | None, blame: dict[Span, str]
    ) -> None:
        self.edit, self.step, self.blame = edit, step, blame
        self.pieces = dict(pieces)  # tensors of which each rank of these spans holds a piece
        self.terms: dict[str, Spans] = {}  # values that are still to be summed over these spans
        self.owner = dict(owners.updates) if owners else {}  # values that only one position of a span holds
        self.owned_state = {name for name in self.owner if step.vars[name].persistable}
        self.holders = owners.holders if owners else {}
        self.everywhere = set(owners.shared if owners else ())  # owned, but every rank has room for them
        self.lent = set(owners.lent if owners else ())  # `parameters.py` sends these to each reader
        last = owners.shared_after(step) if owners else None
        self.shared_at = -1 if last is None else step.flow.position[last]

    def place(self) -> None:
        for op in self.step.flow.ops:
            if self.step.phase[op] is Phase.UPDATE:
                self._place(op)
            else:
                self._serve(op)

    def _place(self, op: Op) -> None:
        reads = self.step.flow.reads[op]
        owners = {self.owner[name] for name in reads if name in self.owner}
        has_terms = not self.terms.keys().isdisjoint(reads)
        if op.type == UNSCALE:
            self._share_flag(op)
        elif (has_terms or len(owners) > 1) and self._adds_up(op):
            self._add_up(op)
        else:
            self._finish_terms(op, reads)
            guard = self._guard(op, owners)
            self._follow_pieces(op, guard)
            for name in self.step.flow.writes[op]:
                if guard is None:
                    self.owner.pop(name, None)
                else:
                    self.owner[name] = guard

    def _serve(self, op: Op) -> None:
        """An op outside the update runs on every rank, so it needs the whole of what it reads from the update."""
        flow = self.step.flow
        if self.terms:
            self._finish_terms(op, flow.reads[op])
        for name in dict.fromkeys(filter(self.owner.__contains__, flow.reads[op])):
            handed_out = name in self.lent or (name in self.everywhere and flow.position[op] > self.shared_at)
            if not handed_out:
                writer = flow.producer(name, op)
                if name in self.holders or (writer is not None and self.step.phase[writer] is Phase.UPDATE):
                    self._send(name, op)

    def _insert(self, anchor: Op, ops: list[Op], span: Span, reason: str, *, after: bool = False) -> None:
        self.edit.pass_name = self.blame[span]
        (self.edit.after if after else self.edit.before)(anchor, ops, reason)

    def _guard(self, op: Op, owners: set[Guard]) -> Guard | None:
        """Choose the ranks that run the op, and send them what they lack."""
        flow, variables = self.step.flow, self.step.vars
        state = [name for name in flow.writes[op] if name in variables and variables[name].persistable]
        holders = {self.owner.get(name) if name in self.owned_state else None for name in state}
        if op in self.step.clears:
            holders = {None}
        if len(holders) > 1:
            raise MeshpassError(f"{op} writes state that different ranks own. Give each parameter state of its own")
        guard = holders.pop() if holders else next(iter(owners)) if len(owners) == 1 else None
        for name in dict.fromkeys(flow.reads[op]):
            if self.owner.get(name, guard) != guard:
                self._send(name, op)
        if guard is not None:
            self.edit.place(op, guard=guard)
        return guard

    def _send(self, name: str, reader: Op) -> None:
        var, owner = self.step.vars[name], self.owner[name]
        if (var.persistable and name not in self.everywhere) or min(var.shape, default=0) < 0:
            way_out = "stage 2" if name in self.lent else "data-parallel"
            raise MeshpassError(f"{reader} needs {name} on ranks that do not own it. Use {way_out} instead")
        room = []
        if not var.persistable:
            room = build.guarded([build.empty(var, ROLE)], self.owner.pop(name)._replace(others=True))
        self._insert(reader, [*room, build.broadcast(name, owner, ROLE)], owner.span, "other ranks need this value")

    def _follow_pieces(self, op: Op, guard: Guard | None) -> None:
        spans = _union(self.pieces.get(name, _NONE) for name in self.step.flow.reads[op]) if self.pieces else _NONE
        if not spans:
            return
        if op.type == "clip_by_norm":
            self._clip_by_whole_norm(op, spans, guard)
        factors = table.factors(op, self.edit.vars)
        # Mappings say by themselves what is split along their axes. Only a replica's own pieces must be followed.
        local = frozenset(span for span in spans if span.name == BATCH_AXIS)
        for slot, names in op.outputs.items():
            for name in names:
                var, known = self.step.vars[name], self.pieces.get(name, _NONE)
                if factors is not None and slot in factors.summed and var.elements() == 1 and not known:
                    self.terms[name] = spans
                elif var.persistable and not local <= known:
                    raise MeshpassError(
                        f"{op} would give each replica another {name}, because it reads a parameter that is skipped. "
                        "Take that parameter out of skip"
                    )
                elif local:
                    self.pieces[name] = known | local

    def _clip_by_whole_norm(self, op: Op, spans: Spans, guard: Guard | None) -> None:
        """Paddle's op would take the norm of this rank's piece."""
        (source,), (target,) = op.inputs["X"], op.outputs["Out"]
        like = Var("", self.step.vars[source].dtype, (1,))
        self.edit.pass_name = self.blame[min(spans)]
        square, norm, limit, larger, factor = (
            self.edit.temporary(f"{target}.{part}", like) for part in ("square", "norm", "limit", "larger", "factor")
        )
        ops = [
            build.unary("squared_l2_norm", source, square.name, ROLE),
            *(build.all_reduce(square.name, square.name, span, ROLE) for span in sorted(spans)),
            build.unary("sqrt", square.name, norm.name, ROLE),
            build.fill(limit, op.attr("max_norm"), ROLE),
            build.binary("elementwise_max", limit.name, norm.name, larger.name, ROLE),
            build.binary("elementwise_div", limit.name, larger.name, factor.name, ROLE),
            build.binary("elementwise_mul", source, factor.name, target, ROLE),
        ]
        self.edit.before(op, build.guarded(ops, guard), "clip by the norm of the whole tensor")
        self.edit.remove(op, "it would take the norm of one piece")

    def _finish_terms(self, reader: Op, names: Iterable[str]) -> None:
        for name in filter(self.terms.__contains__, names):
            for span in sorted(self.terms.pop(name, _NONE)):
                total = build.guarded([build.all_reduce(name, name, span, ROLE)], self.owner.get(name))
                self._insert(reader, total, span, f"sum the pieces over {span.name}")

    def _adds_up(self, op: Op) -> bool:
        """Whether only the sum of the op's inputs matters. Paddle's versions spell that in three ways."""
        if any(self.step.vars[name].elements() != 1 for name in op.reads) or op.reads != op.inputs.get("X"):
            return False
        if op.type in ("stack", "concat") and min(self.step.vars[op.writes[0]].shape, default=-1) > 0:
            readers = self.step.flow.readers(op.writes[0])
            return all(r.type == "reduce_sum" and self.step.vars[r.writes[0]].elements() == 1 for r in readers)
        return op.type == "sum"

    def _add_up(self, op: Op) -> None:
        whole: list[str] = []
        groups: defaultdict[tuple[Spans, Span | None], list[str]] = defaultdict(list)
        for name in op.reads:
            spans, owner = self.terms.get(name, _NONE), self.owner.get(name)
            (groups[spans, owner.span if owner else None] if spans or owner else whole).append(name)
        totals = [self._total(op, names, spans, owners) for (spans, owners), names in groups.items()]
        self.edit.change(op, op.replace(inputs={**op.inputs, "X": (*totals, *whole)}), "adds the totals of all ranks")
        if op.type != "sum":
            result = self.step.vars[op.writes[0]]
            shape = tuple(len(totals + whole) if size == len(op.reads) else size for size in result.shape)
            self.edit.declare(result.replace(shape=shape))
        for name in op.writes:
            self.owner.pop(name, None)
            self.terms.pop(name, None)

    def _total(self, anchor: Op, names: list[str], spans: Spans, owners: Span | None) -> str:
        crossed = sorted(spans) + ([owners] if owners else [])
        self.edit.pass_name = self.blame[crossed[-1]]
        total = self.edit.temporary(f"{anchor.writes[0]}.total", self.step.vars[names[0]])
        for guard, own in self._by_owner(names, owners).items():
            add = build.unary("sum", own, total.name, ROLE) if own else build.fill(total, 0.0, ROLE)
            self.edit.before(
                anchor, build.guarded([add], guard), "this rank's terms" if own else "this rank has no term"
            )
        for span in crossed:
            self._insert(anchor, [build.all_reduce(total.name, total.name, span, ROLE)], span, f"sum over {span.name}")
        return total.name

    def _by_owner(self, names: Iterable[str], owners: Span | None) -> dict[Guard | None, list[str]]:
        """The names that each position holds. Those that no one owns go to all."""
        if owners is None:
            return {None: list(names)}
        found: dict[Guard | None, list[str]] = {Guard(owners, position): [] for position in range(owners.size)}
        for name in names:
            for guard in [self.owner[name]] if name in self.owner else found:
                found[guard].append(name)
        return found

    def _share_flag(self, op: Op) -> None:
        names, (flag,) = op.inputs["X"], op.outputs["FoundInfinite"]
        owners = next((self.owner[name].span for name in names if name in self.owner), None)
        crossed = sorted(_union(self.pieces.get(name, _NONE) for name in names)) + ([owners] if owners else [])
        if not crossed:
            return
        if names != op.outputs["Out"]:
            raise MeshpassError(f"{op} does not unscale in place. Start from the fp32 program, and use the amp pass")
        self.edit.pass_name = self.blame[crossed[-1]]
        found = self.step.vars[flag]
        for guard, own in self._by_owner(names, owners).items() if owners else ():
            check = op.replace(inputs={**op.inputs, "X": tuple(own)}, outputs={**op.outputs, "Out": tuple(own)})
            ops = build.guarded([check if own else build.fill(found, 0, ROLE)], guard)
            self.edit.before(op, ops, "check this rank's gradients" if own else "this rank has no gradient to check")
            self.edit.remove(op, "each rank checks the gradients that it owns")
        number = self.edit.temporary(f"{flag}.int32", found, dtype=DType.INT32)
        largest = [build.all_reduce(number.name, number.name, span, ROLE, build.MAX) for span in crossed]
        ops = [build.cast(found, number, ROLE), *largest, build.cast(number, found, ROLE)]
        self.edit.after(op, ops, "every rank skips the update if one overflows")


def _union(groups: Iterable[Spans]) -> Spans:
    return _NONE.union(*groups)
