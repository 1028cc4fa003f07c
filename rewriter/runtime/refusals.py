"""What Paddle would run wrongly, or fail on only after the ranks have started to wait for each other."""

from collections.abc import Iterable

from .. import ops as table
from ..errors import MeshpassError
from ..ir import Mesh, Program
from ..ir.manifest import Rings, group_of
from ..ops import exchange_of
from ..text import elided
from .launch import LAUNCHER, Process


def listed(names: Iterable[str]) -> str:
    return elided(sorted(names))


def require_launched(job: str, mesh: Mesh, process: Process) -> None:
    if mesh.ranks == process.ranks:
        return
    if mesh.ranks == 1:
        raise MeshpassError(
            f"{job} has one rank, so the {process.ranks} processes would each train alone. "
            f"Start one, or apply --mesh dp={process.ranks} -p data-parallel"
        )
    raise MeshpassError(
        f"{job} has {mesh.ranks} ranks ({mesh}), and {process.ranks} were started. "
        f"On one machine: {LAUNCHER} --nproc_per_node {mesh.ranks} SCRIPT"
    )


def require_known_rings(rings: Rings, programs: Iterable[Program], rank: int) -> None:
    for op in (op for program in programs for op in program.all_ops() if table.row(op.type).collective):
        if exchange_of(op) is None or group_of(rings, op.attr("ring_id"), rank) is None:
            raise MeshpassError(
                f"{op} uses ring {op.attr('ring_id', 0)}, which no manifest gives this rank. "
                "Give the whole job folder, made from a program with no collectives of its own"
            )
