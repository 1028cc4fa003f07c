"""The search for the fastest job that fits a cluster. Formulas rank all candidates, and the best are rewritten."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..analysis.sizes import require_known
from ..costs import Costs, costs_of
from ..costs.time import StepTime
from ..driver import rewrite
from ..emit.lowered import Lowered
from ..errors import MeshpassError
from ..ir.job import Job
from ..registry import parse_pass
from .candidates import Candidate, Request, candidates
from .estimate import Estimate, estimate
from .samples import Refusal, ReplicaSamples
from .serial import fixed_batch, obstacle, serial_job

SHOWN = 3
_OPS_REWRITTEN = 20_000  # by all finalists together. A count, and not the clock, so that every run gives the same plan
_MARGIN = 1.1  # a formula may be this much too high
# For each choice that not every mesh has: the value that needs nothing, and what the others need.
_NEEDS = {
    "sharding": (0, "Sharding needs dp"),
    "accumulate": ("owner", "Replicas accumulate only at stage 2 or 3 of sharding, with several micro-batches"),
    "vocab": (False, "--vocab needs mp"),
    "sequence": (False, "--sequence needs mp"),
}


@dataclass(frozen=True)
class Finalist:
    """A candidate with the figures of its real rewrite."""

    candidate: Candidate
    costs: Costs
    time: StepTime
    needs: int  # the higher of the peaks of a step and of startup
    warnings: tuple[str, ...]


@dataclass
class SearchResult:
    takes_batch: bool  # False if the file fixes the micro-batch
    considered: int
    trials: list[Finalist] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)  # one for each reason, with those that matter most first

    def fitting(self, memory: int) -> list[Finalist]:
        """The fastest first."""
        return sorted((trial for trial in self.trials if trial.needs <= memory), key=lambda trial: trial.time.seconds)


def search(job: Job, request: Request, announce: Callable[[str], None]) -> SearchResult:
    job = serial_job(job)
    fixed = fixed_batch(job)
    wanted = _candidates(request, fixed)
    wanted, obstacles = _runnable(job, wanted) if fixed is None else (wanted, [])
    samples = ReplicaSamples(job, request.cluster, wanted, announce)
    replicas = ((each, samples.replica(each)) for each in wanted)
    left = {each: estimate(each, replica, request.cluster) for each, replica in replicas if replica is not None}
    outcome = SearchResult(fixed is None, len(left))
    most = max(_OPS_REWRITTEN // len(job.main.ops), SHOWN + 1)

    def attempt(candidate: Candidate) -> None:
        announce(f"rewriting finalist {len(outcome.trials) + 1}: {candidate.place}")
        expected = left.pop(candidate)
        try:
            outcome.trials.append(trial := try_in_full(job, request, candidate))
        except MeshpassError as error:
            outcome.refusals.append(Refusal(str(candidate), str(error)))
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
    by_reason: dict[str, Refusal] = {}
    for refusal in obstacles + outcome.refusals + samples.refusals:
        by_reason.setdefault(refusal.reason.split(": ", 1)[-1], refusal)  # whichever pass gave it
    outcome.refusals = list(by_reason.values())
    if not outcome.trials:
        raise MeshpassError(f"the passes refuse every candidate, such as {outcome.refusals[0]}")
    return outcome


def try_in_full(job: Job, request: Request, candidate: Candidate) -> Finalist:
    lowered = Lowered(rewrite(job, [*map(parse_pass, candidate.passes)], candidate.mesh))
    costs = costs_of(lowered, candidate.batch, cluster=request.cluster)
    require_known(costs.unknown, "a plan")
    assert costs.time is not None
    return Finalist(candidate, costs, costs.time, costs.needed_bytes, lowered.job.warnings)


def _candidates(request: Request, fixed: int | None) -> list[Candidate]:
    pinned = dict(request.pinned)
    if fixed is not None and pinned.setdefault("batch", fixed) != fixed:
        raise MeshpassError(f"the file fixes the micro-batch at {fixed}, so it cannot be {pinned['batch']}")
    if found := list(candidates(replace(request, pinned=pinned))):
        return found
    choices = ", ".join(f"{name}={str(value).lower()}" for name, value in pinned.items())
    rules = [
        "The axes must multiply to the devices, and dp times the micro-batch must divide the global batch",
        *[f"The file fixes the micro-batch at {fixed}"] * (fixed is not None),
        *[rule for name, (plain, rule) in _NEEDS.items() if pinned.get(name, plain) != plain],
    ]
    raise MeshpassError(
        f"no mesh of {request.cluster.devices} devices takes a global batch of {request.global_batch} with {choices}. "
        + ". ".join(rules)
    )


def _runnable(job: Job, wanted: list[Candidate]) -> tuple[list[Candidate], list[Refusal]]:
    """The candidates whose micro-batch the program can take, and why it takes no other."""
    ops = {batch: op for batch in sorted({each.batch for each in wanted}) if (op := obstacle(job, batch))}
    if not ops:
        return wanted, []
    sizes = ", ".join(map(str, ops))
    reason = f"the operands of {ops[max(ops)]} do not fit there. Export the model with no batch size in its constants"
    if runnable := [each for each in wanted if each.batch not in ops]:
        return runnable, [Refusal(f"micro-batches of {sizes}", reason)]
    raise MeshpassError(f"the micro-batch would have to be one of {sizes}, and {reason}")


def _same_but_for_the_batch(one: Candidate, other: Candidate) -> bool:
    merges_alike = (one.micro_steps > 1) == (other.micro_steps > 1)
    return merges_alike and replace(one, batch=other.batch, micro_steps=other.micro_steps) == other


def _correct_memory(left: dict[Candidate, Estimate], tried: Candidate, factor: float) -> None:
    """Where the formula was too low, it is as low for the candidates that keep state and activations the same way."""
    for each, expected in left.items():
        if all(getattr(each, name) == getattr(tried, name) for name in ("pp", "sharding", "accumulate", "recompute")):
            left[each] = expected._replace(memory=expected.memory * factor)
