"""What each collective op means, in numpy."""

from dataclasses import dataclass

import numpy as np

from support import descs, half
from support.descs import JobFault

# Op type -> (what it does, the reduction if its name fixes one)
KINDS = {
    "all_reduce": ("all_reduce", None),
    "reduce": ("reduce", None),
    "broadcast": ("broadcast", None),
    "all_gather": ("all_gather", None),
    "reduce_scatter": ("reduce_scatter", 0),
    "c_reducescatter": ("reduce_scatter", 0),
    "c_allreduce_sum": ("all_reduce", 0),
    "c_allreduce_max": ("all_reduce", 1),
    "c_reduce_sum": ("reduce", 0),
    "c_broadcast": ("broadcast", None),
    "c_allgather": ("all_gather", None),
}
REDUCTIONS = {0: np.sum, 1: np.max, 2: np.min, 3: np.prod}
ROOT_ATTRIBUTES = {"reduce": "root_id", "broadcast": "root"}


@dataclass(frozen=True)
class Call:
    """All that the members of a group must agree on."""

    type: str
    ring: int
    group: tuple[int, ...]
    root: int | None  # a position in the group
    reduce_type: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def kind(self):
        """The type in its modern spelling."""
        return KINDS[self.type][0]

    @property
    def bytes(self):
        """The size of one member's input."""
        return int(np.prod(self.shape)) * (2 if self.dtype in half.HALF else np.dtype(self.dtype).itemsize)


def source_and_target(op):
    source, target = ("X", "Out") if op.type.startswith("c_") else ("x", "out")
    reads, writes = descs.inputs(op).get(source, []), descs.outputs(op).get(target, [])
    if len(reads) != 1 or len(writes) != 1:
        raise JobFault(f"{descs.describe(op)} needs one variable in each of the slots {source} and {target}")
    return reads[0], writes[0]


def call_of(op, group, shape, dtype):
    kind, fixed_reduction = KINDS[op.type]
    root = descs.attribute(op, ROOT_ATTRIBUTES[kind], 0) if kind in ROOT_ATTRIBUTES else None
    if root is not None and not 0 <= root < len(group):
        raise JobFault(f"{descs.describe(op)}: the root {root} is no position in the group {group}")
    if kind in ("all_gather", "reduce_scatter") and descs.attribute(op, "nranks") != len(group):
        raise JobFault(f"{descs.describe(op)}: nranks is not the size of the group {group}")
    if kind in ("all_reduce", "reduce") and dtype == "bool":
        raise JobFault(f"{descs.describe(op)}: a bool cannot be reduced")
    reduce_type = descs.attribute(op, "reduce_type", 0) if fixed_reduction is None else fixed_reduction
    return Call(op.type, descs.attribute(op, "ring_id"), tuple(group), root, reduce_type, shape, dtype)


def results(call, sent):
    """What each member receives, given what each sent."""
    if call.kind == "broadcast":
        return [sent[call.root].copy() for _ in sent]
    if call.kind == "all_gather":
        return [np.concatenate(sent) for _ in sent]
    with np.errstate(over="ignore", invalid="ignore"):
        total = half.rounded(REDUCTIONS[call.reduce_type](sent, axis=0), call.dtype)
    if call.kind == "reduce_scatter":
        return np.split(total, len(sent))
    # Off the root a reduce leaves anything at all, so make a later use of it show.
    undefined = np.full_like(total, np.nan if call.dtype in half.FLOATS else np.iinfo(call.dtype).max)
    return [(total if call.root in (None, position) else undefined).copy() for position in range(len(sent))]
