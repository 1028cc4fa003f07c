"""Three ways to cut the forward pass into the segments that are replayed. A segment is a range of forward ops."""

import heapq
import re
from itertools import accumulate, groupby, pairwise

from .forward import Forward

_MARK = re.compile(r"/auto_parallel/rc_\d+")
_EXCLUDED = "exclude_rc"
_SEARCH_STEPS = 14


def between(forward: Forward, checkpoints: set[str]) -> list[range]:
    """What follows the last checkpoint is needed at once, so it is no segment."""
    cuts = [index + 1 for index, op in enumerate(forward.ops) if not checkpoints.isdisjoint(op.writes)]
    return _ranges([0, *cuts])


def marked(forward: Forward) -> list[range]:
    """The segments that Paddle marked in op_namescope. An op that a pass inserted goes with the op after it."""
    marks: list[str | None] = []
    for op in reversed(forward.ops):
        match = _MARK.search(op.attr("op_namescope", ""))
        marks.append(match[0] if match else marks[-1] if op.origin is not None and marks else None)
    runs = ((mark, [index for index, _ in run]) for mark, run in groupby(enumerate(reversed(marks)), lambda e: e[1]))
    return [range(indices[0], indices[-1] + 1) for mark, indices in runs if mark is not None]


def excluded(forward: Forward) -> set[str]:
    """What the ops under Paddle's exclude_ops_in_recompute make."""
    return {name for op in forward.ops if _EXCLUDED in op.attr("op_namescope", "") for name in op.writes}


def best(forward: Forward) -> list[range]:
    """The cuts with the lowest peak. A segment's peak is its activations and the checkpoints before it."""
    made = [0] * len(forward.ops)
    crossing = [0] * (len(forward.ops) + 2)
    for name, op in forward.maker.items():
        index, size = forward.index[op], forward.nbytes(name)
        if name in forward.needed:
            made[index] += size
        if forward.last_read[name] > index:
            crossing[index + 1] += size
            crossing[forward.last_read[name] + 1] -= size
    stored, cost = [0, *accumulate(made)], list(accumulate(crossing))
    low, high, cuts = 0, stored[-1], [0]
    for _ in range(_SEARCH_STEPS):
        middle = (low + high) // 2
        if (found := _cuts_within(middle, stored, cost)) is None:
            low = middle
        else:
            high, cuts = middle, found
    return _ranges(cuts)


def _cuts_within(peak: int, stored: list[int], cost: list[int]) -> list[int] | None:
    """Cuts that keep to the peak, with the last as early as can be. `stored` is cumulative; `cost` is each cut's."""
    previous: dict[int, int] = {}
    starts = [(0, 0)]  # the checkpoints' bytes up to a cut, and that cut
    for cut in range(1, len(stored)):
        while starts and starts[0][0] + stored[cut] - stored[starts[0][1]] > peak:
            heapq.heappop(starts)
        if not starts:
            return None
        total, previous[cut] = starts[0][0] + cost[cut], starts[0][1]
        if total + stored[-1] - stored[cut] <= peak:
            cuts = [cut]
            while cuts[-1]:
                cuts.append(previous[cuts[-1]])
            return cuts[::-1]
        heapq.heappush(starts, (total, cut))
    return None


def _ranges(cuts: list[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(cuts)]
