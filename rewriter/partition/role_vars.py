"""Keep `op_role_var` true: other tools find gradients by it. It is derived here, so that no pass has to."""

from collections import defaultdict
from contextlib import suppress

from ..analysis.step import Step, role_pairs
from ..errors import MeshpassError
from ..ir import AttrKind, Op
from ..ir.attrs import make_attr
from ..ir.edit import ProgramEdit
from .replicas import ReplicaPartition

Pairs = list[tuple[str, str]]


def mend_role_vars(partition: ReplicaPartition) -> None:
    if partition.job.edited:
        with suppress(MeshpassError):  # gradients that cannot be traced were not touched by any pass
            _mend(partition.edit.main, partition.step)


def _mend(edit: ProgramEdit, step: Step) -> None:
    written: defaultdict[Op, Pairs] = defaultdict(list)
    for gradient in step.gradients:
        written[gradient.writer].append((gradient.parameter, gradient.name))
    parameter = {
        name: gradient.parameter for gradient in step.gradients for name in (gradient.master, gradient.parameter)
    }
    for op in step.optimizers:
        _set(edit, op, list(zip(op.inputs.get("Param", ()), op.inputs.get("Grad", ()))))
    for op in step.backward:
        if op in written or "op_role_var" in op.attrs:
            _set(edit, op, written.get(op) or [pair for pair in role_pairs(op) if pair[0] not in parameter])

    # Clip and decay ops name the gradient that they work on, or the one that the optimizer gets.
    in_update = {name for op in step.update for name in op.reads}
    final = {gradient.parameter: gradient.name for gradient in step.gradients}
    optimizers = set(step.optimizers)
    for op in step.update + step.schedule:
        if op not in optimizers and (pairs := role_pairs(op)):
            stale = [(p, g) for p, g in pairs if g not in in_update and p in final]
            _set(edit, op, [(p, final[p]) if (p, g) in stale else (p, g) for p, g in pairs])


def _set(edit: ProgramEdit, op: Op, pairs: Pairs) -> None:
    if pairs != (listed := role_pairs(op)) and sorted(pairs) != sorted(listed):
        current = edit.current(op)
        attrs = current.attrs.copy()
        attrs.pop("op_role_var", None)
        if pairs:
            attrs["op_role_var"] = make_attr("op_role_var", sum(pairs, ()), AttrKind.STRINGS)
        edit.change(op, current.replace(attrs=attrs), None)
