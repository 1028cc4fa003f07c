"""Each stage's update. Tied gradients are added up first, and the norm and the overflow flag cross all stages."""

from collections.abc import Iterable

from ... import ops as table
from ...analysis.liveness import with_inner_ops
from ...analysis.randomness import draws_anew, may_draw
from ...analysis.step import LOSS_SCALING
from ...errors import MeshpassError
from ...ir import Layout, Mesh, Op, RankMask, Role, VarKind, build
from ...ir.edit import ProgramEdit
from ...ir.schedule import PIPELINE_AXIS
from ...ir.variable import Identity
from ...ops import Trait
from ..reshard import SENT_DTYPES, Resharder
from ..update_ops import adds_up, on_placeholder, restricted, with_addends
from .placement import StagePlacement, StageSet

ROLE = Role.OPTIMIZE


class StageUpdates:
    def __init__(self, edit: ProgramEdit, mesh: Mesh, placement: StagePlacement) -> None:
        self.edit, self.placement, self.step = edit, placement, placement.step
        self.group, self.resharder = mesh.group(PIPELINE_AXIS), Resharder(edit, mesh, ROLE)
        self.ops: list[list[Op]] = [[] for _ in range(placement.count)]
        self.zeros: list[list[Op]] = [[] for _ in range(placement.count)]  # these end the backward range
        self._backward, self._summed = set(placement.parts.backward), set[str]()
        for op in placement.parts.update:
            inputs, stages = placement.inputs_at[op], placement.runs[op]
            for name, holders in inputs.items():
                self._add_tied(op, name, holders)
            lacking = [name for name, holders in inputs.items() if not holders >= stages]
            if lacking and op.type in LOSS_SCALING:
                self._on_own_gradients(op, inputs)
            elif lacking and adds_up(self.step, op) and stages == placement.every:
                self._add_up(op, inputs, lacking)
            elif len(stages) > 1 and not op.reads and draws_anew(op):
                self._draw_once(op, stages)
            else:
                renames = {name: copy for name in lacking if (copy := self._spread(op, name, inputs[name])) != name}
                reading = edit.explained(op.renamed(renames, {}), "reads another stage's value") if renames else op
                for stage in stages:
                    self.ops[stage].append(reading)
                self._agree_on_draws(op, stages)

    def _insert(self, stages: Iterable[int], ops: list[Op], reason: str, anchor: Op) -> None:
        for stage in stages:
            self.ops[stage] += self.edit.signed(ops, reason, anchor.place)

    def _draw_once(self, op: Op, stages: StageSet) -> None:
        """The first stage draws the numbers, and sends them to the others."""
        first, owner = frozenset([min(stages)]), RankMask(self.group.of_positions(stages), 0)
        self.ops[min(stages)].append(op)
        for name in op.writes:
            send, receive = self.resharder.hand_over(self.edit.vars[name], owner, {})
            self._insert(first, send, "other stages need these random numbers", op)
            self._insert(stages - first, receive, f"receive from stage {min(stages)}", op)

    def _agree_on_draws(self, op: Op, stages: StageSet) -> None:
        """Stages that each drew their own numbers would move their copies of a weight apart."""
        inner = with_inner_ops(self.edit.program, [op])
        if len(stages) == 1 or not any(draws_anew(each) or may_draw(each) for each in inner):
            return
        for var in (self.edit.vars[name] for name in dict.fromkeys(op.writes) if name in self.edit.vars):
            if not (var.persistable or self.step.flow.readers(var.name)):
                continue
            if op.blocks or var.kind != VarKind.DENSE or var.dtype not in SENT_DTYPES:
                raise MeshpassError(
                    f"{op} may draw random numbers on several stages, which cannot share {var.name}. "
                    "Draw them in an op of their own, outside any sub-block"
                )
            reason = f"stages must agree, and {op.type} may draw random numbers"
            self._insert(stages, self.resharder.from_first([var.name], [self.group.of_positions(stages)]), reason, op)

    def _add_tied(self, reader: Op, name: str, holders: StageSet) -> None:
        """The stages that keep a weight each have a summand of its gradient, if only one of zeros."""
        writer = self.step.flow.producer(name, reader)
        if len(holders) == 1 or writer not in self._backward or writer is None or name in self._summed:
            return
        self._summed.add(name)
        var = self.edit.vars[name]
        for stage in holders - self.placement.runs[writer]:
            zeros = self.edit.temporary(f"{name}.zeros", var) if var.persistable else var
            ops = [build.fill(zeros, 0.0, Role.BACKWARD)]
            ops += [build.add(name, zeros.name, name, Role.BACKWARD)] if var.persistable else []
            self.zeros[stage] += self.edit.signed(ops, "this stage adds nothing to the gradient")
        total = self.resharder.all_reduce(name, [self.group.of_positions(holders)])
        self._insert(holders, total, "add up the gradient of a weight that several stages keep", reader)

    def _spread(self, reader: Op, name: str, holders: StageSet) -> str:
        """Give a value to every stage. Returns the name under which they find it."""
        var, first = self.edit.vars[name], frozenset([min(holders)])
        if name in reader.writes and var.persistable:
            raise MeshpassError(f"{reader} writes state that different stages keep. Give each stage state of its own")
        copy = var if name in reader.writes else self.edit.temporary(f"{name}.copy", var)
        send, receive = self.resharder.hand_over(copy, RankMask(self.group, min(holders)), {})
        send = send if copy is var else [build.assign(name, copy.name, ROLE), *send]
        self._insert(first, send, "other stages need this value", reader)
        self._insert(self.placement.every - first, receive, f"receive from stage {min(holders)}", reader)
        return copy.name

    def _add_up(self, op: Op, inputs: dict[str, StageSet], apart: list[str]) -> None:
        """What several stages have counts once, on the first of them."""
        like = self.edit.vars[apart[0]]
        total = self.edit.temporary(f"{op.writes[0]}.stages", like, identity=Identity(), layout=Layout())
        for stage in self.placement.every:
            own = [name for name in op.reads if name in apart and min(inputs[name]) == stage]
            add = build.add_n(own, total.name, ROLE) if own else build.fill(total, 0.0, ROLE)
            self._insert([stage], [add], "this stage's partial sum", op)
        across = self.resharder.all_reduce(total.name, [self.group])
        self._insert(self.placement.every, across, f"sum over {self.group.name}", op)
        addends = [total.name, *(name for name in op.reads if name not in apart)]
        adding, result = with_addends(op, self.edit.vars[op.writes[0]], addends)
        self.edit.declare(result)
        for ops in self.ops:
            ops.append(self.edit.explained(adding, "takes the sum over all stages"))

    def _on_own_gradients(self, op: Op, inputs: dict[str, StageSet]) -> None:
        names, flag = op.inputs["X"], op.output("FoundInfinite")
        if names != op.outputs["Out"]:
            raise MeshpassError(f"{op} does not work in place. Start from the fp32 program, and use the amp pass")
        for stage in self.placement.every:
            if own := [name for name in names if stage in inputs.get(name, {stage})]:
                self.ops[stage].append(self.edit.explained(restricted(op, own), "works on this stage's gradients"))
            else:
                self._insert([stage], on_placeholder(self.edit, op, "no_gradient"), "this stage has no gradient", op)
        if flag is not None and table.has(op, Trait.UNSCALES):
            ops = self.resharder.on_any_rank(self.edit.vars[flag], [self.group], f"{flag}.stages")
            self._insert(self.placement.every, ops, "every stage skips the update if one overflows", op)
