"""The mappings that the pass starts from: the user's, or else those of the pairs that it finds."""

from collections import defaultdict

from ... import ops as table
from ...analysis.layouts import split_on, whole
from ...analysis.step import Step
from ...errors import MeshpassError
from ...ir import BATCH_AXIS, Mapping, ProcessGroup, Shape, Var, VarKind
from ...ir.edit import Edit
from ...ir.job import Job
from ...ir.layout import axes_of, axis_of
from ...ir.plan import ShardRule
from ...ops import Trait
from ...syntax import matching
from ..shards import given_mappings
from .pairs import MissedPair, find_pairs, missed_pairs
from .regions import Region, Regions
from .vocabulary import vocabulary_mappings

_MOST_NAMED = 6
_MOST_ALIKE = 4


def first_mappings(edit: Edit, step: Step, axes: list[str], *, search: bool | None, vocab: bool) -> dict[str, Mapping]:
    """`axes` are those to split along."""
    given, fixed = _given_along(edit.job, step, axes), _must_stay_whole(edit.job, step)
    if not edit.job.plan.shard_rules and not any(map(any, given.values())):
        given, search = {}, search is not False
    if axes and (search or vocab):
        # Annotations hold a mapping for every variable. Only those that the user gave, and splits, bind the search.
        typed = matching([rule.pattern for rule in edit.job.plan.shard_rules], given, "variable")
        given = {name: mapping for name, mapping in given.items() if any(mapping) or name in typed}
        group = edit.job.mesh.group(axes[0])
        regions = Regions(step, group)
        if vocab:
            given = vocabulary_mappings(edit, step, regions, group) | given
        if search:
            given |= _pair_up(edit, step, regions, group, given | {name: whole(step.vars[name]) for name in fixed})
    for name, why in fixed.items():
        if any(given.get(name, ())):
            edit.note(f"{name} stays whole, because {why}")
        given[name] = whole(step.vars[name])
    return given


def _given_along(job: Job, step: Step, axes: list[str]) -> dict[str, Mapping]:
    given = given_mappings(job, step.vars)
    for name, mapping in given.items():
        if BATCH_AXIS in axes_of(mapping):
            raise MeshpassError(
                f"{name} is mapped to {BATCH_AXIS} on a dimension that is not the batch. "
                "Use another axis, or -p sharding to spread state over the replicas"
            )
    return {name: tuple(s if s and axis_of(s) in axes else None for s in mapping) for name, mapping in given.items()}


def _must_stay_whole(job: Job, step: Step) -> dict[str, str]:
    """The variables that something outside the top block's ops relies on, and why."""
    flow, found = step.flow, {}
    for name, var in step.vars.items():
        if var.kind != VarKind.DENSE:
            found[name] = "it is not a dense tensor"
        elif not var.persistable and not flow.writers(name):
            found[name] = "it is fed"
    for op in flow.ops:
        if op.blocks or table.has(op, Trait.FEED) or table.has(op, Trait.FETCH) or "ring_id" in op.attrs:
            found.update(dict.fromkeys(flow.reads[op] + flow.writes[op], f"{op.type} uses it"))
    for op in job.startup.ops:
        if table.has(op, Trait.FUSES) or op.blocks:
            found.update(dict.fromkeys(op.reads + op.writes, f"{op.type} in startup uses it"))
    if step.loss is not None:
        found[step.loss] = "it is the loss"
    return {name: why for name, why in found.items() if name in step.vars}


def _pair_up(
    edit: Edit, step: Step, regions: Regions, group: ProcessGroup, given: dict[str, Mapping]
) -> dict[str, Mapping]:
    axis = group.name

    def mappings(region: Region) -> dict[str, Mapping]:
        """Of the weights, and of the values that hold sections. The others follow."""
        return {
            name: split_on(step.vars[name], dim, split)
            for (name, dim), split in region.splits.items()
            if name in region.columns or name in region.rows or split != axis
        }

    pairs = find_pairs(regions, lambda region: all(given.get(n, m) == m for n, m in mappings(region).items()))
    chosen = {name: mapping for pair in pairs for name, mapping in mappings(pair).items()}
    split = {name for name, mapping in (given | chosen).items() if any(mapping)}
    missed = _missed(missed_pairs(regions, split.__contains__))
    if not split:
        raise MeshpassError(
            f"found no pair of column and row matmuls that {axis}={group.size} divides, with only ops that can be "
            f"split between them. {''.join(f'{text}. ' for text in missed[:1])}Say what to split with --shard"
        )
    alike: defaultdict[tuple[Shape, ...], list[str]] = defaultdict(list)
    for pair in pairs:
        columns, rows = (" ".join(str(ShardRule(n, chosen[n])) for n in side) for side in (pair.columns, pair.rows))
        shapes = tuple(step.vars[name].shape for name in pair.columns | pair.rows)
        alike[shapes].append(f"by column {columns}, then by row {rows}")
    for choices in alike.values():
        if len(choices) > _MOST_ALIKE:
            choices[1:] = [f"likewise in {len(choices) - 1} more places, up to {choices[-1].rpartition(' ')[2]}"]
        for choice in choices:
            edit.note(choice)
    for text in missed:
        edit.note(text)
    _note_left_whole(edit, step.vars, split)
    return chosen


def _missed(pairs: list[MissedPair]) -> list[str]:
    """One sentence for each type of op that is in the way."""
    by_type: defaultdict[str, list[MissedPair]] = defaultdict(list)
    for pair in pairs:
        by_type[pair.obstacle.op.type].append(pair)
    return [
        f"{first.column} and {first.row} are no pair, because {first.obstacle}"
        + (f". Likewise in {len(others)} more {'places' if others[1:] else 'place'}" if others else "")
        for first, *others in by_type.values()
    ]


def _note_left_whole(edit: Edit, variables: dict[str, Var], split: set[str]) -> None:
    weights = [var for var in variables.values() if var.is_parameter and len(var.shape) > 1]
    left = sorted((var for var in weights if var.name not in split), key=lambda var: -var.elements())
    if left:
        share = sum(var.elements() for var in left) / sum(var.elements() for var in weights)
        percent = f"{share:.0%}" if share >= 0.01 else "under 1%"
        named = ", ".join(f"{var.name} {list(var.shape)}" for var in left[:_MOST_NAMED])
        others = f" and {len(left) - _MOST_NAMED} more" if len(left) > _MOST_NAMED else ""
        edit.note(
            f"{percent} of the weights' elements are in no pair and stay whole: {named}{others}. "
            "To split them too, use vocab=true, or add --shard and search=true"
        )
