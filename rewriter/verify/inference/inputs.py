"""Made-up inputs for an inference model."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...ir import Program, Shape, Var
from ...ir.numbers import NUMPY_TYPES, Array
from ...simulate.samples import Batch
from ..made_up import Domain, domain_of, made_up

RUNS = 4
# For the sizes that the files leave open, other than the batch's: (of an image's height, of its width, of any other).
# Detectors need multiples of 32, and a table of positions may be short.
_OPEN_SIZES = (64, 96, 12), (32, 32, 4), (224, 224, 32), (320, 320, 1)


def sized(feeds: Sequence[Var], batch: int) -> Iterator[tuple[Var, ...]]:
    """The feeds with every size fixed, in each of the ways that are worth a try."""
    fixed = [var.shape[0] for var in feeds if var.shape and var.shape[0] > 0]
    ways = (
        tuple(_closed(var.shape, count, sizes) for var in feeds)
        for count in dict.fromkeys([batch, *fixed, 1])
        for sizes in _OPEN_SIZES
    )
    for shapes in dict.fromkeys(ways):
        yield tuple(var.replace(shape=shape) for var, shape in zip(feeds, shapes))


def _closed(shape: Shape, batch: int, sizes: tuple[int, int, int]) -> Shape:
    height, width, other = sizes
    usual = [batch, *[other] * (len(shape) - 1)]
    if len(shape) == 4:
        usual[1:] = (height, width, 3) if 0 < shape[3] <= 4 else (3, height, width)
    return tuple(size if size >= 0 else fill for size, fill in zip(shape, usual))


def made_up_batches(program: Program, feeds: Sequence[Var], seed: int) -> list[Batch]:
    """Floats are between 0 and 1 in the first run, and then normal: plain, in patches, and in one band."""
    random = np.random.default_rng(seed)
    batches: list[Batch] = [{} for _ in range(RUNS)]
    for var in feeds:
        domain = domain_of(program, var)
        runs = [made_up(each, var.shape, 0.7, random) for each in (domain.positive(), domain, domain, domain)]
        if domain == Domain():
            runs[2:] = _in_patches(runs[2], random), _in_a_band(runs[3])
        for batch, values in zip(batches, runs, strict=True):
            batch[var.name] = np.asarray(values, NUMPY_TYPES[var.dtype])
    return batches


def _in_patches(noise: Array, random: np.random.Generator) -> Array:
    """Trained networks respond to edges and areas, and pooling averages plain noise away."""
    for axis, size in list(enumerate(noise.shape))[1:]:
        starts = np.where(random.random(size) < 0.2, np.arange(size), 0)
        noise = noise.take(np.maximum.accumulate(starts), axis) if size > 16 or noise.ndim > 3 else noise
    return noise


def _in_a_band(noise: Array) -> Array:
    """A detector finds nothing unless something stands out from a background."""
    for axis, size in list(enumerate(noise.shape))[1:-1]:
        if size >= 16:
            strength = np.where(abs(np.arange(size) - size / 2) <= size / 8, 1, 0.01)
            return np.asarray(noise * strength.reshape(-1, *[1] * (noise.ndim - axis - 1)))
    return noise
