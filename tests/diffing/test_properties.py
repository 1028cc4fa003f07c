import random
from collections import Counter
from dataclasses import replace
from importlib.resources import files

import pytest

from meshpass.ir import Program
from meshpass.proto import read_program
from support.sketch import diff_of, op, program, runs

SEEDS = range(150)


def random_op(rng, names, fresh):
    inputs = rng.choices(names, k=rng.randrange(3))
    out = rng.choice(names) if rng.random() < 0.15 else fresh
    names.append(out)
    return op(rng.choice(["add", "mul", "relu"]), out, *inputs, axis=rng.randrange(2))


def random_blocks(rng):
    names = ["x", "w1", "w2"]
    blocks = [[random_op(rng, names, f"t{block}_{i}") for i in range(rng.randrange(1, 25))] for block in range(3)]
    for block in (1, 2):
        owner = blocks[rng.randrange(block)]
        owner.insert(rng.randrange(len(owner) + 1), runs(block))
    return blocks, names


def renumbered(original, rng):
    """Shuffles the temporaries' names among themselves, so that each name misleads."""
    names = [var.name for var in original.vars.values() if not (var.persistable or var.is_feed)]
    new = dict(zip(names, rng.sample(names, len(names))))
    blocks = []
    for block in original.blocks:
        variables = [var.replace(name=new.get(name, name)) for name, var in block.vars.items()]
        ops = tuple(made.renamed(new, new) for made in block.ops)
        blocks.append(replace(block, vars={var.name: var for var in variables}, ops=ops))
    return Program(tuple(blocks))


def example(name):
    return read_program((files("meshpass.examples") / name / "main.pdmodel").read_bytes())


def test_renumbering_is_no_change():
    for seed in SEEDS:
        rng = random.Random(seed)
        original = program(*random_blocks(rng)[0])
        assert not diff_of(original, renumbered(original, rng)), seed


def test_every_op_is_accounted_for_after_random_edits():
    for seed in SEEDS:
        rng = random.Random(seed)
        blocks, names = random_blocks(rng)
        before = program(*blocks)
        for step in range(rng.randrange(1, 8)):
            source, target = rng.choice(blocks), rng.choice(blocks)
            taken = source.pop(rng.randrange(len(source))) if source and rng.random() < 0.7 else None
            put = taken.with_attrs({"axis": rng.randrange(3)}) if taken else random_op(rng, names, f"new{step}")
            if rng.random() < 0.7:
                target.insert(rng.randrange(len(target) + 1), put)
        after = renumbered(program(*blocks), rng) if seed % 2 else program(*blocks)

        diff = diff_of(before, after)
        old = [change.op if change.kind == "removed" else change.before for change in diff.ops]
        assert Counter(filter(None, old)) == Counter(before.all_ops()), seed
        assert Counter(change.op for change in diff.ops if change.kind != "removed") == Counter(after.all_ops()), seed
        kinds = Counter(entry["kind"] for entry in diff.to_json()["changes"])
        assert kinds["inserted"] - kinds["removed"] == len(list(after.all_ops())) - len(list(before.all_ops())), seed


@pytest.mark.parametrize("name", ["mlp", "gpt"])
def test_one_edit_in_a_renumbered_model_is_all_that_shows(name):
    rng = random.Random(0)
    original = example(name)
    assert not diff_of(original, renumbered(original, rng))
    for position in rng.sample(range(len(original.ops)), 8):
        ops = list(original.ops)
        ops[position] = ops[position].replace(type="custom")
        edited = Program((replace(original.blocks[0], ops=tuple(ops)), *original.blocks[1:]))
        diff = diff_of(original, renumbered(edited, rng))
        assert [(change.kind, change.position) for change in diff.changes] == [("changed", position)]
        assert not diff.variables
