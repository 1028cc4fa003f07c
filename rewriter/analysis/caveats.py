"""Why a job that splits the batch into shares may not train as the serial program does."""

from collections.abc import Iterator
from typing import NamedTuple

from .. import ops as table
from ..ir import Op, Program
from ..ops import Trait
from .hooks import hook_samples
from .linearity import non_linear_ops
from .loss import Loss, loss_of
from .randomness import draws_anew
from .samples import Samples

_SHARE = "The job runs it on one micro-batch at a time"


class Caveat(NamedTuple):
    text: str
    batch_norm: bool = False


def split_caveats(program: Program, replicas: int, micro_steps: int, average: bool | None = None) -> list[Caveat]:
    """With none, the job makes the serial update. `average` is gradient-merge's option `avg`, if it was given."""
    if replicas * micro_steps == 1:
        return []
    loss = loss_of(program)
    caveats = _of_walk(loss.samples, loss.mixing, micro_steps)
    for op in non_linear_ops(program)[:1]:
        caveats.append(Caveat(f"{op} is not linear in the gradient. {_SHARE}, whose gradient is not the whole batch's"))
    if not (loss.mixing or non_linear_ops(program)):  # either would be reported a second time
        hooks = hook_samples(program)
        caveats += _of_walk(hooks, hooks.mixing, micro_steps)
    if micro_steps > 1 and not (loss.is_mean or loss.is_sum):
        caveats += map(Caveat, _of_merging(loss, average))
    return caveats


def gradient_gain(program: Program, micro_steps: int, average: bool | None) -> float:
    """The factor that an explicit `avg` puts on the serial gradient."""
    if average is None:
        return 1
    if loss_of(program).is_sum:
        return 1 / micro_steps if average else 1
    return 1 if average else micro_steps


def _of_merging(loss: Loss, average: bool | None) -> Iterator[str]:
    op = loss.divisors[0].op if loss.divisors else loss.terms[0].reader
    if average is not None:
        yield (
            f"avg is given, so all micro-steps count alike, though {op} makes the loss neither a plain mean nor a sum. "
            "Leave avg out to get the serial update"
        )
    elif not loss.accumulates:
        yield (
            f"{op} divides one term of the loss by a count that other terms do not share, and the count of an update "
            "is known only at its end. So each micro-step is divided by its own. Divide all terms by one count, or "
            "use more replicas in place of micro-steps"
        )


def _of_walk(samples: Samples, mixing: dict[Op, str], micro_steps: int) -> list[Caveat]:
    caveats = [Caveat(f"{op} {problem}. {_SHARE}, and not on the whole batch") for op, problem in mixing.items()]
    return caveats + _of_ops(samples, micro_steps, skip={op.type for op in mixing})


def _of_ops(samples: Samples, micro_steps: int, skip: set[str]) -> list[Caveat]:
    """The first op of each kind of caveat."""
    found: dict[str, Op] = {}
    for op in samples.ops:
        if (
            (op.type not in skip or table.is_known(op.type))
            and op.origin is None
            and (problem := _problem(samples, op, micro_steps))
        ):
            found.setdefault(problem, op)
    return [Caveat(f"{op} {problem}", bool(table.row(op.type).statistics)) for problem, op in found.items()]


def _problem(samples: Samples, op: Op, micro_steps: int) -> str | None:
    row, flow = table.row(op.type), samples.step.flow
    if row.statistics:
        if table.is_frozen(op) or table.is_gradient(op.type) or not samples.fact(op.inputs["X"][0]):
            return None
        return "takes its statistics from one micro-batch at a time, and not from the whole batch"
    if not table.is_known(op.type) and not table.keeps_samples_apart(op):
        return "is not in meshpass's op table. If it draws random numbers or keeps state, micro-batches differ in it"
    if draws_anew(op) and not any(map(samples.fact, op.writes)) and not table.has(op, Trait.DRAWS_SEED):
        return "draws once for the whole batch. In the job, each micro-batch gets a draw of its own"
    if row.draws or op.blocks:  # the first keeps only its generator's state, and a block's ops speak for themselves
        return None
    for name in op.writes:
        if name not in samples.vars or not samples.vars[name].persistable:
            continue
        if any(map(samples.fact, op.reads)):
            return "stores what it sees of the batch. In the job it sees one micro-batch at a time"
        if micro_steps > 1 and any(flow.producer(name, reader) is None for reader in flow.readers(name)):
            return (
                "moves state in the forward pass, so it does that at each micro-step and not once for each update. "
                "Move it behind the optimizer"
            )
    return None
