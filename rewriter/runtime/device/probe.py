"""Prove, before a job starts, that each ring reaches its own group."""

import numpy as np

from ...errors import MeshpassError
from ...ir import Block, DType, ProcessGroup, Program, Role, Var, build
from ..backend import core, paddle
from .base import Device


def require_own_groups(device: Device) -> None:
    """Each rank marks its own element of a vector, so the sum over a ring shows who took part."""
    if not device.groups:
        return
    process, scope = device.peers.process, core.Scope()
    marks = {
        ring: Var(f"members_of_{ring}", DType.FLOAT32, (process.ranks,), persistable=True) for ring in device.groups
    }
    sums = []
    for ring, var in marks.items():
        scope.var(var.name).get_tensor().set(np.eye(1, process.ranks, process.rank, "float32")[0], device.place)
        members = ProcessGroup(str(ring), 1, len(device.groups[ring]))
        sums.append(build.all_reduce(var.name, var.name, members, Role.FORWARD).with_attrs({"ring_id": ring}))
    program = Program((Block(0, -1, {var.name: var for var in marks.values()}, tuple(sums)),))
    found = device.run(device.load(program), scope, "sum over the job's rings", fetch=list(program.vars))
    for ring, group in device.groups.items():
        if (reached := np.flatnonzero(found[marks[ring].name]).tolist()) != sorted(group):
            raise MeshpassError(
                f"Paddle {paddle.__version__} sends ring {ring} to the ranks {reached}, not {list(group)}, so the job "
                "would train wrongly. Use a mesh of one axis or another version of Paddle, and please report it"
            )
