"""Random ops: ranks that hold the same values must draw the same numbers, and ranks that hold parts must not."""

from meshpass.analysis.propagation import Layout
from meshpass.analysis.randomness import draws_anew, shared_seed
from meshpass.errors import MeshpassError
from meshpass.ir import Guard, Op, Role, Span, build, make_op
from meshpass.ir.edit import Edit


def agree_on_draws(edit: Edit, layout: Layout, spans: list[Span]) -> None:
    main, flow = edit.main, layout.step.flow
    for op in (op for block in main.program.blocks[1:] for op in block.ops):
        if draws_anew(op):
            raise MeshpassError(f"{op} draws random numbers in a sub-block, where ranks cannot agree. Give it a seed")
    seeds: dict[str, str] = {}
    for op in flow.ops:
        if not draws_anew(op, flow) or _seeds_dropouts(op, layout):
            continue
        if op.type == "dropout":
            same = [span for span in spans if span.name not in layout.cuts[op].values()]
            _seed_dropout(edit, op, same, seeds, layout)
        elif op.type == "rnn" or any(layout.vars[name].persistable for name in op.writes):
            raise MeshpassError(f"{op} keeps random state that ranks cannot share. Give it a seed, or no dropout")
        else:
            current, role = main.current(op), op.role & ~Role.LOSS
            shared = [build.broadcast(name, Guard(span, 0), role) for name in current.writes for span in spans]
            main.after(op, shared, "every rank of the group gets the same draw", first=True)


def _seeds_dropouts(op: Op, layout: Layout) -> bool:
    readers = layout.step.flow.readers(op.writes[0]) if op.type == "seed" else []
    return bool(readers) and all(shared_seed(reader) == op.writes[0] for reader in readers)


def _seed_dropout(edit: Edit, op: Op, same: list[Span], seeds: dict[str, str], layout: Layout) -> None:
    main, given = edit.main, shared_seed(op)
    source = layout.step.flow.producer(given, op) if given else None
    if given and (source is None or not _seeds_dropouts(source, layout)):
        return  # other ops use its seed too, so that is broadcast as any draw is
    if given and not same:
        return
    key = given or op.outputs["Out"][0]
    if key not in seeds:
        seeds[key] = _shared_counter(edit, source or op, key, same) if same else _own_seed(edit, op, key)
        if source is not None:
            main.remove(source, "each rank would draw another seed")
    current = main.current(op)
    reason = "the same mask on every rank of the group" if same else "another mask for each part"
    main.change(op, current.replace(inputs={**current.inputs, "Seed": (seeds[key],)}), reason)


def _own_seed(edit: Edit, op: Op, name: str) -> str:
    """Without it, ranks that call paddle.seed alike would drop the same places of their parts."""
    seed = edit.main.temporary(f"{name}.seed", build.SEED)
    edit.main.before(op, [build.draw_seed(seed.name, on_cpu=True)], "each part draws a mask of its own")
    return seed.name


def _shared_counter(edit: Edit, anchor: Op, name: str, same: list[Span]) -> str:
    """A seed that is drawn once and counts up, so that no step has to send it.

    It lives on the host, since dropout would wait for a seed on a GPU. Only its first value passes through the device.
    """
    seed = edit.main.temporary(f"{name}.counter", build.SEED, persistable=True)
    edit.startup.declare(seed)
    first = edit.startup.temporary(f"{name}.first_seed", build.SEED).name
    shared = [build.broadcast(first, Guard(span, 0), Role.FORWARD) for span in same]
    ops = [build.draw_seed(first, on_cpu=False), *shared, build.to_host(first, seed.name, Role.FORWARD)]
    edit.startup.append(ops, "a dropout seed for the whole group")
    advance = make_op("increment", {"X": seed.name}, {"Out": seed.name}, Role.FORWARD, step=1.0, op_device="cpu")
    edit.main.before(anchor, [advance], "a new mask at each step")
    return seed.name
