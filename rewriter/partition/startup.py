"""Startup makes replicas equal: whatever was drawn at random is broadcast, whatever the seeds."""

from ..analysis.dataflow import flow_of
from ..analysis.randomness import drawn_values
from ..ir import ProcessGroup, RankMask, Role, Var, build
from ..ir.mesh import SLICE_AXIS
from ..ir.plan import BUCKET_BYTES
from .buckets import buffer_views, fused, pack
from .owned_startup import broadcast_initial, mask_initialisers
from .replicas import ReplicaPartition
from .reshard import Resharder


def start_equal(partition: ReplicaPartition) -> None:
    """Owners make their own state, draws are made equal along each axis, and then owners hand out parameters."""
    edit, owners, startup = partition.edit, partition.owners, partition.job.startup
    resharder, makers = Resharder(edit.startup, partition.job.mesh, Role.FORWARD), {}
    if owners is not None:
        edit.on_behalf_of(owners.pass_name)
        makers = mask_initialisers(resharder, owners)
    drawn = [edit.startup.vars[name] for name in drawn_values(flow_of(startup)) if name in startup.vars]
    drawn = [var for var in drawn if var.is_state_tensor]
    for group, pass_name in partition.split_by.items():
        edit.on_behalf_of(pass_name)
        state = [var for var in drawn if group not in partition.sharded_over(edit.main.vars.get(var.name, var).layout)]
        if owners is not None and group == partition.batch:
            apart = {var.name for var in state if var.name in makers or SLICE_AXIS in var.mapping}
            if owners.outer is not None:
                _equalise(resharder, [var for var in state if var.name in apart], owners.outer, makers)
            state = [var for var in state if var.name not in apart]
        _equalise(resharder, state, group, makers)
    if owners is not None:
        edit.on_behalf_of(owners.pass_name)
        broadcast_initial(resharder, owners, [name for name in owners.shared if name in makers])


def _equalise(resharder: Resharder, state: list[Var], group: ProcessGroup, makers: dict[str, RankMask]) -> None:
    """Give every rank of the group the first one's values. `makers` names the state that few ranks have."""
    edit = resharder.edit
    views = buffer_views(edit.program)
    for bucket in pack(state, lambda var: var, lambda v: v if v.name in views else makers.get(v.name), BUCKET_BYTES):
        name, enclose = fused(edit, bucket, Role.FORWARD)
        ops = enclose(resharder.from_first([name], [group]))
        edit.append(build.masked(ops, makers.get(bucket[0].name)), f"start equal across {group.name}")
