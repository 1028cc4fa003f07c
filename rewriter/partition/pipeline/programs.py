"""Each stage's main program: its ops in ranges, and the transfers between them.

A transfer is a broadcast within the pair of neighbouring stages. That needs no op which other jobs do not use.
"""

from collections import defaultdict
from functools import cached_property

from ... import ops as table
from ...analysis.liveness import subprogram
from ...analysis.shapes import is_open
from ...analysis.sizes import Sizes
from ...errors import MeshpassError
from ...ir import Attr, Mesh, Op, Program, RankMask, Role, Var, VarKind, build, schedule
from ...ir.attrs import EXPECTED_SHAPES, make_attr
from ...ir.edit import ProgramEdit
from ...ir.schedule import BACKWARD, FORWARD, PIPELINE_AXIS, RANGES, UPDATE
from ...ops import Trait
from ..reshard import Resharder
from .cuts import can_send
from .placement import StagePlacement
from .update import StageUpdates


class StagePrograms:
    def __init__(self, edit: ProgramEdit, mesh: Mesh, placement: StagePlacement) -> None:
        self.edit, self.mesh, self.placement, self.flow = edit, mesh, placement, placement.flow
        self.group, self.parts = mesh.group(PIPELINE_AXIS), placement.parts
        self.ranges: list[dict[str, list[Op]]] = [{name: [] for name in RANGES} for _ in range(placement.count)]
        self._sent: defaultdict[tuple[int, int], dict[str, None]] = defaultdict(dict)  # by sender and receiver

    def programs(self) -> list[Program]:
        for op_range, ops in ((FORWARD, self.parts.forward), (BACKWARD, self.parts.backward)):
            for op in ops:
                for stage in self.placement.runs[op]:
                    self.ranges[stage][op_range].append(self._on_stage(op, stage))
        for (sender, receiver), names in self._sent.items():
            for name in names:
                self._transfer(self.edit.vars[name], sender, receiver)
        updates = StageUpdates(self.edit, self.mesh, self.placement)
        for stage, ranges in enumerate(self.ranges):
            ranges[BACKWARD] = self._with_ties(ranges) + updates.zeros[stage]
            ranges[UPDATE] = updates.ops[stage]
            self._save_state(ranges)
        return [self._program(ranges) for ranges in self.ranges]

    def _on_stage(self, op: Op, stage: int) -> Op:
        """The op with the inputs that it finds on this stage. Notes those that must be sent there."""
        placement, renames = self.placement, {}
        if len(placement.runs[op]) > 1 and op in placement.bound and table.has(op, Trait.SUMS_INPUTS):
            own = [name for name in op.reads if stage in (placement.source(name, op) or {stage})]
            return self.edit.explained(op.replace(inputs={"X": tuple(own)}), "adds up this stage's summands")
        for name in dict.fromkeys(placement.reads(op)):
            if (name, stage) in placement.originals:
                renames[name] = placement.originals[name, stage]
            name = renames.get(name, name)
            sources = placement.source(name, op)
            if sources and stage not in sources and not placement.has_own_scratch(name, stage):
                if self.edit.vars[name].persistable or not can_send(self.edit.vars[name]):
                    raise MeshpassError(f"{op} needs {name} from another stage, and it cannot be sent. Give other cuts")
                step = 1 if min(sources) < stage else -1
                for sender in range(min(sources), stage, step):
                    self._sent[sender, sender + step][name] = None
        return self.edit.explained(op.renamed(renames, {}), "reads what this stage received") if renames else op

    def _transfer(self, var: Var, sender: int, receiver: int) -> None:
        forward = sender < receiver
        resharder = Resharder(self.edit, self.mesh, Role.FORWARD if forward else Role.BACKWARD)
        owner = RankMask(self.group.of_positions([sender, receiver]), 0 if forward else 1)
        send, receive = resharder.hand_over(var, owner, self._expected(var))
        sending, receiving = (
            (schedule.SEND, schedule.RECEIVE) if forward else (schedule.SEND_GRADIENTS, schedule.RECEIVE_GRADIENTS)
        )
        self.ranges[sender][sending] += self.edit.signed(send, f"send to stage {receiver}")
        self.ranges[receiver][receiving] += self.edit.signed(receive, f"receive from stage {sender}")

    def _expected(self, var: Var) -> dict[str, Attr]:
        """A stage's file cannot tell how a size follows from the batch. Its costs need that."""
        if not is_open(var.shape):
            return {}
        return {
            EXPECTED_SHAPES: make_attr(EXPECTED_SHAPES, [n for sized in self._sized for n in sized[var.name].shape])
        }

    @cached_property
    def _sized(self) -> list[dict[str, Var]]:
        program = self.edit.program
        return [Sizes(program, batch).follow(program.ops).largest() for batch in (1, 2)]

    def _with_ties(self, ranges: dict[str, list[Op]]) -> list[Op]:
        """The backward range, with what is left on this stage of the ops that hold replays back."""
        own = {op.source or op: op for op in ranges[BACKWARD]}
        written = {name for op in ranges[BACKWARD] for name in op.writes}
        ready, ops = {name for op in ranges[schedule.RECEIVE_GRADIENTS] for name in op.writes}, []
        for op in self.parts.backward:
            if table.has(op, Trait.ORDERING):
                until, held = (
                    tuple(filter(ready.__contains__, op.reads)),
                    tuple(filter(written.__contains__, op.writes)),
                )
                ops += [op.replace(inputs={"X": until}, outputs={"Out": held})] if until and held else []
            elif (op.source or op) in own:
                ops.append(own[op.source or op])
                ready.update(op.writes)
        return ops

    def _save_state(self, ranges: dict[str, list[Op]]) -> None:
        """Later forward passes run before this backward pass. It must see the state as its own left it."""
        forward, backward = ranges[FORWARD], ranges[BACKWARD]
        made = {name for op in forward for name in op.writes if name in self.edit.vars}
        copies = {}
        readers = {name: op for op in backward for name in op.reads if name in made}
        for name, op in readers.items():
            var = self.edit.vars[name]
            if var.kind != VarKind.DENSE:
                raise MeshpassError(
                    f"{op} needs {name}, which is no tensor and cannot be kept for each micro-batch. "
                    "Take the control flow off the gradient's path, or use gradient-merge"
                )
            if var.persistable:
                copies[name] = self.edit.temporary(f"{name}.saved", var).name
        read = {name for op in forward for name in op.reads if self.edit.vars[name].persistable}
        for op in (op for op in backward if not table.has(op, Trait.ORDERING) and not read.isdisjoint(op.writes)):
            raise MeshpassError(f"{op} moves state that the next forward pass reads, so they cannot overlap")
        saves = [build.assign(name, copy, Role.FORWARD) for name, copy in copies.items()]
        forward += self.edit.signed(saves, "the backward pass needs the state as it is now")
        for position, op in enumerate(backward):
            if copies.keys() & op.reads:
                backward[position] = self.edit.explained(op.renamed(copies, {}), "reads its own micro-batch's state")

    @cached_property
    def _moved(self) -> set[Op]:
        """The ops that the serial order has outside their part of the step, such as a late metric."""
        parts, position = self.parts, self.flow.position
        start, end = position[parts.backward[0]], position[parts.backward[-1]]
        late, early = (
            [op for op in parts.forward if position[op] > start],
            [op for op in parts.update if position[op] < end],
        )
        return {op.source or op for op in late + early}

    def _in_range(self, op: Op, name: str) -> Op:
        if (op.source or op) in self._moved:
            op = self.edit.explained(
                op, "runs once for each update" if name == UPDATE else "runs with the forward pass"
            )
        return op.placed(op_range=name)

    def _program(self, ranges: dict[str, list[Op]]) -> Program:
        ops = [self._in_range(op, name) for name, listed in ranges.items() for op in listed]
        feeds = (name for name, var in self.edit.vars.items() if var.is_feed)  # every rank takes the whole feed
        return subprogram(self.edit.program, ops, self.edit.vars, feeds)
