"""The search for the fastest job that fits a cluster. Formulas rank all candidates, and the best are rewritten."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..analysis.memory import Timeline
from ..analysis.sizes import require_known
from ..analysis.step import step_of
from ..costs import costs_of
from ..costs.time import StepTime
from ..driver import rewrite
from ..emit.lowered import Lowered
from ..errors import MeshpassError
from ..ir.job import Job
from ..registry import parse_pass
from .candidates import Candidate, Request, candidates
from .estimate import Estimate, estimate
from .samples import Samples

SHOWN = 3
_OPS_REWRITTEN = 20_000  # by all finalists together. A count, and not the clock, so that every run gives the same plan
_MARGIN = 1.1  # a formula may be this much too high


@dataclass(frozen=True)
class Trial:
    """A candidate with the figures of its real rewrite."""

    candidate: Candidate
    time: StepTime
    peak_bytes: int
    needs: int  # the higher of the peaks of a step and of startup
    warnings: tuple[str, ...]


@dataclass
class Outcome:
    takes_batch: bool  # False if the file fixes the micro-batch
    considered: int
    refusals: list[str]
    trials: list[Trial] = field(default_factory=list)

    def fitting(self, memory: int) -> list[Trial]:
        """The fastest first."""
        return sorted((trial for trial in self.trials if trial.needs <= memory), key=lambda trial: trial.time.seconds)


def search(job: Job, request: Request, announce: Callable[[str], None]) -> Outcome:
    fixed = _fixed_batch(job)
    wanted = _candidates(request, fixed)
    samples = Samples(job, request.cluster, wanted, announce)
    replicas = ((each, samples.replica(each)) for each in wanted)
    left = {each: estimate(each, replica, request.cluster) for each, replica in replicas if replica is not None}
    outcome = Outcome(fixed is None, len(left), samples.refusals)
    most = max(_OPS_REWRITTEN // len(job.main.ops), SHOWN + 1)

    def attempt(candidate: Candidate) -> None:
        announce(f"rewriting finalist {len(outcome.trials) + 1}: {candidate.mesh}")
        expected = left.pop(candidate)
        try:
            outcome.trials.append(trial := try_in_full(job, request, candidate))
        except MeshpassError as error:
            outcome.refusals.append(f"{' '.join(candidate.passes)} on {candidate.mesh}: {error}")
            for each in [each for each in left if _same_but_for_the_batch(each, candidate)]:
                del left[each]
        else:
            if trial.needs > request.memory:
                _correct_memory(left, candidate, trial.needs / expected.memory)

    while promising := [each for each in left if left[each].memory <= request.memory]:
        best, fitting = min(promising, key=lambda each: left[each].seconds), outcome.fitting(request.memory)
        if fitting and len(outcome.trials) >= most:
            break
        if len(fitting) >= SHOWN and left[best].seconds > _MARGIN * fitting[SHOWN - 1].time.seconds:
            break
        attempt(best)
    # If nothing fits, the user needs to know the least memory that would do.
    enough = len(outcome.trials) + SHOWN
    while left and not outcome.fitting(request.memory) and len(outcome.trials) < enough:
        attempt(min(left, key=lambda each: left[each].memory))
    if not outcome.trials:
        raise MeshpassError(f"the passes refuse every candidate, such as {outcome.refusals[0]}")
    return outcome


def try_in_full(job: Job, request: Request, candidate: Candidate) -> Trial:
    lowered = Lowered(rewrite(job, [*map(parse_pass, candidate.passes)], candidate.mesh))
    costs = costs_of(lowered, candidate.batch, cluster=request.cluster)
    require_known(costs.unknown, "a plan")
    assert costs.time is not None
    peak, at_startup = costs.fullest.peak_bytes, costs.fullest_at_startup.startup_peak_bytes or 0
    return Trial(candidate, costs.time, peak, max(peak, at_startup), lowered.job.warnings)


def _fixed_batch(job: Job) -> int | None:
    """The first size of most feeds, if the file leaves it open in none."""
    if not step_of(job.main).gradients:
        raise MeshpassError("a plan needs a training program, and this one has no gradients of parameters")
    line = Timeline(job.main, 1)
    require_known(line.unknown_sizes(), "a plan")
    sizes = Counter(var.shape[0] for var in job.main.vars.values() if var.is_feed and var.shape)
    if not line.sizes.takes_batch and not sizes:
        raise MeshpassError("the file marks no feed, so its batch size is not known. Export it with an open batch size")
    return None if line.sizes.takes_batch else sizes.most_common(1)[0][0]


def _candidates(request: Request, fixed: int | None) -> list[Candidate]:
    pinned = dict(request.pinned)
    if fixed is not None and pinned.setdefault("batch", fixed) != fixed:
        raise MeshpassError(f"the file fixes the micro-batch at {fixed}, so it cannot be {pinned['batch']}")
    if found := list(candidates(replace(request, pinned=pinned))):
        return found
    choices = ", ".join(f"{name}={str(value).lower()}" for name, value in pinned.items())
    raise MeshpassError(
        f"no mesh of {request.cluster.devices} devices takes a global batch of {request.global_batch} with {choices}. "
        "The axes must multiply to the devices, and dp times the micro-batch must divide the global batch. "
        "Sharding needs dp, and vocab and sequence need mp"
    )


def _same_but_for_the_batch(one: Candidate, other: Candidate) -> bool:
    merges_alike = (one.micro_steps > 1) == (other.micro_steps > 1)
    return merges_alike and replace(one, batch=other.batch, micro_steps=other.micro_steps) == other


def _correct_memory(left: dict[Candidate, Estimate], tried: Candidate, factor: float) -> None:
    """Where the formula was too low, it is as low for the candidates that keep state and activations the same way."""
    for each, expected in left.items():
        if all(getattr(each, name) == getattr(tried, name) for name in ("pp", "sharding", "accumulate", "recompute")):
            left[each] = expected._replace(memory=expected.memory * factor)
