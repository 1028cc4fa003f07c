"""Random numbers: the same on both sides where Paddle's seeds allow it, and different where they do not."""

import zlib
from collections.abc import Hashable, Iterable
from itertools import count

import numpy as np

from .. import ops as table
from ..emit.annotations import annotated_sharding
from ..ir import Mesh, Op, Shape
from ..ir.numbers import Array
from ..ir.shards import shard_index, shard_number, whole_shape
from ..ops import Trait
from ..simulate.machine import Machine


def _uniform(key: Hashable, shape: Shape) -> Array:
    values = np.random.default_rng(zlib.crc32(repr(key).encode())).random(shape)
    return np.clip(np.asarray(values), 2.0**-32, 1 - 2.0**-32)


def _result(op: Op) -> str:
    return op.output("Out") or op.writes[0]


class Draws:
    """Each place in the model (an op, a step, a micro-batch) has one agreed draw, and its first run gets it.

    As in Paddle, another run with the same seed repeats a draw, and one with another seed does not. So a replay with
    a new seed, replicas that disagree, and a mask that never changes all come out differently from the serial run.
    """

    def __init__(self, seed: int, mesh: Mesh, common: Iterable[Op] = ()) -> None:
        """The serial ops in `common` draw once for the whole batch, so all micro-batches get one draw from them."""
        self.seed, self.mesh = seed, mesh
        self._common = {_result(op) for op in common}
        self.moments: dict[int, tuple[int, int]] = {}  # by rank: the step and the micro-batch; none in startup
        self.apart = False  # during startup, whether each rank draws values of its own
        self._fresh = count()
        self._by_seed: dict[Hashable, Array] = {}
        self._taken: set[Hashable] = set()

    def __call__(self, machine: Machine, op: Op, shape: Shape) -> Array:
        var = machine.variables.get(_result(op))
        serial = var and var.identity.stands_for
        fixed = op.attr("seed", 0) if op.attr("fix_seed", True) else 0
        if table.has(op, Trait.DRAWS_SEED) and not fixed:
            return self._anew(shape)
        if machine.rank not in self.moments:
            return _uniform((self.seed, serial, machine.rank) if self.apart else (self.seed, fixed or serial), shape)
        given = table.seed_input(op)
        if fixed and given is None:
            return _uniform((self.seed, fixed), shape)
        seed = tuple(machine.read(given, op).ravel().tolist()) if given else ()
        if seed == (0,):  # which asks for a new draw
            seed = ()
        if seed and (seed, shape) in self._by_seed:
            return self._by_seed[seed, shape]

        sharding = annotated_sharding(self.mesh, var)
        whole = whole_shape(sharding, shape)
        shard = shard_index(sharding, machine.rank, whole)
        place = serial, self.moments[machine.rank]
        claim = place, shard_number(sharding, machine.rank)
        if serial in self._common:
            place = serial, (self.moments[machine.rank][0], 0)
        values = self._anew(shape) if claim in self._taken else _uniform((self.seed, place), whole)[shard]
        self._taken.add(claim)
        if seed:
            self._by_seed[seed, shape] = values
        return np.asarray(values)

    def again(self) -> None:
        """Let the places be drawn for once more, for another run of the same step."""
        self._taken.clear()

    def _anew(self, shape: Shape) -> Array:
        return _uniform((self.seed, "anew", next(self._fresh)), shape)
