"""What launched ranks do in the runtime's tests. One launch plays many scenes, since starting Paddle is slow.

As a script, it reads {title: (scene, arguments)} from plan.pickle and writes {title: result} to rankN.pickle.
"""

import os
import pickle
import time
from pathlib import Path
from unittest import mock

import numpy as np
import paddle

from meshpass import MeshpassError
from meshpass.runtime import Trainer
from meshpass.runtime.device.cpu import Cpu

PATIENCE = 5  # seconds


def share(trainer, batch):
    return {name: np.split(values, trainer.replicas)[trainer.replica] for name, values in batch.items()}


def update(trainer, batch):
    return trainer.update(share(trainer, batch))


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


def training_a_layer(job):
    """The ranks' layers start from different weights, and rank 0's count."""
    import layers  # beside this script

    trainer, (layer, inputs, optimizer) = Trainer(job), layers.decoder()
    trainer.set_state(layer.state_dict())
    for batch in layers.batches(inputs):
        update(trainer, batch)
    layers.train(layer, optimizer, layers.batches(inputs))
    other = layers.Decoder()
    unmatched = other.set_state_dict(trainer.state_dict())
    return {"unmatched": unmatched, "weights": layers.weights(other), "dynamic": layers.weights(layer)}


def fetch_after(job, state, feed, names):
    trainer = Trainer(job)
    trainer.set_state(state)
    return trainer.run(feed, names)


def half_copies(job, state):
    """What this rank's scope holds after set_state."""
    trainer = Trainer(job)
    trainer.set_state(state)
    found = {name: trainer._held.scope.find_var(name) for name in state}
    tensors = {name: variable.get_tensor() for name, variable in found.items() if variable is not None}
    return {"state": trainer.state(), "own": {name: np.array(t) for name, t in tensors.items() if t._is_initialized()}}


def fetching(job, feed, name):
    return refused(Trainer(job).evaluate, feed, [name])


def loading(job, path):
    return refused(Trainer(job).load, path)


def starting(*jobs):
    """Rank N takes the Nth job, in rotation."""
    return refused(Trainer, jobs[int(os.environ["PADDLE_TRAINER_ID"]) % len(jobs)])


def misrouting(job):
    """As Paddle's executor does by itself: every collective goes over the first ring."""
    adapt = Cpu.adapt

    def over_the_first_ring(device, program):
        return adapt(device, program.map_ops(lambda op: op.with_attrs({"ring_id": min(device.groups)})))

    with mock.patch.object(Cpu, "adapt", over_the_first_ring):
        return refused(Trainer, job)


def drawing(job, batches, masks, checkpoint):
    """Under one paddle.seed: the masks of two steps, and the losses of a run and of one that stops and resumes."""

    def started():
        paddle.seed(7)
        return Trainer(job)

    trainer = started()
    drawn = [trainer.run(batches[0], masks) for _ in range(2)]
    trainer = started()
    straight = [update(trainer, batch) for batch in batches]
    trainer = started()
    resumed = [update(trainer, batches[0])]
    trainer.save(checkpoint)
    paddle.seed(8)
    trainer = Trainer(job)
    trainer.load(checkpoint)
    return {
        "masks": drawn,
        "straight": straight,
        "resumed": resumed + [update(trainer, batch) for batch in batches[1:]],
    }


def evaluating(job, batches):
    """Each replica evaluates another number of samples, between two updates."""
    trainer = Trainer(job)
    losses = [update(trainer, batches[0])]
    state = trainer.state()
    own = {name: np.split(values, [5])[trainer.replica] for name, values in batches[1].items()}
    loss = trainer.evaluate(own)
    return {"loss": loss, "before": state, "after": trainer.state(), "losses": [*losses, update(trainer, batches[1])]}


def leaving(job, batch, how):
    """The last rank dies within an update, or never calls save. The others say what they waited for."""
    trainer = Trainer(job, timeout=PATIENCE)
    leaves = trainer.rank == trainer.replicas - 1
    if leaves and how == "dies":
        Path(f"rank{trainer.rank}.pickle").write_bytes(pickle.dumps({how: None}))
        trainer.run = lambda *_: os._exit(0)  # on any other exit code the launcher itself stops the others
    elif leaves:
        return time.sleep(PATIENCE + 3)
    message = refused(update, trainer, batch) if how == "dies" else refused(trainer.save, "never.npz")
    return {"message": message, "later": refused(trainer.state)}


def mistakes(job, batch):
    trainer = Trainer(job)
    Path("notes.txt").write_text("mine")
    return {
        "unknown": refused(trainer.set_state, {"nonsense": 0.0}),
        "unwritable": refused(trainer.save, "notes.txt/checkpoint.npz"),
        "out of step": refused(trainer.state) if trainer.rank else refused(trainer.save, "never.npz"),
        "skipped": refused(update, trainer, batch) if trainer.rank else refused(trainer.save, "never.npz"),
        "unequal": refused(trainer.update, {name: values[: 2 + trainer.rank] for name, values in batch.items()}),
        "loss": update(trainer, batch),
    }


def peak(job, batches):
    """The most bytes that Paddle allocates for startup and these updates, beyond what earlier scenes still hold."""
    earlier = paddle.base.core.host_memory_stat_current_value("Allocated", 0)
    trainer = Trainer(job)
    for batch in batches:
        update(trainer, batch)
    return paddle.base.core.host_memory_stat_peak_value("Allocated", 0) - earlier


def play(scenes):
    plan = pickle.loads(Path("plan.pickle").read_bytes())
    results = {}
    for title, (scene, *arguments) in plan.items():
        print(title, flush=True)
        options = arguments.pop() if scene == "train" else {}
        results[title] = scenes[scene](*arguments, **options)
    Path(f"rank{os.environ['PADDLE_TRAINER_ID']}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    play(globals())
