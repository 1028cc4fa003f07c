"""ZeRO: who owns each parameter, and what goes with it."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from ..analysis.phases import Phase
from ..analysis.step import Step
from ..ir import Op, ProcessGroup, RankMask
from ..ir.job import Job
from ..ir.mesh import BATCH_AXIS, SLICE_AXIS
from .buckets import buffer_views


@dataclass(frozen=True)
class Owners:
    pass_name: str
    stage: int
    group: ProcessGroup  # the replicas that share one copy
    outer: ProcessGroup | None  # the owners of one parameter, one from each group
    updates: dict[str, RankMask]  # in the update, these values are right on their owner alone
    holders: dict[str, RankMask]  # state that only its owner keeps
    shared: list[str]  # parameters that everyone keeps, and gets from the owner after each update
    on_demand: list[str]  # parameters that only the owner keeps, and sends when they are read

    @property
    def groups(self) -> list[ProcessGroup]:
        """Together they cover dp."""
        return [self.group] if self.outer is None else [self.outer, self.group]

    def shared_after(self, step: Step) -> Op | None:
        """The op after which the shared parameters are handed out."""
        writers = (step.flow.writers(name)[-1] for name in self.shared)
        return max(writers, key=step.flow.position.__getitem__, default=None)


def choose_owners(job: Job, step: Step) -> Owners | None:
    """None if every replica keeps everything."""
    zero = job.plan.zero
    if zero is None or zero.degree == 1:
        return None
    batch, degree = job.mesh.group(BATCH_AXIS), zero.degree
    group, outer = batch, None
    if degree < batch.size:
        group = ProcessGroup(f"{batch.name} (inner)", batch.stride, degree)
        outer = ProcessGroup(f"{batch.name} (outer)", batch.stride * degree, batch.size // degree)

    kept = {parameter: names for parameter, names in kept_state(job, step).items() if parameter not in zero.sliced}
    sizes = state_bytes(step, kept)
    owner = {name: RankMask(group, position) for name, position in balance(sizes, degree, tied_state(job)).items()}
    holders = {name: owner[parameter] for parameter, names in kept.items() for name in names}
    trained = [gradient for gradient in step.gradients if gradient.parameter in kept]
    updates = holders | {name: owner[g.parameter] for g in trained for name in (g.parameter, g.name)}
    shared = [g.parameter for g in trained if g.parameter not in holders]
    on_demand = [name for name in kept if name in holders]
    on_demand += [name for name in sorted(zero.sliced) if SLICE_AXIS in step.vars[name].mapping]
    return Owners(zero.pass_name, zero.stage, group, outer, updates, holders, shared, on_demand)


def kept_state(job: Job, step: Step) -> dict[str, list[str]]:
    """By parameter, the state that only its owner would keep. At stage 3 that may hold the parameter itself."""
    zero, views = job.plan.zero, buffer_views(job.startup)
    assert zero is not None
    local = job.plan.gradient_sync.local if job.plan.gradient_sync else frozenset()
    sendable = {
        name for name in step.vars if zero.stage == 3 and name not in views and _can_broadcast_on_demand(step, name)
    }
    # A scalar may be [] in one program and [1] in the other, so a receiver would not know the shape to expect.
    sendable -= {
        name for name in sendable & job.startup.vars.keys() if job.startup.vars[name].shape != step.vars[name].shape
    }
    kept = {}
    for gradient in (gradient for gradient in step.gradients if gradient.parameter not in local):
        accumulator = [gradient.name] if gradient.accumulated and zero.owner_accumulates else []
        kept[gradient.parameter] = [name for name in gradient.state if name != gradient.parameter] + accumulator
    frozen = (n for n in sorted(sendable) if step.vars[n].is_parameter and not step.flow.writers(n))
    kept.update((name, []) for name in frozen)
    for name in sendable.intersection(kept):
        kept[name].append(name)
    return kept


def state_bytes(step: Step, kept: dict[str, list[str]]) -> dict[str, int]:
    """A parameter with no state of its own, under SGD, is still work and traffic."""
    return {p: sum(step.vars[n].nbytes() for n in names) or step.vars[p].nbytes() for p, names in kept.items()}


def tied_state(job: Job) -> tuple[str, ...]:
    """What several pipeline stages keep. It must lie alike on each, since their ranks pair up by position."""
    return job.plan.pipelining.tied if job.plan.pipelining else ()


def balance(sizes: dict[str, int], bins: int, tied: Sequence[str] = ()) -> dict[str, int]:
    """The tied ones in turn, and then the largest first, each to the emptiest bin."""
    found = {name: index % bins for index, name in enumerate(tied) if name in sizes}
    loads = sorted((sum(sizes[name] for name in found if found[name] == at), at) for at in range(bins))
    for name in sorted(sizes.keys() - found, key=lambda name: (-sizes[name], name)):
        load, found[name] = loads[0]
        heapq.heapreplace(loads, (load + sizes[name], found[name]))
    return found


def _can_broadcast_on_demand(step: Step, name: str) -> bool:
    """Whether every reader can be given a copy under another name."""
    var = step.vars[name]
    if not var.is_state_tensor or min(var.shape, default=1) <= 0:
        return False
    if any(step.phase[op] is not Phase.UPDATE for op in step.flow.writers(name)):
        return False
    return not any(op.blocks or step.phase[op] is Phase.SCHEDULE for op in step.flow.readers(name))
