"""Train a job and its serial program in real Paddle, and require the same result."""

import functools
from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from support import descs, feeds
from support.cluster import Cluster

# Precision -> (relative error of a loss, error of a tensor over the distance that it moved)
TOLERANCES = {"float32": (1e-5, 1e-3), "float16": (5e-3, 5e-2), "bfloat16": (4e-2, 2.5e-1)}
HALF_STEPS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


@dataclass(frozen=True)
class SerialRun:
    batches: list
    losses: list
    start: dict
    end: dict
    yardsticks: dict

    def limit(self, name, tolerance):
        """A tensor that barely moves is still stored with float32's own rounding."""
        return tolerance * self.yardsticks[name] + np.finfo("float32").eps * distance(self.end[name], 0)


def distance(a, b):
    return float(np.linalg.norm(np.ravel(a).astype("float64") - np.ravel(b)))


def yardsticks(program, start, end):
    """How far each tensor moved.

    Some gradients are zero but for rounding, such as that of a bias before a softmax. So the tensors in one slot of
    the optimizer ops (all parameters, all first moments) count as having moved at least a fifth of their median.
    """
    moved = {name: distance(start[name], end[name]) for name in start}
    by_slot = defaultdict(set)
    for reads in map(descs.inputs, descs.every_op(program)):
        if "Param" in reads:
            for slot, names in reads.items():
                by_slot[slot].update(moved.keys() & names)
    for names in filter(None, by_slot.values()):
        least = np.median([moved[name] for name in names]) / 5
        moved |= {name: max(moved[name], least) for name in names}
    return moved


@functools.cache
def serial_run(folder):
    cluster, batches = Cluster(folder), feeds.batches(folder)
    start = cluster.state()
    losses = [cluster.step(batch) for batch in batches]
    end = cluster.state()
    assert np.isfinite(losses).all(), f"the serial program diverges: {losses}"
    assert any(distance(start[name], end[name]) for name in start), "the serial program trains nothing"
    return SerialRun(batches, losses, start, end, yardsticks(cluster.ranks[0].main, start, end))


def assert_trains_alike(serial_folder, job_folder, precision="float32", *, split=True, ignore=(), mean_loss=True):
    """Compare the losses and every persistable tensor. Returns the job's trained Cluster.

    Batch norm depends on the batch it sees: `split=False` feeds every replica and micro-step the whole one.
    `ignore` holds globs for the tensors that are meant to differ. Without `mean_loss`, the losses of the shares do not
    average to that of the batch, and are not compared.
    """
    loss_tolerance, tolerance = TOLERANCES[precision]
    serial, job = serial_run(Path(serial_folder)), Cluster(job_folder)
    names = [name for name in serial.end if not any(fnmatchcase(name, glob) for glob in ignore)]

    start = job.state()
    missing = [name for name in names if name not in start]
    assert not missing, f"the job's state lacks {missing}"
    rounded = [name for name in names if job.is_half(name) and not distance(serial.start[name], serial.end[name])]
    names = [name for name in names if name not in rounded]
    for name in names:
        np.testing.assert_array_equal(start[name], serial.start[name], f"{name} starts differently", strict=True)

    losses = [job.step(batch, split) for batch in serial.batches]
    end, faults = job.state(), []
    for name in rounded:  # a frozen parameter that is stored in half has no master
        np.testing.assert_allclose(end[name], serial.end[name], rtol=HALF_STEPS[precision], atol=2.0**-24)
    for name in names:
        error, yardstick = distance(end[name], serial.end[name]), serial.yardsticks[name]
        if not error <= serial.limit(name, tolerance):
            faults.append(f"{name} is off by {error:.3g} after moving {yardstick:.3g}")
    if mean_loss and not np.allclose(losses, serial.losses, rtol=loss_tolerance, atol=0):
        faults.insert(0, f"the losses are {losses}, not {serial.losses}")
    assert not faults, f"the job trains differently, in {len(faults)} places:\n" + "\n".join(faults[:10])
    return job


def unrepeatable(serial_folder, precision, runs=6):
    """What the serial program itself does not repeat within the limits, from parameters that are one rounding off.

    Returns whether that holds for its losses, and the tensors for which it does.
    """
    loss_tolerance, tolerance = TOLERANCES[precision]
    serial, step = serial_run(Path(serial_folder)), HALF_STEPS.get(precision, np.finfo("float32").eps)
    random, diverges, names = np.random.default_rng(0), False, set()
    for _ in range(runs):
        cluster = Cluster(serial_folder)
        (rank,) = cluster.ranks
        for name in (var.name for var in rank.main.blocks[0].vars if var.is_parameter):
            value = rank[name]
            rank[name] = np.asarray(value * (1 + random.uniform(-step, step, value.shape)), value.dtype)
        start = cluster.state()
        losses = [cluster.step(batch) for batch in serial.batches]
        for name, end in cluster.state().items():
            diverges |= not np.isfinite(end).all()
            if distance(end - (start[name] - serial.start[name]), serial.end[name]) > serial.limit(name, tolerance):
                names.add(name)
        diverges |= not np.allclose(losses, serial.losses, rtol=loss_tolerance, atol=0)
    return diverges, sorted(names)
