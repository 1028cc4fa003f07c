"""An op outside the op table may draw random numbers, so ranks that run it alike take the first one's results."""

from collections.abc import Sequence

from .. import ops as table
from ..analysis.liveness import live_ops, with_inner_ops
from ..analysis.randomness import may_draw
from ..analysis.step import Step
from ..ir import Op, ProcessGroup, Program, VarKind, build
from ..ir.edit import Edit
from ..ops import Trait
from .model import ModelPartition
from .replicas import ReplicaPartition
from .reshard import SENT_DTYPES, Resharder


def agree_across_shards(partition: ModelPartition) -> None:
    """Along the tensor axes, every rank runs an unknown op on the same, whole operands."""
    if _has_unknown_op(partition.edit.job.main):
        agreement = _Agreement(partition.edit, partition.step)
        for op in partition.step.flow.ops:
            agreement.visit(op, partition.groups, same_operands=not partition.propagation.sharding.get(op))


def agree_across_replicas(partition: ReplicaPartition) -> None:
    """Replicas draw for their own samples, but must make the same update."""
    edit, step, owners, batch = partition.edit, partition.step, partition.owners, partition.batch
    if batch is None or not _has_unknown_op(partition.job.main):
        return
    edit.on_behalf_of(partition.split_by[batch])
    agreement, shared = _Agreement(edit, step), _same_on_every_replica(partition.job.main, step)
    local = {name for name, var in edit.main.vars.items() if var.layout.per_replica}
    for op in filter(shared.__contains__, step.flow.ops):
        groups = [batch]
        if owners is not None and edit.main.current(op).place.mask is not None:  # only the owners run it
            groups = [] if owners.outer is None else [owners.outer]
        same_operands = local.isdisjoint(step.flow.reads[op])
        agreement.visit(op, groups, same_operands=same_operands)
        if not same_operands:
            local.update(step.flow.writes[op])


def _has_unknown_op(program: Program) -> bool:
    return not all(map(table.is_known, {op.type for op in program.all_ops()}))


def _same_on_every_replica(program: Program, step: Step) -> set[Op]:
    """The schedule, the update, and the forward ops that serve them or move state without seeing the batch."""
    later = step.schedule + step.update
    wanted = [name for op in later for name in step.flow.reads[op]]
    wanted += [name for name, var in step.vars.items() if var.persistable]
    batchless = [op for op in step.forward if step.from_batch.isdisjoint(step.flow.writes[op])]
    return live_ops(program, batchless, wanted).union(later)


class _Agreement:
    """Follows the values on which ranks may disagree, and broadcasts each as early as it can.

    A result that cannot be sent, such as a complex one or a sub-block's, is made good in the ops that read it.
    """

    def __init__(self, edit: Edit, step: Step) -> None:
        self._edit, self._step = edit, step
        self._doubtful: dict[str, Op] = {}  # by value, the op that it comes from

    def visit(self, op: Op, groups: Sequence[ProcessGroup], *, same_operands: bool) -> None:
        """Ops come in order. The ranks of each group must end up with the same results, or with shards of the same."""
        main, flow = self._edit.main, self._step.flow
        source = self._source(op)
        for name in flow.writes[op]:
            self._doubtful.pop(name, None)
        if source is None or not groups:
            return
        if not same_operands:
            self._warn(source, groups)
            return
        current, resharder, ops = main.current(op), Resharder(main, self._edit.job.mesh, self._step.role_beside(op)), []
        written_as = dict(zip(op.writes, current.writes))
        for name in dict.fromkeys(filter(self._step.vars.__contains__, flow.writes[op])):
            if self._can_send(op, name):
                ops += resharder.from_first([written_as[name]], groups)
            elif self._step.vars[name].persistable:
                self._warn(source, groups)
            else:
                self._doubtful[name] = source
        if ops:
            reason = f"ranks must agree, and {source.type} may draw random numbers"
            main.after(op, build.masked(ops, current.place.mask), reason, first=True)

    def _source(self, op: Op) -> Op | None:
        """The op because of which this one may give other results on another rank."""
        if table.has(op, Trait.FETCH):
            return None
        if op.blocks:
            inner = next(filter(may_draw, with_inner_ops(self._edit.main.program, [op])), None)
            return inner or self._inherited(self._step.flow.reads[op])
        return op if may_draw(op) else self._inherited(table.values_read(op))

    def _inherited(self, names: Sequence[str]) -> Op | None:
        return next((self._doubtful[name] for name in names if name in self._doubtful), None)

    def _can_send(self, op: Op, name: str) -> bool:
        """A broadcast fails on an empty tensor. An op may leave empty what only its own gradient op reads."""
        var = self._step.vars[name]
        if op.blocks or var.kind != VarKind.DENSE or var.dtype not in SENT_DTYPES:
            return False
        if var.persistable or table.is_gradient(op.type):
            return True
        others = (reader for reader in self._step.flow.readers(name) if not _is_gradient_of(reader, op))
        return any(reader.blocks or name in table.values_read(reader) for reader in others)

    def _warn(self, source: Op, groups: Sequence[ProcessGroup]) -> None:
        self._edit.warn(
            f"{source} may draw random numbers, and its results cannot be shared across {groups[0].name}. "
            "If it does, those ranks drift apart: give it a seed, or feed the values"
        )


def _is_gradient_of(op: Op, forward: Op) -> bool:
    return table.is_gradient(op.type) and table.forward_type(op.type) == forward.type
