"""Which part of a training step each op belongs to. `op_role` says most of it, and dataflow the rest."""

from .. import ops as table
from ..ir import Op, Program, Role
from ..ir.attrs import PASS
from ..ir.identity import final_gradients
from ..ops import Trait
from .dataflow import Flow
from .liveness import live_ops

_UPDATE_SCOPES = ("/gradient_clip", "/regularization")


class Phase:
    """Not an Enum, whose members Python 3.11 takes several times as long to look up."""

    FORWARD: "Phase"
    BACKWARD: "Phase"
    SCHEDULE: "Phase"  # prepares the update, and depends on no batch
    UPDATE: "Phase"  # everything from the finished gradients on: clip, decay, optimizer


PHASES = Phase.FORWARD, Phase.BACKWARD, Phase.SCHEDULE, Phase.UPDATE = Phase(), Phase(), Phase(), Phase()


def phases(program: Program, flow: Flow) -> tuple[dict[Op, Phase], set[str]]:
    """Each op's phase, and the variables outside the update that differ from batch to batch."""
    state = [name for name, var in program.vars.items() if var.persistable]
    gradients = final_gradients(program)
    finished = {gradients[name] for name in state if name in gradients}
    from_batch = flow.unwritten(program.vars).difference(state)
    updated: set[str] = set()
    found: dict[Op, Phase] = {}
    batchless: list[Op] = []
    for (op, reads), writes in zip(flow.reads.items(), flow.writes.values()):
        phase = found[op] = (
            Phase.UPDATE if op.role & Role.OPTIMIZE else _phase(op, reads, finished, updated, from_batch)
        )
        if phase is Phase.UPDATE:
            updated.update(writes)
        elif (
            phase is Phase.BACKWARD
            or not from_batch.isdisjoint(reads)
            or table.has(op, Trait.INPUT)
            or table.row(op.type).effect is table.Effect.RANDOM
        ):
            from_batch.update(writes)
        elif phase is Phase.FORWARD:
            batchless.append(op)
    _find_unmarked_schedule(
        program, state, flow, found, {op for op in batchless if from_batch.isdisjoint(flow.writes[op])}
    )
    return found, from_batch


def _phase(op: Op, reads: tuple[str, ...], finished: set[str], updated: set[str], from_batch: set[str]) -> Phase:
    role = op.role
    if role & Role.SCHEDULE:
        return Phase.SCHEDULE
    marked = Phase.BACKWARD if role & Role.BACKWARD else Phase.FORWARD
    if table.is_gradient(op.type):
        return marked
    if op.place.predicates:  # inserted ops too, so that a collective stays in the phase of the op that it serves
        return Phase.UPDATE
    if PASS in op.attrs:
        return marked
    # Older versions and hand-written updates give other roles to ops that work on finished gradients.
    if not finished.isdisjoint(reads) and not (marked is Phase.BACKWARD and table.row(op.type).adds_up):
        return Phase.UPDATE
    if updated and not updated.isdisjoint(reads) and from_batch.isdisjoint(reads):
        return Phase.UPDATE
    if table.row(op.type).updates_parameter or op.attr("op_namescope", "").startswith(_UPDATE_SCOPES):
        return Phase.UPDATE
    return marked


def _find_unmarked_schedule(
    program: Program, state: list[str], flow: Flow, found: dict[Op, Phase], steady: set[Op]
) -> None:
    """Forward ops that serve no batch, such as a hand-written learning rate or a step counter."""
    later = (Phase.SCHEDULE, Phase.UPDATE)
    made = {name for op in steady for name in flow.writes[op]}
    wanted = [name for op, phase in found.items() if phase in later for name in flow.reads[op]] if made else []
    if not wanted:
        return
    served = made.intersection(wanted)
    candidates = live_ops(program, steady, [*served, *made.intersection(state)])
    while shared := {
        op
        for op in candidates
        for name in flow.writes[op]
        if any(found[reader] not in later and reader not in candidates for reader in flow.readers(name))
    }:
        candidates -= shared
    found.update(dict.fromkeys(candidates, Phase.SCHEDULE))
