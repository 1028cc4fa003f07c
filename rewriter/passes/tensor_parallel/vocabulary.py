"""The mappings that split a vocabulary: its embedding by rows, and its output layer by columns."""

from ... import ops as table
from ...analysis.layouts import split_on
from ...analysis.step import Step
from ...errors import MeshpassError
from ...ir import Mapping, ProcessGroup
from ...ir.edit import Edit
from ...ir.plan import ShardRule
from ...ops import Trait
from .regions import Regions


def vocabulary_mappings(edit: Edit, step: Step, regions: Regions, group: ProcessGroup) -> dict[str, Mapping]:
    """Smaller tables, such as that of positions, stay whole. So does a classifier that is not over the vocabulary."""
    lookups = [op for op in step.forward if table.row(op.type).row_sharded_as and table.factors(op, step.vars)]
    tables = {regions.weights[name]: 0 for op in lookups if (name := op.inputs["W"][0]) in regions.weights}
    losses = [op for op in table.having(step.forward, Trait.CROSS_ENTROPY) if table.class_factors(op, step.vars)]
    layers: dict[str, int] = {}
    for logits in (op.inputs["Logits"][0] for op in losses if op.inputs["Logits"][0] in regions.users):
        layers |= regions.around((logits, len(step.vars[logits].shape) - 1)).columns
    has_loss = bool(layers)
    if not has_loss and (columns := [each for each in regions.products if not each.is_row]):
        layers = regions.around(columns[-1].dimension).columns

    sizes = {name: step.vars[name].shape[dim] for name, dim in (layers | tables).items()}
    if not sizes:
        raise MeshpassError("vocab=true, but the model has no embedding and no output layer. Leave the option out")
    words = max(map(sizes.__getitem__, tables or layers))
    vocabularies = {words, *(sizes[name] for name in layers if sizes[name] in map(sizes.__getitem__, tables))}
    mappings: dict[str, Mapping] = {}
    for name, dim in (layers | tables).items():
        if sizes[name] not in vocabularies:
            continue
        if sizes[name] % group.size:
            raise MeshpassError(
                f"{name} has a vocabulary of {sizes[name]}, which {group.name}={group.size} does not divide. "
                f"Pad it to {sizes[name] + -sizes[name] % group.size}"
            )
        mappings[name] = split_on(step.vars[name], dim, group.name)
    edit.note(f"by vocabulary {' '.join(str(ShardRule(*entry)) for entry in mappings.items())}")
    if not has_loss and step.loss is not None and not mappings.keys().isdisjoint(layers):
        edit.note("the logits are gathered, since no softmax cross entropy along their last dimension reads them")
    return mappings
