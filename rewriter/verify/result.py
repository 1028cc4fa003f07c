"""What `verify` found."""

from dataclasses import dataclass, field
from enum import Enum

from ..errors import MeshpassError
from ..ir import Op


class UnfitBatchError(MeshpassError):
    """The serial program itself cannot train on these batches, which says nothing about the job."""


class ZeroGradientsError(UnfitBatchError):
    """Every gradient of the serial program is zero on these batches, so that a wrong job would agree with it too."""

    def __init__(self) -> None:
        super().__init__(
            "every gradient of the serial program is zero on these batches, and a comparison of zeros shows nothing. "
            "Give batches on which it trains, with --feeds"
        )


class Mismatch(Exception):
    """The first place at which the job differs from the serial program."""

    def __init__(
        self, problem: str, tensor: str | None = None, rank: int | None = None, op: Op | None = None, when: str = ""
    ) -> None:
        super().__init__(problem)
        self.problem, self.tensor, self.rank, self.op, self.when = problem, tensor, rank, op, when


class Outcome(Enum):
    """Its value is the exit code."""

    EQUAL = 0
    DIFFERENT = 1
    CANNOT_TELL = 2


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
    warnings: tuple[str, ...] = ()  # the job's own
    by_micro_batch: str | None = None  # what was compared micro-batch by micro-batch, and not on the whole batch
    mismatch: Mismatch | None = None
    doubt: str | None = None  # why finding no mismatch does not show that there is none

    @property
    def outcome(self) -> Outcome:
        if self.mismatch is not None:
            return Outcome.DIFFERENT
        return Outcome.EQUAL if self.doubt is None else Outcome.CANNOT_TELL

    def cannot_tell(self, reason: str) -> None:
        """The first reason is kept. A mismatch that is found later still decides."""
        self.doubt = self.doubt or reason

    def allow_for(self, caveats: list[str]) -> None:
        """Call it last. A caveat explains a mismatch, and makes agreement a matter of these batches."""
        if self.mismatch is not None:
            self.note(*(caveat for caveat in caveats if not any(caveat in text for text in self.warnings)))
        elif caveats:
            how = f" ({self.by_micro_batch})" if self.by_micro_batch else ""
            self.cannot_tell(f"the two agree on these batches{how}, but may not on others: {caveats[0]}")

    def note_zero_gradients(self, parameters: list[str]) -> None:
        if parameters:
            others = f" and {len(parameters) - 1} more" if len(parameters) > 1 else ""
            self.note(f"the gradient of {parameters[0]}{others} was zero in every update, which shows nothing about it")

    def note(self, *texts: str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *texts]))
