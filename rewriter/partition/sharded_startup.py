"""Startup makes each tensor as the serial program does, and keeps this rank's slice."""

from .. import ops as table
from ..analysis.dataflow import flow_of
from ..analysis.randomness import drawn_values
from ..ir import Role
from ..ir.layout import axes_of
from ..ops import Trait
from .model import ModelPartition
from .reshard import Resharder, shard_of


def shard_startup(partition: ModelPartition) -> None:
    edit, propagation, mesh = partition.edit, partition.propagation, partition.mesh
    startup, resharder = edit.startup, Resharder(edit.startup, mesh, Role.FORWARD)
    flow = flow_of(startup.program)
    drawn = drawn_values(flow)
    renames: dict[str, str] = {}
    missing = []
    for name, mapping in propagation.mappings.items():
        if not any(mapping) or not propagation.vars[name].persistable:
            continue
        whole = partition.whole(name)
        var = startup.vars.get(name, propagation.vars[name]).replace(shape=whole.shape, layout=whole.layout)
        writers = flow.writers(name)
        shard = shard_of(var, partition.mappings[name], mesh)
        if name in startup.vars:
            startup.declare(shard)
        if not writers:
            missing.append(name)
        elif (
            len(writers) == 1 and table.has(writers[0], Trait.FILLS) and not writers[0].reads and not flow.readers(name)
        ):
            startup.change(writers[0], writers[0].with_attrs({"shape": shard.shape}), "fills this rank's shard")
        else:
            full = startup.temporary(f"{name}.whole", var)
            renames[name] = full.name
            groups = [mesh.group(axis) for axis in axes_of(mapping) if axis is not None and name in drawn]
            shared = resharder.from_first([full.name], groups)
            startup.after(writers[-1], shared, "all shards come from one random tensor")
            sliced, _ = resharder.copy(full, shard.mapping, name, into=shard)
            startup.after(writers[-1], sliced, "keep this rank's shard")
    for op in flow.ops:
        if not renames.keys().isdisjoint(op.reads + op.writes):
            startup.change(op, op.renamed(renames, renames), "makes the whole tensor")
    if missing:
        others = f" and {len(missing) - 1} more split tensors" if len(missing) > 1 else ""
        edit.note(f"startup does not make {missing[0]}{others}: load each rank's shard")
