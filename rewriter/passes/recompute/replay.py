"""Insert the replays: each just before the first backward op that needs it, and only those that one needs."""

from ... import ops as table
from ...ir import Op, Role, build
from ...ir.attrs import RECOMPUTED
from ...ir.edit import Edit
from ...ops import Trait
from .forward import Forward


class Replay:
    def __init__(self, edit: Edit, forward: Forward, dropped: set[str]) -> None:
        self.edit, self.forward, self.dropped = edit, forward, dropped
        self.vars = forward.step.vars
        self.copies: dict[str, str] = {}
        self.replayed: list[Op] = []

    def insert(self) -> Edit:
        gradients: set[str] = set()
        latest: tuple[str, ...] = ()
        for op in self.forward.step.backward:
            if not self.dropped.isdisjoint(op.reads):
                if missing := self._missing(list(table.values_read(op))):
                    self._replay(missing, op, [name for name in op.reads if name in gradients][:1] or list(latest))
                self._redirect(op)
            gradients.update(op.writes)
            latest = op.writes[:1] or latest
        return self.edit

    def _missing(self, names: list[str]) -> list[Op]:
        """The ops that must run again for these values, in their order."""
        found: set[Op] = set()
        while names:
            name = names.pop()
            if name in self.dropped and name not in self.copies and (op := self.forward.maker[name]) not in found:
                found.add(op)
                names += op.reads
        return sorted(found, key=self.forward.index.__getitem__)

    def _replay(self, ops: list[Op], reader: Op, until: list[str]) -> None:
        copies: list[Op] = []
        for op in ops:
            copies += self._copy(op)
        made: set[str] = set()
        held: list[str] = []
        for op in copies:
            if made.isdisjoint(op.reads):  # the others wait for these
                held.append(table.values_written(op)[0])
            made.update(op.writes)
        if until:
            tie = build.hold_back(held, until, Role.BACKWARD)
            self.edit.main.before(reader, [tie], "hold the replay back until the backward pass is here")
        self.edit.main.before(reader, copies, "replay, since the value was dropped")
        self.replayed += ops

    def _copy(self, op: Op) -> list[Op]:
        main = self.edit.main
        if table.has(op, Trait.TAKES_SEED):
            self._share_seed(op)
        inputs = {name: self.copies[name] for name in op.reads if name in self.copies}
        outputs = {name: main.temporary(f"{name}.replay", self.vars[name]).name for name in op.writes}
        ops = []
        for source, target in table.row(op.type).statistics.items():
            # Running statistics move once: the replay moves a copy, which is thrown away.
            for name, result in zip(op.inputs.get(source, ()), op.outputs.get(target, ())):
                inputs[name] = outputs[result]
                ops.append(build.assign(name, outputs[result], Role.BACKWARD))
        self.copies.update((name, copy) for name, copy in outputs.items() if name in self.dropped)
        ops.append(main.current(op).renamed(inputs, outputs))
        return [each.with_attrs({"op_role": Role.BACKWARD, RECOMPUTED: True}) for each in ops]

    def _share_seed(self, op: Op) -> None:
        if op.attr("is_test") or op.input("Seed") or (op.attr("fix_seed") and op.attr("seed")):
            return
        main, reason = self.edit.main, "one seed for both runs, new at each step"
        seed = main.temporary(f"{op.outputs['Out'][0]}.seed", build.SEED)
        main.before(op, [build.draw_seed(seed.name, on_cpu=True)], reason)
        main.change(op, op.replace(inputs={**op.inputs, "Seed": (seed.name,)}), reason)

    def _redirect(self, op: Op) -> None:
        unread = table.shape_only(op)
        inputs = dict(op.inputs)
        for slot, names in op.inputs.items():
            if slot != "XShape":
                inputs[slot] = tuple(
                    self._stand_in(name, op) if slot in unread and name in self.dropped else self.copies.get(name, name)
                    for name in names
                )
        if inputs != op.inputs:
            self.edit.main.change(op, op.replace(inputs=inputs), "reads no dropped value")

    def _stand_in(self, name: str, op: Op) -> str:
        """For an input that gives only its shape. Paddle keeps a freed tensor's shape, so that needs no replay."""
        gradient = op.input("Out" + table.GRAD)
        if gradient in self.vars and self.vars[gradient].dtype == self.vars[name].dtype:
            result, shapes = self.forward.step.gradient_of.get(gradient, gradient), self.forward.shapes
            alike = result in self.vars and self.vars[gradient].shape == self.vars[name].shape
            if alike and shapes.symbolic(result) == shapes.symbolic(name):
                return gradient
        return self.copies.get(name, name)
