"""A list of ranks, written by the ends of its runs."""

from collections.abc import Sequence
from itertools import groupby, pairwise

_FEWEST_REPEATS = 5
_MOST_PARTS = 8


def ranges_text(ranks: Sequence[int]) -> str:
    """As in `0-511`, or `0-1, 4-5, ..., 1020-1021` for runs that repeat evenly. `ranks` rise."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    parts: list[str] = []
    at = 0
    while at < len(runs) and len(parts) < _MOST_PARTS:
        count = _repeats(runs[at:])
        first, last = _run_text(runs[at]), _run_text(runs[at + count - 1])
        parts.append(first if count == 1 else f"{first}, {_run_text(runs[at + 1])}, ..., {last}")
        at += count
    left = sum(map(len, runs[at:]))
    return ", ".join(parts) + (f" and {left:,} more" if left else "")


def _repeats(runs: list[list[int]]) -> int:
    """How many runs from the first on are equally long and evenly spaced, or 1 if they are few."""
    count = 1
    for run, following in pairwise(runs):
        if len(following) != len(run) or following[0] - run[0] != runs[1][0] - runs[0][0]:
            break
        count += 1
    return count if count >= _FEWEST_REPEATS else 1


def _run_text(run: list[int]) -> str:
    return f"{run[0]}-{run[-1]}" if run[1:] else str(run[0])
