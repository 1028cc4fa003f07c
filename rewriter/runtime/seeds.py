"""A rank's random numbers, as a function of one seed and the position in training.

So replicas draw different masks, and a checkpoint needs only that seed to go on as if training had never stopped.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import ops as table
from ..analysis.randomness import draws_anew, shared_seed
from ..ir import Program
from ..ir.attrs import DIMS_MAPPING
from ..ir.manifest import Manifest
from ..ops import Trait
from .backend import core, paddle

_LARGEST = 2**30  # of a seed, which is an int32 that the program may add to


class Seeds:
    """Paddle's `seed` op ignores `paddle.seed`. `main` is the program without those ops: `at` sets their results."""

    def __init__(self, main: Program, manifest: Manifest, rank: int) -> None:
        mesh = manifest.mesh
        self.seed: int = core.default_cpu_generator().initial_seed()
        self._replica = mesh.replicas.position(rank)
        # A dropout inside an op takes no seed from us, and its shards need masks of their own. The job itself makes
        # ranks agree on any draw that they share.
        shared = (self._replica, manifest.stage_of(rank)) if manifest.stages else self._replica
        self._stream = rank if any(map(draws_anew, table.having(main.ops, Trait.DROPS_INSIDE))) else shared
        draws = {op for op in main.ops if table.has(op, Trait.DRAWS_SEED) and draws_anew(op)}
        drawn = {name: main.vars[name].replace(persistable=True) for op in draws for name in op.writes}
        self.main = main.with_top(vars=main.vars | drawn, ops=tuple(op for op in main.ops if op not in draws))
        # Ranks get the same value of a seed variable where they have the same key for it.
        self._keys: dict[str, object] = dict.fromkeys(drawn, rank)
        for op in main.ops:
            counter = main.vars.get(shared_seed(op) or "")
            if counter is not None and counter.persistable and counter.inserted:
                dim_groups = mesh.dim_groups(main.vars[op.outputs["Out"][0]].attr(DIMS_MAPPING, ()))
                self._keys[counter.name] = self._replica, [group.position(rank) for group in dim_groups if group]

    @contextmanager
    def at(self, moment: object, scope: Any, generators: list[Any]) -> Iterator[None]:
        """Seed one run. The script's own random numbers go on afterwards as if there had been none."""
        for name, key in self._keys.items():
            value = np.array([self._derive(moment, key, name)], np.int32)
            scope.var(name).get_tensor().set(value, paddle.CPUPlace())
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(self._derive(moment, self._stream))
        try:
            yield
        finally:
            for generator, state in zip(generators, states):
                generator.set_state(state)

    def _derive(self, *key: object) -> int:
        """Never 0, which Paddle takes to mean a new draw."""
        digest = hashlib.sha256(repr((self.seed, key)).encode()).digest()
        return 1 + int.from_bytes(digest, "little") % _LARGEST
