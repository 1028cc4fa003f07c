"""Making a job's rings, and proving that each one reaches its own group."""

import hashlib
from collections.abc import Sequence

import numpy as np

from meshpass.analysis.collectives import Rings, group_of
from meshpass.errors import MeshpassError
from meshpass.ir import Block, DType, Program, Role, Span, Var, build
from meshpass.lower.collectives import Target, spelled
from meshpass.runtime.backend import core, failures, loaded, paddle, static_mode
from meshpass.runtime.launch import Process

_made: dict[str, Sequence[int]] = {}  # Paddle keeps a ring for the life of the process, and ignores a second making


def make_rings(process: Process, rings: Rings, target: Target) -> None:
    groups = {ring: group for ring in sorted(rings, key=int) if (group := group_of(rings, ring, process.rank))}
    if groups and target == "legacy":  # these ops otherwise look for rings of an older kind
        with failures("give the legacy collectives their rings"):
            paddle.set_flags({"FLAGS_dynamic_static_unified_comm": True})
    for ring, group in groups.items():
        if ring not in _made:
            with failures(f"make ring {ring}"):
                _make(process, ring, group)
            _made[ring] = group
        elif _made[ring] != group:
            raise MeshpassError(f"an earlier job made ring {ring} of other ranks. Run this one in new processes")
    if groups:
        _demand_own_groups(process, groups, target)


def _make(process: Process, ring: str, group: Sequence[int]) -> None:
    rings, position = core.CommContextManager, group.index(process.rank)
    if process.gpu is None:
        rings.create_gloo_comm_context(process.store, ring, position, len(group))
    else:
        rings.set_device_id(process.gpu)
        key = hashlib.sha256(f"{ring}:{group}".encode()).hexdigest()  # a ring's groups must not meet in the store
        rings.create_nccl_comm_context(process.store, ring, position, len(group), key)


def _demand_own_groups(process: Process, groups: dict[str, Sequence[int]], target: Target) -> None:
    """Paddle's executor may bind a device to the first ring that it meets. One small sum over each ring shows that."""
    names = {ring: f"members_of_{ring}" for ring in groups}
    spans = {Span(ring, 1, len(group)): int(ring) for ring, group in groups.items()}
    sums = (build.all_reduce(names[span.name], names[span.name], span, Role.FORWARD) for span in spans)
    variables = {name: Var(name, DType.FLOAT32, (process.ranks,), persistable=True) for name in names.values()}
    program = Program((Block(0, -1, variables, tuple(spelled(op, spans, target) for op in sums)),))
    scope, own = core.Scope(), (np.arange(process.ranks) == process.rank).astype("float32")
    with failures("sum over the job's rings"), static_mode():
        for name in variables:
            scope.var(name).get_tensor().set(own, process.place)
        paddle.static.Executor(process.place).run(loaded(program), scope=scope)
    for ring, group in groups.items():
        reached = np.flatnonzero(np.array(scope.find_var(names[ring]).get_tensor())).tolist()
        if reached != sorted(group):
            raise MeshpassError(
                f"Paddle sends ring {ring} to the ranks {reached}, not {list(group)}, so the job would train wrongly. "
                "Use a mesh of one axis; on GPUs with Paddle 2.6, try --target legacy"
            )
