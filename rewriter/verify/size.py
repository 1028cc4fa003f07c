"""Refuse at once what is too large to simulate."""

from .. import ops as table
from ..errors import MeshpassError
from ..ir import Program
from ..syntax import format_size
from .feeds import Feeds

MOST_BYTES = 8 * 10**9
MOST_SECONDS = 15 * 60
# Rough speeds of numpy on one core.
_FLOPS, _ELEMENTS, _OPS = 1e10, 1e8, 2e4


def require_feasible(serial: Program, rank: Program, ranks: int, micro_steps: int, feeds: Feeds, updates: int) -> None:
    batch = feeds.samples
    (serial_bytes, serial_seconds), (rank_bytes, rank_seconds) = _cost(serial, batch), _cost(rank, batch)
    memory = serial_bytes * 2 * feeds.count + rank_bytes * ranks
    seconds = 2 * updates * (serial_seconds * feeds.count + rank_seconds * ranks * micro_steps)
    if memory > MOST_BYTES or seconds > MOST_SECONDS:
        raise MeshpassError(
            f"this job is too large to simulate: it would take about {format_size(memory)} and {seconds / 60:.0f} "
            f"minutes, where the limits are {format_size(MOST_BYTES)} and {MOST_SECONDS // 60} minutes. Nothing was "
            "verified. Run `check` on this job, and verify the same passes on fewer layers, ranks or samples"
        )


def require_feasible_runs(programs: list[Program], batch: int, runs: int) -> None:
    """For inference models, each of which runs this often."""
    sizes, times = zip(*(_cost(program, batch) for program in programs))
    if sum(sizes) > MOST_BYTES or runs * sum(times) > MOST_SECONDS:
        raise MeshpassError(
            f"these models are too large to simulate: it would take about {format_size(sum(sizes))} and "
            f"{runs * sum(times) / 60:.0f} minutes, where the limits are {format_size(MOST_BYTES)} and "
            f"{MOST_SECONDS // 60} minutes. Nothing was verified. Use fewer or smaller inputs, or cut both models"
        )


def _cost(program: Program, batch: int) -> tuple[int, float]:
    """Bytes and seconds for one run. The simulator keeps every value of a run, as float32."""
    elements = sum(var.elements(batch) for var in program.all_vars())
    seconds = elements / _ELEMENTS
    for block in program.blocks:
        variables = program.visible(block.index)
        seconds += sum((table.flops(op, variables, batch) or 0) / _FLOPS + 1 / _OPS for op in block.ops)
    return 4 * elements, seconds
