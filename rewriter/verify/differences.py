"""How far a recorded run is from the serial one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..analysis.step import Step
from ..ir import DType
from ..ir.numbers import Array
from .recording import Recording
from .result import Mismatch
from .tolerance import describe, distance, finite_norm, moved, storage_error

_PROBE = "the step after the updates"


class Limits(NamedTuple):
    loss: float
    gradient: float  # for what shows a gradient's size: moments, the clip's factor, and parameters with no moments
    state: float
    faint: float  # a gradient element below this share of a typical one may be all rounding
    ceiling: float  # no noise excuses an error past this one
    bits: int  # at which parameters are jittered. Fewer than the dtype has, since every op rounds, or even truncates


LIMITS = {
    DType.FLOAT32: Limits(1e-4, 1e-3, 1e-3, 1e-3, 0.05, 20),
    DType.FLOAT16: Limits(5e-3, 6e-2, 6e-2, 0.1, 0.25, 8),
    DType.BFLOAT16: Limits(4e-2, 2.5e-1, 2.5e-1, 0.3, 0.45, 6),
}


class Difference(NamedTuple):
    kind: str  # a field of Limits
    error: float
    when: str
    tensor: str
    problem: str
    rank: int | None = None

    def mismatch(self) -> Mismatch:
        return Mismatch(f"{self.problem} (relative error {self.error:.2g})", self.tensor, self.rank, when=self.when)


def differences(step: Step, serial: Recording, ranks: Sequence[Recording], limits: Limits) -> Iterator[Difference]:
    for index, scalars in enumerate(serial.scalars):
        when = f"update {index + 1}"
        for name, expected in scalars.items():
            values = {rank: run.scalars[index][name] for rank, run in enumerate(ranks) if name in run.scalars[index]}
            if name == step.loss:
                yield _scalar("loss", when, name, "the loss", float(np.mean([*values.values()])), expected, serial)
                continue
            for rank, value in values.items():
                yield _scalar("gradient", when, name, "the clip's factor", value, expected)._replace(rank=rank)
    yield from _of_state(step, serial, ranks[0].end, limits)
    yield _scalar("loss", _PROBE, step.loss or "", "the loss", ranks[0].probe, serial.probe, serial)


def drift(loss: str, serial: Recording, ranks: Sequence[Recording], limits: Limits) -> Mismatch | None:
    """The state is read from one replica. Equal replicas run the same kernels, so their losses agree closely."""
    for rank, run in enumerate(ranks):
        what = "the ranks have drifted apart: on one micro-batch, the loss"
        found = _scalar("loss", _PROBE, loss, what, run.probe, ranks[0].probe, serial)
        if rank and found.error > limits.loss / 10:
            return found._replace(rank=rank).mismatch()
    return None


def _scalar(
    kind: str, when: str, name: str, what: str, found: float, expected: float, run: Recording | None = None
) -> Difference:
    # A loss may pass through zero, so the largest of the run stands in for it.
    size = max(abs(each[name]) for each in run.scalars) if run else abs(expected)
    error = distance(np.array(found), np.array(expected)) / (size or 1.0)
    return Difference(kind, error, when, name, f"{what} is {found:.7g}, not {expected:.7g}")


def _of_state(step: Step, serial: Recording, end: dict[str, Array], limits: Limits) -> Iterator[Difference]:
    travel = {name: moved(serial.start.get(name), value) for name, value in serial.end.items()}
    kin: defaultdict[tuple[str, int], list[str]] = defaultdict(list)  # what has one place in one kind of optimizer
    shows_gradient, clear = set[str](), {}
    for gradient in step.gradients:
        size = serial.end[gradient.master].size
        kept = [name for name in gradient.state if name in serial.end]
        for place, name in enumerate(kept):
            kin[gradient.optimizer.type if gradient.optimizer else "", place].append(name)
        moments = [name for name in kept if name != gradient.master and serial.end[name].size == size]
        shows_gradient.update(moments or [gradient.master])
        if moments:  # Adam makes a full step of mere rounding. The moments answer for those elements
            clear[gradient.master] = serial.faintest[gradient.parameter] > limits.faint
    floors: dict[str, float] = {}  # a tensor that hardly moves is measured against its kin
    for names in kin.values():
        typical = float(np.median([travel[name] / max(serial.end[name].size, 1) ** 0.5 for name in names]))
        floors |= {name: 0.25 * typical * serial.end[name].size ** 0.5 for name in names}

    when = f"the state after {len(serial.scalars)} updates"
    for name in sorted(serial.end, key=lambda name: name not in shows_gradient):
        kind, expected = "gradient" if name in shows_gradient else "state", serial.end[name]
        if name not in end:
            yield Difference(kind, np.inf if travel[name] else 0.0, when, name, "the job lacks it")
            continue
        found = end[name]
        if name in clear and found.shape == expected.shape:
            found = np.where(clear[name].reshape(found.shape) | ~np.isfinite(found), found, expected)
        yardstick = max(travel[name], floors.get(name, 0.0)) or finite_norm(expected) or 1.0
        least = storage_error(expected) / getattr(limits, kind)  # a small step is stored with few digits
        gap = distance(found, expected)
        yield Difference(kind, gap / max(yardstick, least), when, name, describe(found, expected) if gap else "")
