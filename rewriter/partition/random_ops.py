"""Random ops: ranks that hold the same values must draw the same numbers, and ranks that hold shards must not."""

from .. import ops as table
from ..analysis.propagation import Propagation
from ..analysis.randomness import draws_anew, shared_seed
from ..errors import MeshpassError
from ..ir import Op, ProcessGroup, Role, build
from ..ir.edit import Edit, ProgramEdit
from ..ir.layout import axes_of
from ..ops import Trait
from .model import ModelPartition
from .reshard import Resharder


def agree_on_draws(partition: ModelPartition) -> None:
    edit, propagation, groups = partition.edit, partition.propagation, partition.groups
    main, flow = edit.main, propagation.step.flow
    for op in (op for block in main.program.blocks[1:] for op in block.ops):
        if draws_anew(op):
            raise MeshpassError(f"{op} draws random numbers in a sub-block, where ranks cannot agree. Give it a seed")
    seeds: dict[str, str] = {}
    for op in flow.ops:
        if not draws_anew(op, flow) or _seeds_dropouts(op, propagation):
            continue
        if table.has(op, Trait.TAKES_SEED):
            same = [group for group in groups if group.name not in axes_of(propagation.sharding[op].values())]
            _seed_dropout(edit, op, same, seeds, propagation)
        elif table.has(op, Trait.DROPS_INSIDE):
            _require_shards(op, groups, propagation)
        elif table.row(op.type).draws or any(propagation.vars[name].persistable for name in op.writes):
            raise MeshpassError(f"{op} keeps random state that ranks cannot share. Give it a seed, or no dropout")
        elif table.is_known(op.type):  # `unknown_ops.py` shares the results of the others
            shared = Resharder(main, partition.mesh, op.role & ~Role.LOSS).from_first(main.current(op).writes, groups)
            main.after(op, shared, "every rank of the group gets the same draw", first=True)


def advancing_rng(startup: ProgramEdit, op: Op) -> list[Op]:
    """For a rank that skips an initialiser: its draw, if it makes one, into variables that nothing reads.

    Ranks that call paddle.seed alike and skipped different draws would give two parameters the same values.
    """
    if op.reads or not draws_anew(op):
        return []
    return [op.renamed({}, {name: startup.temporary(f"{name}.unused", startup.vars[name]).name for name in op.writes})]


def _require_shards(op: Op, groups: list[ProcessGroup], propagation: Propagation) -> None:
    """Its gradient op draws the mask again, from a seed on the host, which a collective on a GPU cannot carry."""
    for group in groups:
        if group.name not in propagation.sharding[op].values():
            raise MeshpassError(
                f"{op} would run whole on each rank of {group.name}, and they cannot agree on its dropout. Choose a "
                "mesh that divides its key heads, or give it a fixed_seed_offset or no dropout"
            )


def _seeds_dropouts(op: Op, propagation: Propagation) -> bool:
    readers = propagation.step.flow.readers(op.writes[0]) if table.has(op, Trait.DRAWS_SEED) else []
    return bool(readers) and all(shared_seed(reader) == op.writes[0] for reader in readers)


def _seed_dropout(
    edit: Edit, op: Op, same: list[ProcessGroup], seeds: dict[str, str], propagation: Propagation
) -> None:
    main, given = edit.main, shared_seed(op)
    source = propagation.step.flow.producer(given, op) if given else None
    if given and (source is None or not _seeds_dropouts(source, propagation)):
        return  # other ops use its seed too, so that is broadcast as any draw is
    if given and not same:
        return
    key = given or op.outputs["Out"][0]
    if key not in seeds:
        seeds[key] = _shared_counter(edit, source or op, key, same) if same else _own_seed(edit, op, key)
        if source is not None:
            main.remove(source, "each rank would draw another seed")
    current = main.current(op)
    reason = "the same mask on every rank of the group" if same else "another mask for each shard"
    main.change(op, current.replace(inputs={**current.inputs, "Seed": (seeds[key],)}), reason)


def _own_seed(edit: Edit, op: Op, name: str) -> str:
    """Without it, ranks that call paddle.seed alike would drop the same places of their shards."""
    seed = edit.main.temporary(f"{name}.seed", build.SEED)
    edit.main.before(op, [build.draw_seed(seed.name, on_cpu=True)], "each shard draws a mask of its own")
    return seed.name


def _shared_counter(edit: Edit, anchor: Op, name: str, same: list[ProcessGroup]) -> str:
    """A seed that is drawn once and counts up, so that no step has to send it.

    It lives on the host, since dropout would wait for a seed on a GPU. Only its first value passes through the device.
    """
    seed = edit.main.temporary(f"{name}.counter", build.SEED, persistable=True)
    edit.startup.declare(seed)
    first = edit.startup.temporary(f"{name}.first_seed", build.SEED).name
    shared = Resharder(edit.startup, edit.job.mesh, Role.FORWARD).from_first([first], same)
    ops = [build.draw_seed(first, on_cpu=False), *shared, build.to_host(first, seed.name, Role.FORWARD)]
    edit.startup.append(ops, "a dropout seed for the whole group")
    advance = build.increment(seed.name, Role.FORWARD)
    edit.main.before(anchor, [advance], "a new mask at each step")
    return seed.name
