"""What launched ranks do in the runtime's tests. One launch plays many scenes, since starting Paddle is slow.

As a script, it reads {title: (scene, arguments)} from plan.pickle and writes {title: result} to rankN.pickle.
"""

import os
import pickle
from pathlib import Path
from unittest import mock

import numpy as np

from meshpass import MeshpassError
from meshpass.runtime import Trainer, refusals
from meshpass.runtime.launch import this_process
from meshpass.runtime.rings import make_rings


def update(trainer, batch):
    """This replica's mean loss."""
    shares = {name: np.split(values, trainer.replicas)[trainer.replica] for name, values in batch.items()}
    parts = {name: np.split(values, trainer.micro_steps) for name, values in shares.items()}
    return float(np.mean([trainer.step(dict(zip(parts, part))) for part in zip(*parts.values())]))


def refused(action, *arguments):
    try:
        action(*arguments)
    except MeshpassError as error:
        return str(error)
    return None


def train(job, batches, state=None, rate=None, load=None, save=None):
    trainer = Trainer(job)
    if state:
        trainer.set_state(state if trainer.rank == 0 else {})
    if load:
        trainer.load(load if trainer.rank == 0 else "only rank 0 has the disk")
    if rate:
        trainer.set_learning_rate(rate)
    losses = [update(trainer, batch) for batch in batches]
    if save:
        trainer.save(save)
    return {"losses": losses, "state": trainer.state(), "updates": trainer.updates, "replica": trainer.replica}


def fetch_after(job, state, feed, names):
    trainer = Trainer(job)
    trainer.set_state(state)
    return trainer.run(feed, names)


def half_copies(job, state):
    """What this rank's scope holds after set_state. Half jobs cannot step on the CPU, but they can start."""
    with mock.patch.object(refusals, "_demand_full_precision"):
        trainer = Trainer(job)
    trainer.set_state(state)
    found = {name: trainer._held.scope.find_var(name) for name in state}
    tensors = {name: variable.get_tensor() for name, variable in found.items() if variable is not None}
    return {"state": trainer.state(), "own": {name: np.array(t) for name, t in tensors.items() if t._is_initialized()}}


def loading(job, path):
    return refused(Trainer(job).load, path)


def starting(*jobs):
    """Rank N takes the Nth job, in rotation."""
    return refused(Trainer, jobs[int(os.environ["PADDLE_TRAINER_ID"]) % len(jobs)])


def making(rings):
    """Trainer refuses such rings on the CPU before it gets this far. On GPUs it relies on these checks."""
    return refused(make_rings, this_process(), rings, "current")


def mistakes(job, batch):
    trainer = Trainer(job)
    Path("notes.txt").write_text("mine")
    return {
        "unknown": refused(trainer.set_state, {"nonsense": 0.0}),
        "unwritable": refused(trainer.save, "notes.txt/checkpoint.npz"),
        "out of step": refused(trainer.state) if trainer.rank else refused(trainer.save, "never.npz"),
        "loss": update(trainer, batch),
    }


if __name__ == "__main__":
    plan = pickle.loads(Path("plan.pickle").read_bytes())
    results = {}
    for title, (scene, *arguments) in plan.items():
        print(title, flush=True)
        options = arguments.pop() if scene == "train" else {}
        results[title] = globals()[scene](*arguments, **options)
    Path(f"rank{os.environ['PADDLE_TRAINER_ID']}.pickle").write_bytes(pickle.dumps(results))
