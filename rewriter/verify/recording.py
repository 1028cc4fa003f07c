"""Train one side on Paddle in other processes, and bring back what happened. They talk through a private folder."""

import os
import pickle
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import MeshpassError
from ..simulate.samples import Batch
from ..simulate.single import Values
from . import launcher
from .feeds import joined
from .reference import Jitter
from .result import UnfitBatchError
from .tolerance import NOISY_RUNS, gradient_scales

if TYPE_CHECKING:
    from ..runtime import Trainer

MOST_SKIPS = 200  # of one update. By default the loss scale falls by ten orders of magnitude in that many


@dataclass
class RunSpec:
    batches: list[list[Batch]]  # for each update, the micro-batches of one replica after another
    loss: str
    factors: list[list[str]]  # the clip's, that each rank computes
    gradients: dict[str, str]  # by parameter
    trained: list[str]  # the state that the optimizers write
    seed: int
    timeout: float
    on_gpus: bool
    bits: int  # of mantissa
    settings: set[str] = field(default_factory=set)  # the feeds that hold no samples
    is_mean: bool = True  # whether the loss of the whole batch is the average of its micro-batches' losses
    may_skip: list[bool] = field(default_factory=list)  # for each update, whether to repeat it until it is applied


@dataclass
class Recording:
    start: Values
    end: Values = field(default_factory=dict)
    scalars: list[dict[str, float]] = field(default_factory=list)  # for each update, the loss and the clip's factors
    applied: list[bool] = field(default_factory=list)
    faintest: Values = field(default_factory=dict)  # each gradient element at its least, over its tensor's typical one
    trained: set[str] = field(default_factory=set)  # the parameters whose gradient was not always zero
    skips: int = 0
    probe: float = 0.0  # the loss after training, on a micro-batch that every rank gets


def record(
    side: Callable[[], list[Recording]], spec: RunSpec, folder: Path, ranks: int | None = None
) -> list[Recording]:
    """Runs `side` as that many launched ranks, or as one plain process. Returns the records of all, in order."""
    _put(folder / "spec", spec)
    (folder / "side.py").write_text(f"from {__name__} import main, {side.__name__}\nmain({side.__name__})\n")
    command = [*(launcher.launcher(ranks) if ranks else [sys.executable]), "side.py"]
    status = launcher.run(command, folder, spec.timeout, on_gpus=spec.on_gpus)
    if status != 0:
        raise _failure(folder, status, spec.timeout)
    return [found for rank in range(ranks or 1) for found in _get(folder / f"records.{rank}")]


def _failure(folder: Path, status: int | None, timeout: float) -> MeshpassError:
    """The first rank to fail has the cause. The others only lost touch with it."""
    log = (folder / "launcher.log").read_text(errors="replace")
    named = re.search(r"status failed .* code (-?\d+) log (\S+\.(\d+))", log)
    errors = sorted(folder.glob("error.*"), key=lambda path: path.stat().st_mtime_ns)
    found: list[MeshpassError] = list(map(_get, errors))
    for path in errors:
        path.unlink()
    if found and not (named and int(named[1]) < 0):
        return found[0]
    if status is None:
        return MeshpassError(f"the run did not end within {timeout:g} seconds. Raise --timeout, or run `check` on it")
    if named:
        status, log = int(named[1]), (folder / named[2]).read_text(errors="replace")
    causes = re.findall(r"^.*\wError: .*", log, re.MULTILINE) or log.strip().splitlines() or ["it printed nothing"]
    ending = f"was ended by signal {-status}" if status < 0 else f"exited with {status}"
    return MeshpassError(f"{f'rank {named[3]}' if named else 'Paddle'} {ending}: {causes[-1].strip()[:400]}")


def main(side: Callable[[], list[Recording]]) -> None:
    rank = os.environ.get("PADDLE_TRAINER_ID", "0")
    try:
        _put(Path(f"records.{rank}"), side())
    except Exception as error:
        cause = str(error) if isinstance(error, MeshpassError) else repr(error)
        who = f"rank {rank}" if side is job else "the serial program"
        _put(Path(f"error.{rank}"), error if isinstance(error, UnfitBatchError) else MeshpassError(f"{who}: {cause}"))
        raise


def serial() -> list[Recording]:
    trainer, spec = _started("serial")
    _put(Path("start"), start := trainer.state())
    trainer.set_state(start)  # an exported layer's startup has stand-ins, on which no step runs unasked
    try:
        found = _train(trainer, spec, whole=True)
    except MeshpassError as error:
        raise UnfitBatchError(
            f"the serial program does not run: {error}. If it needs real data, give --feeds"
        ) from None
    if not np.isfinite(found.probe) or not all(np.isfinite(found.end[name]).all() for name in spec.trained):
        raise UnfitBatchError("the serial program gives NaN or infinity on these batches. Give others with --feeds")
    return [found]


def noisy_serial() -> list[Recording]:
    """Runs from parameters that are off by as much as rounding, to show how much the model amplifies it."""
    (trainer, spec), start, records = _started("serial"), _get(Path("start")), []
    for jitter in (Jitter(spec.bits, seed) for seed in range(NOISY_RUNS)):
        trainer.set_state(start | {name: jitter.moved(start[name]) for name in spec.gradients})
        found = _train(trainer, spec, whole=True)
        end = found.end | {name: found.end[name] - (found.start[name] - start[name]) for name in spec.gradients}
        records.append(Recording({}, end, found.scalars, probe=found.probe))
    return records


def job() -> list[Recording]:
    trainer, spec = _started("job")
    held, start = trainer.state().keys(), {} if trainer.rank else _get(Path("start"))
    trainer.set_state({name: value for name, value in start.items() if name in held})
    found = _train(trainer, spec, whole=False)
    found.start, found.end = {}, {} if trainer.rank else found.end
    return [found]


def _started(folder: str) -> tuple["Trainer", RunSpec]:
    from ..runtime import Trainer
    from ..runtime.backend import paddle

    spec: RunSpec = _get(Path("spec"))
    paddle.seed(spec.seed)
    return Trainer(folder, timeout=spec.timeout / 2), spec  # a rank's own deadline says what it waited for


def _train(trainer: "Trainer", spec: RunSpec, whole: bool) -> Recording:
    found = Recording(state := trainer.state())
    scalars = [spec.loss, *spec.factors[trainer.rank]]
    fetched = [*scalars, *spec.gradients.values()] if whole else scalars
    for index, batch in enumerate(spec.batches):
        losses = []
        if whole:
            losses = [] if spec.is_mean or len(batch) == 1 else [_loss_alone(trainer, spec, m, state) for m in batch]
            batch = [joined(batch, spec.settings)]
        micro_batches = batch[trainer.replica * trainer.micro_steps :][: trainer.micro_steps]
        for _ in range(MOST_SKIPS):
            runs = [trainer.run(micro_batch, fetched) for micro_batch in micro_batches]
            after = trainer.state()
            changed = {name for name in state if not np.array_equal(state[name], after[name])}
            applied = not changed.isdisjoint(spec.trained)
            if applied or whole or not spec.may_skip[index]:
                break
            found.skips += 1
            trainer.set_state({name: state[name] for name in changed})  # schedules and statistics move even then
        else:
            raise MeshpassError(
                f"update {index + 1} was skipped {MOST_SKIPS} times in a row, as after an overflow. Lower amp's "
                "init_loss_scaling, or find the op that overflows with `verify` alone"
            )
        state, loss = after, np.mean(losses or [_loss(spec, run) for run in runs])
        found.scalars.append({name: float(runs[-1][name].mean()) for name in scalars} | {spec.loss: float(loss)})
        found.applied.append(applied)
        if whole:
            gradients = {parameter: runs[0][name] for parameter, name in spec.gradients.items()}
            found.trained.update(name for name, gradient in gradients.items() if gradient.any())
            for name, scale in gradient_scales(gradients).items():
                strength = np.abs(gradients[name]) * (gradients[name].size ** 0.5 / (scale or 1.0))
                found.faintest[name] = np.minimum(found.faintest.get(name, strength), strength)
    found.end, found.probe = state, _loss(spec, trainer.run(spec.batches[0][0], [spec.loss]))
    return found


def _loss(spec: RunSpec, fetched: Values) -> float:
    """A masked mean over a micro-batch with no counted sample may be NaN. It counts as 0 on both sides."""
    loss = float(fetched[spec.loss].mean())
    return 0.0 if np.isnan(loss) and not spec.is_mean else loss


def _loss_alone(trainer: "Trainer", spec: RunSpec, micro_batch: Batch, state: Values) -> float:
    """The serial loss of one micro-batch. The update that comes with it is undone."""
    loss = _loss(spec, trainer.run(micro_batch, [spec.loss]))
    trainer.set_state(state)
    return loss


def _put(path: Path, value: object) -> None:
    partial = path.with_name(f"partial.{path.name}")  # a rank may be ended at any moment
    with partial.open("wb") as file:
        pickle.dump(value, file)
    partial.replace(path)


def _get(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)
