"""What launched ranks do with sharded checkpoints. As a script, it plays plan.pickle as `scenes` does."""

import os
import signal
import tracemalloc
import weakref
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
from scenes import play, refused, update  # beside this script

from meshpass.runtime import Trainer
from meshpass.runtime.rank_state import RankState


def moving(source, target, batches, folder):
    """Saves in both forms after one update, and resumes the other job from each."""
    trainer = Trainer(source)
    update(trainer, batches[0])
    result = {"saved": trainer.state()}
    for form, path in {"file": folder.with_suffix(".npz"), "folder": folder}.items():
        trainer.save(path, sharded=form == "folder")
        resumed = Trainer(target)
        resumed.load(path)
        loaded, losses = resumed.state(), [update(resumed, batch) for batch in batches[1:]]
        result[form] = {"loaded": loaded, "losses": losses, "state": resumed.state(), "updates": resumed.updates}
    return result | {"straight": [update(trainer, batch) for batch in batches[1:]]}


def measuring(source, target, folder):
    """The most shards that a save has taken out of Paddle at once, and the most bytes that numpy holds in a load."""
    taken, alive, read = [], [], RankState.read

    def watched(held, keys):
        shards = read(held, keys)
        taken.extend(map(weakref.ref, shards.values()))
        alive.append(sum(shard() is not None for shard in taken))
        return shards

    with mock.patch.object(RankState, "read", watched):
        Trainer(source).save(folder, sharded=True)
    trainer = Trainer(target)
    tracemalloc.start()
    trainer.load(folder)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return max(alive), most


def failing(job, batch, folder):
    """Faults that only one rank meets."""
    trainer = Trainer(job)
    trainer.save(folder, sharded=True)
    files = sorted(os.listdir(folder))
    update(trainer, batch)
    before = trainer.state()

    def on_rank_2(name, fault, action):
        with mock.patch(name, **fault) if trainer.rank == 2 else nullcontext():
            return refused(action)

    def save():
        trainer.save(folder, sharded=True)

    messages = {
        "full": on_rank_2("os.fsync", {"side_effect": OSError(28, "No space left on device")}, save),
        "not shared": on_rank_2("os.path.isdir", {"return_value": False}, save),
        "two forms": refused(lambda: trainer.save(folder, sharded=trainer.rank != 2)),
    }
    trainer.state()  # by now rank 0 has cleaned up
    kept = sorted(os.listdir(folder)) == files
    trainer.state()
    if trainer.rank == 0:
        (path,) = folder.glob("*rank3.safetensors")
        path.write_bytes(path.read_bytes()[:-4])
    messages["truncated"] = refused(trainer.load, folder)
    same = all(np.array_equal(value, before[name]) for name, value in trainer.state().items())
    return {"messages": messages, "files kept": kept, "state kept": same and trainer.updates == 1}


def dying(job, batches, folder, victim):
    """In the second save, rank 1 is killed within its file, or rank 0 just before the index takes its place."""

    def kill(*_):
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    trainer, read, calls = Trainer(job), RankState.read, iter(range(5))
    update(trainer, batches[0])
    trainer.save(folder, sharded=True)
    update(trainer, batches[1])
    if trainer.rank == victim == 1:
        RankState.read = lambda *arguments: kill() if next(calls, None) is None else read(*arguments)
    elif trainer.rank == victim:
        Path.replace = kill
    trainer.save(folder, sharded=True)


if __name__ == "__main__":
    play(globals())
