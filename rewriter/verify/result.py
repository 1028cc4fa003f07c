"""What `verify` found."""

from dataclasses import dataclass, field

from ..errors import MeshpassError
from ..ir import Op


class UnfitBatchError(MeshpassError):
    """The serial program itself cannot train on these batches, which says nothing about the job."""


class Mismatch(Exception):
    """The first place at which the job differs from the serial program."""

    def __init__(self, problem: str, tensor: str | None = None, rank: int | None = None, op: Op | None = None) -> None:
        super().__init__(problem)
        self.problem, self.tensor, self.rank, self.op = problem, tensor, rank, op
        self.when = ""


@dataclass
class Verdict:
    ranks: int
    precision: str
    updates: int = 0  # compared, in all runs
    overflows: int = 0  # steps that overflowed and changed nothing
    tensors: int = 0  # of state
    loss_error: float = 0.0
    gradient_error: float = 0.0
    state_error: float = 0.0
    widened: float = 0.0  # the largest error past the usual limit that rounding does to the serial run too
    devices: str | None = None  # that ran the job, unless it was simulated
    notes: list[str] = field(default_factory=list)
    mismatch: Mismatch | None = None

    def note(self, *texts: str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *texts]))
