"""Run passes in the order given, and check the structure after each."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from .analysis.damage import blame_undeclared
from .analysis.structure import check_structure
from .errors import MeshpassError
from .ir.edit import Edit
from .ir.job import Job
from .ir.tracing import observed
from .outputs import with_marked_outputs
from .partition.stages import shard_model
from .passes.base import Pass
from .passes.options import format_pass


def run_passes(job: Job, passes: Sequence[Pass]) -> Job:
    for instance in passes:
        job = run_pass(job, instance, instance.run)
    return job


def run_pass(job: Job, instance: Pass, edits: Callable[[Job], Edit]) -> Job:
    """`edits` is the pass's `run`, or what stands in for it."""
    try:
        result = observed(instance.name, with_marked_outputs(edits(job).apply(), instance.name))
        if result.plan.chosen is not None:  # later passes work on one rank's shards
            result = shard_model(result)
        check_structure(job, result)
    except MeshpassError as error:
        raise MeshpassError(f"{instance.name}: {error}") from error
    except KeyError as error:
        blame_undeclared(job, instance.name, error)
        raise
    return replace(result, pipeline=(*job.pipeline, format_pass(instance)))
