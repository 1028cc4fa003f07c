"""All ranks of a job in one process, taking turns: Paddle runs their ops, and numpy their collectives."""

import json
import math
from pathlib import Path

import numpy as np

from support import collectives, descs
from support.descs import JobFault
from support.rank import Rank

LOSS_ROLE = 256


def loss_name(program):
    (op,) = (op for op in program.blocks[0].ops if descs.attribute(op, "op_role") == LOSS_ROLE)
    return descs.outputs(op)["Out"][0]


class Cluster:
    """A job folder, or a folder with a serial main and startup, after startup has run.

    With `seeded=False` every rank draws its own random initial values.

    ranks            `ranks[1][name]` reads or writes one rank's variable
    log              a `collectives.Call` for each group's collective in main so far; `startup_log` for startup
    on_feed          if set, called as `(rank number, feed)` before each micro-step; may change the dict's arrays
    on_collective    if set, called as `(call, results)`; may change the arrays that the group's members receive
    """

    def __init__(self, folder, seeded=True):
        folder = Path(folder)
        manifest = folder / "meshpass.json"
        self.manifest = json.loads(manifest.read_text()) if manifest.exists() else {}
        self.mesh = self.manifest.get("mesh", {})
        self.micro_steps = self.manifest.get("micro_steps", 1)
        size = math.prod(self.mesh.values())
        self.ranks = [Rank(folder if size == 1 else folder / f"rank{number}", seeded) for number in range(size)]
        self.loss = self.manifest.get("loss") or loss_name(self.ranks[0].main)
        self.on_feed = self.on_collective = None
        self.startup_log = self._run("startup")
        self.log = []

    def position(self, number, axis):
        """Where a rank lies along a mesh axis; 0 if the job is not split over it."""
        return dict(zip(self.mesh, np.unravel_index(number, list(self.mesh.values()) or [1]))).get(axis, 0)

    def step(self, batch, split=True):
        """One update, and its mean loss. With `split=False` each replica and micro-step sees the whole batch."""
        parts = divide(batch, self.micro_steps) if split else [batch] * self.micro_steps
        return float(np.mean([self.micro_step(part, split) for part in parts]))

    def micro_step(self, batch, split=True):
        """One run of main, with the batch divided among the replicas. Returns the mean loss."""
        replicas = self.mesh.get("dp", 1)
        shares = divide(batch, replicas) if split else [batch] * replicas
        for number, rank in enumerate(self.ranks):
            feed = {name: values.copy() for name, values in shares[self.position(number, "dp")].items()}
            if self.on_feed:
                self.on_feed(number, feed)
            rank.drop_temporaries()
            for name, values in feed.items():
                if rank.dtype(name) != values.dtype.name:
                    raise JobFault(f"the feed {name} is {values.dtype}, but is declared {rank.dtype(name)}")
                rank[name] = values
        self.log += self._run("main")
        return float(np.mean([rank[self.loss].item() for rank in self.ranks if self.loss in rank.variables]))

    def state(self):
        """Every persistable tensor of the serial program, whole. Its replicas must be equal."""
        if "state" in self.manifest:
            return {name: self._assemble(name, entry) for name, entry in self.manifest["state"].items()}
        (rank,) = self.ranks
        return {name: rank[name] for name in sorted(rank.persistable) if name in rank}

    def is_half(self, name):
        """Whether the most precise value of a tensor of the serial program is stored in half."""
        entry = self.manifest.get("state", {}).get(name, {"variable": name, "ranks": [0]})
        return self.ranks[entry["ranks"][0]].dtype(entry["variable"]) in ("float16", "bfloat16")

    def _assemble(self, name, entry):
        axes = [list(self.mesh)[axis] if axis >= 0 else None for axis in entry["dims_mapping"]]
        sizes, pieces = self.mesh | ({"dp": entry["slices"]} if "slices" in entry else {}), {}
        for number in entry["ranks"]:
            piece = self.ranks[number][entry["variable"]]
            first = pieces.setdefault(tuple(self.position(number, axis) % sizes.get(axis, 1) for axis in axes), piece)
            if not np.array_equal(first, piece, equal_nan=True):
                raise JobFault(f"the replicas of {name} differ: see rank {number}")
        counts = [sizes.get(axis, 1) for axis in axes]
        if len(pieces) != math.prod(counts):
            raise JobFault(f"the ranks {entry['ranks']} do not hold every piece of {name}")
        if len(pieces) == 1:
            return piece
        whole = np.empty(np.multiply(piece.shape, counts), piece.dtype)
        for place, piece in pieces.items():
            whole[tuple(slice(i * size, (i + 1) * size) for i, size in zip(place, piece.shape))] = piece
        for dim, sections in enumerate(entry.get("sections", ())):
            edges = np.cumsum(sections)[:-1] * piece.shape[dim] // sum(sections)
            by_rank = [np.split(shard, edges, dim) for shard in np.split(whole, counts[dim], dim)]
            whole = np.concatenate([part for section in zip(*by_rank) for part in section], dim)
        return whole

    def _run(self, which):
        """Run every rank to its end, and return the collectives that took place."""
        runs = [rank.run(which) for rank in self.ranks]
        waits_at = [next(run, None) for run in runs]
        calls = []
        while any(op is not None for op in waits_at):
            group = self._ready_group(waits_at)
            calls.append(self._exchange(group, waits_at))
            for number in group:
                waits_at[number] = next(runs[number], None)
        return calls

    def _ready_group(self, waits_at):
        """A group whose members all wait on its ring."""
        rings = [None if op is None else descs.attribute(op, "ring_id") for op in waits_at]
        for number, ring in enumerate(rings):
            if ring is not None:
                groups = [group for group in self.manifest.get("rings", {}).get(str(ring), []) if number in group]
                if len(groups) != 1:
                    raise JobFault(f"rank {number} uses ring {ring}, but is in {len(groups)} of its groups")
                if all(rings[member] == ring for member in groups[0]):
                    return groups[0]
        doing = ["has finished" if op is None else f"waits at {descs.describe(op)}" for op in waits_at]
        raise JobFault("the job would hang: " + "; ".join(f"rank {n} {what}" for n, what in enumerate(doing)))

    def _exchange(self, group, waits_at):
        calls, sent, targets = {}, [], []
        for number in group:
            rank, op = self.ranks[number], waits_at[number]
            source, target = collectives.source_and_target(op)
            sent.append(rank[source])
            targets.append(target)
            calls[number] = collectives.call_of(op, group, sent[-1].shape, rank.dtype(source))
        call = calls[group[0]]
        if any(other != call for other in calls.values()):
            raise JobFault(f"the ranks disagree at {descs.describe(waits_at[group[0]])}: {calls}")
        results = collectives.results(call, sent)
        if self.on_collective:
            self.on_collective(call, results)
        for number, target, result in zip(group, targets, results):
            self.ranks[number][target] = result
        return call


def divide(batch, count):
    """The batch as `count` equal batches."""
    columns = {name: np.split(values, count) for name, values in batch.items()}
    return [{name: parts[i] for name, parts in columns.items()} for i in range(count)]
