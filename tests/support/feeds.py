"""Seeded batches for a saved program."""

from pathlib import Path

import numpy as np

from support import descs

STEPS, BATCH = 3, 16
# Op type -> the input, and its dimension, that an integer feed indexes
INDEXED = {"lookup_table_v2": ("W", 0), "softmax_with_cross_entropy": ("Logits", -1)}


def made_up(program):
    """{feed name: array of [step, batch, ...]}. Integers fit every embedding table and classifier in the program."""
    variables = descs.visible_variables(program, program.blocks[0])
    sizes = []
    for op in program.blocks[0].ops:
        if op.type in INDEXED:
            slot, dimension = INDEXED[op.type]
            sizes.append(descs.tensor_of(variables[descs.inputs(op)[slot][0]]).dims[dimension])
    sizes = [size for size in sizes if size > 0]
    random = np.random.default_rng(0)
    feeds = {}
    for name in sorted(name for name, variable in variables.items() if variable.need_check_feed):
        dtype = descs.dtype_of(variables[name])
        shape = [STEPS, *(BATCH if size < 0 else size for size in descs.tensor_of(variables[name]).dims)]
        values = random.normal(size=shape) if "float" in dtype else random.integers(min(sizes, default=2), size=shape)
        feeds[name] = values.astype(dtype)
    return feeds


def batches(folder):
    """A {feed name: array} for each step: from the folder's feeds.npz, or made up if it has none."""
    saved = Path(folder) / "feeds.npz"
    feeds = dict(np.load(saved)) if saved.exists() else made_up(descs.load(Path(folder) / "main.pdmodel"))
    return [dict(zip(feeds, step)) for step in zip(*feeds.values())]
