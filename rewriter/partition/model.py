"""What the stages that shard the model share: every variable's mapping, and every op's sharding."""

from ..analysis.propagation import Propagation
from ..errors import MeshpassError
from ..ir import Layout, Mapping, Mesh, Var
from ..ir.edit import Edit
from ..ir.layout import axes_of
from .reshard import shard_of


class ModelPartition:
    """With `on_top`, the variables are shards already, and keep their mappings beside the new ones."""

    def __init__(self, edit: Edit, mesh: Mesh, propagation: Propagation, *, on_top: bool = False) -> None:
        self.edit, self.mesh, self.propagation, self.step = edit, mesh, propagation, propagation.step
        self.groups = [group for group in map(mesh.group, edit.plan.tensor_axes) if group.size > 1]
        self.on_top = on_top
        self.mappings = {name: self.combined(name, mapping) for name, mapping in propagation.mappings.items()}

    def combined(self, name: str, mapping: Mapping) -> Mapping:
        if not self.on_top:
            return mapping
        return tuple(new or old for new, old in zip(mapping, self.step.vars[name].mapping))

    def whole(self, name: str) -> Var:
        """The variable before it is sharded."""
        var = self.step.vars[name]
        return var.replace(layout=Layout(self.combined(name, (None,) * len(var.shape))))


def require_split_axes(partition: ModelPartition) -> None:
    for group in partition.groups:
        if not any(group.name in axes_of(mapping) for mapping in partition.mappings.values()):
            raise MeshpassError(
                f"nothing is split along {group.name}. Use it in a --shard, or leave it out of the mesh"
            )


def shard_variables(partition: ModelPartition) -> None:
    for name, var in partition.step.vars.items():
        if not partition.on_top or partition.mappings[name] != var.mapping:
            partition.edit.main.declare(shard_of(partition.whole(name), partition.mappings[name], partition.mesh))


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
