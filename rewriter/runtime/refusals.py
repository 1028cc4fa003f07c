"""What Paddle would run wrongly, or fail on only after the ranks have started to wait for each other."""

from collections.abc import Iterable, Mapping
from typing import Any

from meshpass import ops as table
from meshpass.analysis.collectives import group_of
from meshpass.errors import MeshpassError
from meshpass.ir import Mesh, Program
from meshpass.ir.variable import HALF, dtype_name
from meshpass.runtime.backend import paddle
from meshpass.runtime.launch import LAUNCHER, Process

_INSTEAD = "`meshpass verify` simulates it"


def demand_launched(job: str, mesh: Mesh, process: Process) -> None:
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


def demand_runnable(manifest: Mapping[str, Any], programs: Iterable[Program], process: Process) -> None:
    rings = manifest["rings"]
    if rings and manifest.get("target") == "legacy":
        _demand_legacy_ops(process)
    if process.gpu is None:
        _demand_one_group(manifest, process.ranks)
    for program in programs:
        if process.gpu is None:
            _demand_full_precision(program)
        for op in program.all_ops():
            if table.row(op.type).collective and group_of(rings, op.attr("ring_id", 0), process.rank) is None:
                raise MeshpassError(
                    f"{op} uses ring {op.attr('ring_id', 0)}, which no manifest gives this rank. "
                    "Give the whole job folder, made from a program with no collectives of its own"
                )


def _demand_legacy_ops(process: Process) -> None:
    gone = int(paddle.version.major) >= 3
    if gone or process.gpu is None:
        why = f"Paddle {paddle.__version__} lacks" if gone else "ignore the job's rings on the CPU"
        raise MeshpassError(f"the job has the legacy collectives, which {why}. Write it again without --target legacy")


def _demand_one_group(manifest: Mapping[str, Any], ranks: int) -> None:
    for ring, groups in manifest["rings"].items():
        if groups != [list(range(ranks))]:
            raise MeshpassError(
                f"ring {ring} has the groups {groups}, but on the CPU Paddle sends all of a process's traffic over "
                f"one ring. Use a mesh of one axis, with no sharding degree below dp. {_INSTEAD} as it is"
            )


def _demand_full_precision(program: Program) -> None:
    """Most half kernels are missing, and some of the rest are wrong: sums over Gloo, and optimizers with masters."""
    for block in program.blocks:
        variables = program.visible(block.index)
        for op in block.ops:
            for name in () if op.type == "cast" or op.blocks else op.reads + op.writes:
                if name in variables and variables[name].dtype in HALF:
                    raise MeshpassError(
                        f"{op} works in {dtype_name(variables[name].dtype)}, which Paddle lacks or gets wrong on the "
                        f"CPU. Run the job on GPUs, or leave amp out. {_INSTEAD} as it is"
                    )
