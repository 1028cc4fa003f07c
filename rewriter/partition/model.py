"""What the stages that shard the model share: every variable's mapping, and every op's sharding."""

from ..analysis.propagation import Propagation
from ..analysis.shapes import with_known_sizes
from ..analysis.step import step_of
from ..errors import MeshpassError
from ..ir import Layout, Var
from ..ir.edit import Edit
from ..ir.layout import axes_of
from ..ir.mesh import BATCH_AXIS
from ..ir.plan import ChosenLayouts
from .reshard import shard_of


class ModelPartition:
    def __init__(self, edit: Edit, chosen: ChosenLayouts) -> None:
        self.edit, self.mesh, self.step = edit, edit.job.mesh, step_of(with_known_sizes(edit.job.main))
        self.groups = [
            group for group in map(self.mesh.group, self.mesh.axes) if group.size > 1 and group.name != BATCH_AXIS
        ]
        self.propagation = Propagation(self.step, self.mesh, chosen.mappings)

    def whole(self, name: str) -> Var:
        """The variable before it is sharded."""
        return self.step.vars[name].replace(layout=Layout((None,) * len(self.step.vars[name].shape)))


def shard_variables(partition: ModelPartition) -> None:
    mappings = partition.propagation.mappings
    for group in partition.groups:
        if not any(group.name in axes_of(mapping) for mapping in mappings.values()):
            raise MeshpassError(
                f"nothing is split along {group.name}. Use it in a --shard, or leave it out of the mesh"
            )
    for name in partition.step.vars:
        partition.edit.main.declare(shard_of(partition.whole(name), mappings[name], partition.mesh))


def note_gathered_updates(partition: ModelPartition) -> None:
    propagation = partition.propagation
    gathering = [
        op
        for op in partition.step.optimizers
        if not propagation.sharding.get(op) and any(any(propagation.mappings[name]) for name in op.inputs["Param"])
    ]
    if gathering:
        partition.edit.note(
            f"{gathering[0].type} needs whole tensors, so each update gathers the split parameters "
            f"({len(gathering)}), with their gradients and state"
        )
