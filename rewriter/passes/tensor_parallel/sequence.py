"""The mappings that split what lies between the pairs along the sequence."""

from ...analysis.batch import batch_dimensions
from ...analysis.layouts import operands, partial_axes
from ...analysis.propagation import Propagation
from ...analysis.step import Step
from ...errors import MeshpassError
from ...ir import Mapping, ProcessGroup
from ...ir.job import Job

_RANK = 3  # batch, sequence and features


def sequence_mappings(job: Job, step: Step, given: dict[str, Mapping], group: ProcessGroup) -> dict[str, Mapping]:
    """Each result that would be all-reduced is reduce-scattered. Norms, dropouts and residuals follow from that."""
    propagation, batch = Propagation(step, job.mesh, given), batch_dimensions(job.main)
    mappings: dict[str, Mapping] = {}
    for op in step.forward:
        factors, sharding = propagation.factors.get(op), propagation.sharding.get(op, {})
        for slot, name, dims in operands(op.outputs, factors):
            if len(dims) != _RANK or name in given or group.name not in partial_axes(slot, dims, factors, sharding):
                continue
            dim = 0 if batch.get(name) == 1 else 1
            length, mapping = step.vars[name].shape[dim], propagation.mappings[name]
            if length < 0:
                raise MeshpassError(
                    f"sequence=true, but {op} leaves the sequence length open. Fix it with -p set-shape"
                )
            if length % group.size:
                raise MeshpassError(
                    f"sequence=true, but {op} has sequences of {length}, which {group.name}={group.size} does not "
                    f"divide. Pad them to {length + -length % group.size}"
                )
            mappings[name] = tuple(split or (group.name if each == dim else None) for each, split in enumerate(mapping))
    if not mappings:
        raise MeshpassError(
            "sequence=true, but no split layer has a result of the shape [batch, sequence, features]. "
            "Leave the option out"
        )
    return mappings
