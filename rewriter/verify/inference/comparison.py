"""The steps of one comparison."""

import numpy as np

from ...ir import dtype_name
from ...ir.numbers import Array
from ...simulate.samples import Batch
from ...simulate.single import Values
from ...text import elided
from .. import Settings, ShowProgress
from ..tolerance import NOISE_MARGIN, NOISY_RUNS
from .divergence import Divergence
from .evidence import blindness, changed_weights, is_saturated, scores_behind
from .limits import CEILINGS, error_of
from .model import Model
from .pairing import Pair, Pairing
from .result import Compared, ModelVerdict
from .sides import Manner, Sides, UndecidedError, UnfitInputsError

_WAY_OUT = "Give real inputs with `verify --feeds`, or cut both at an earlier tensor"


class ModelComparison:
    """Raises Mismatch at the first difference, and UndecidedError where it cannot go on."""

    def __init__(self, a: Model, b: Model, verdict: ModelVerdict) -> None:
        self.a, self.b, self.verdict = a, b, verdict
        pairing = Pairing(a, b)
        fault = next(pairing.faults(), None)
        verdict.note(*pairing.notes)
        if fault is not None:
            raise fault
        if not pairing.outputs:
            raise UndecidedError(
                f"the two share no output: {a.title} gives {elided(a.fetches) or 'none'}, and {b.title} gives "
                f"{elided(b.fetches) or 'none'}. Cut both to the same outputs, in the same order"
            )
        self.outputs = [pair for pair in pairing.outputs if not self._is_random(pair)]
        if not self.outputs:
            raise UndecidedError(verdict.doubt)
        self.sides = Sides(a, b, pairing.inputs, self.outputs, verdict)

    def _is_random(self, output: Pair) -> bool:
        for model, name in zip((self.a, self.b), output):
            if op := model.random_op_behind(name):
                self.verdict.cannot_tell(
                    f"{op} in {model.title} draws random numbers, so {name} differs from run to run. "
                    "Export the model in eval mode, or cut both before that op"
                )
                return True
        return False

    def run(self, settings: Settings, progress: ShowProgress) -> None:
        first, *others = manners = self.sides.manners()
        self.verdict.precision = dtype_name(manners[-1].precision)
        batches = dict(enumerate(self.sides.batches(settings, first)))
        self.verdict.inputs = {name: list(value.shape) for name, value in batches[0].items()}
        runs = self._compare(batches, first, progress, skips=settings.feeds is None)
        # Rounding moves the places at which a model gives NaN, as the logarithm of a made-up value does.
        sound = [index for index, run in runs.items() if not any(np.isnan(run[a]).any() for a, _ in self.outputs)]
        for manner in others:
            self._compare({index: batches[index] for index in sound or runs}, manner, progress, skips=False)
        self._require_evidence(batches[0], list(runs.values()), first, settings)
        self._require_weights_seen([(batches[index], run) for index, run in runs.items()], first)

    def _compare(
        self, batches: dict[int, Batch], manner: Manner, progress: ShowProgress, *, skips: bool
    ) -> dict[int, Values]:
        """The first model's outputs in each run. With `skips`, batches that do not suit it are left out."""
        runs, errors = dict[int, Values](), dict.fromkeys(self.outputs, 0.0)
        for done, (index, batch) in enumerate(batches.items()):
            when = f"run {index + 1}{manner.title}"
            progress(done, len(batches), when)
            try:
                runs[index], found = self.sides.run(batch, manner, when)
            except UnfitInputsError:
                if skips:
                    continue
                raise
            latest = {pair: self._error(pair, found[pair.b], runs[index]) for pair in self.outputs}
            errors = {pair: max(errors[pair], error) for pair, error in latest.items()}
            self.verdict.runs = len(runs)
            self.verdict.outputs = [Compared(*pair, error, manner.limit) for pair, error in errors.items()]
            for pair, error in latest.items():
                if error > manner.limit and not self._is_noise(pair, error, batch, manner, runs[index]):
                    self._explain(pair, batch, manner, when)
        return runs

    def _error(self, pair: Pair, value: Array, expected: Values) -> float:
        """A saturated output is measured against its range: 1e-9 and 0 are the same probability."""
        return error_of(value, expected[pair.a], float(is_saturated(self.a, pair.a, expected)))

    def _explain(self, pair: Pair, batch: Batch, manner: Manner, when: str) -> None:
        divergence = self._divergence(batch, manner)
        mismatch = divergence.first(pair)
        if not (manner.rounds and divergence.is_choice(mismatch)):
            mismatch.when = f"the output {pair.b}, in {when}"
            raise mismatch
        self.verdict.cannot_tell(
            f"the operands of {mismatch.op} agree within the limit of {self.verdict.precision}, but it chooses "
            f"otherwise, so that {pair.b} differs. Cut both before that op, and verify the cuts"
        )

    def _divergence(self, batch: Batch, manner: Manner) -> Divergence:
        return Divergence(self.a, self.b, *self.sides.run(batch, manner, "", whole=True), manner.limit)

    def _is_noise(self, pair: Pair, error: float, batch: Batch, manner: Manner, expected: Values) -> bool:
        """Some models amplify rounding. Noise of that size then moves the first model as far from itself."""
        is_small = error <= CEILINGS[manner.precision]
        if manner.rounds and not is_small:  # whatever the cause, half precision does not give these outputs
            return False
        passes = is_small and not manner.rounds  # the noise of half precision is as large as a real fault
        for seed in range(NOISY_RUNS):
            moved = self._error(pair, self.sides.run_noisy(batch, manner, seed)[pair.a], expected)
            if error <= NOISE_MARGIN * moved and passes:
                self.verdict.note(f"{pair.b} is past the limit, but within what rounding does to {self.a.title}")
                return True
            if error <= NOISE_MARGIN * moved:
                self.verdict.cannot_tell(
                    f"{pair.b} differs by {error:.3g}, past the limit of {manner.limit:g}, but rounding alone changes "
                    f"it about as much in {self.a.title}. {_WAY_OUT}"
                )
                return True
        return False

    def _require_evidence(self, batch: Batch, runs: list[Values], manner: Manner, settings: Settings) -> None:
        a, b, verdict = self.a, self.b, self.verdict
        others = self.sides.other_runs(batch, manner, settings.seed) if settings.feeds else []
        blind = {pair: why for pair in self.outputs if (why := blindness(a, pair.a, runs, others, manner.limit))}
        clear = [pair.a for pair in self.outputs if pair not in blind and pair.a in a.varying]
        for pair, why in blind.items():
            # A count or a label beside the scores is no blind spot: the scores show what their weights do.
            if clear and a.state_behind([pair.a]).keys() <= a.state_behind(clear).keys():
                verdict.note(f"{pair.b} {why} on these inputs, but other outputs depend on the same weights")
            else:
                verdict.cannot_tell(f"{pair.b} {why} on these inputs, so a wrong model could agree too. {_WAY_OUT}")
        scores = {score: pair.b for pair in self.outputs for score in scores_behind(b, pair.b)}
        if scores and verdict.doubt is None:
            divergence = self._divergence(batch, manner)
            for score in (score for score in scores if score in divergence.found and not divergence.agrees(score)):
                verdict.cannot_tell(
                    f"{scores[score]} agrees on these inputs, but it is chosen from {score}, which does not. "
                    "Cut both at that tensor to see where they part"
                )

    def _require_weights_seen(self, runs: list[tuple[Batch, Values]], manner: Manner) -> None:
        """A weight may differ in a row or a branch that these inputs never reach, or another may make up for it."""
        used = self.a.state_behind([pair.a for pair in self.outputs])
        for name, value in changed_weights(self.a, self.b, used).items():
            tried = ((self.sides.run_with({name: value}, batch, manner), expected) for batch, expected in runs)
            errors = (self._error(pair, found[pair.a], expected) for found, expected in tried for pair in self.outputs)
            if self.verdict.doubt is None and not any(error > manner.limit for error in errors):
                self.verdict.cannot_tell(
                    f"the outputs agree, but the two have other values for {name}, and these inputs do not show "
                    "that. Give inputs that depend on it, with `verify --feeds`"
                )
        if manner.rounds:  # no run was exact, so a small change to a merged weight would pass as rounding
            for full, half in ((self.a, self.b), (self.b, self.a)):
                merged = half.tensors.keys() - full.tensors.keys()
                for name in changed_weights(full.folded, half, sorted(merged & full.folded.tensors.keys())):
                    self.verdict.cannot_tell(
                        f"the outputs agree within the limit of {self.verdict.precision}, but {name} in {half.title} "
                        f"is not what fold makes of {full.title}. Verify the model as it was before amp"
                    )
