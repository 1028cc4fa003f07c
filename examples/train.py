"""Train a job made from example:gpt to count, with a cosine schedule.

meshpass apply example:gpt --mesh dp=2 -p sharding:stage=2 -o job
python -m paddle.distributed.launch --nproc_per_node 2 examples/train.py job --save gpt.npz
"""

import argparse
import math

import numpy as np

from meshpass.runtime import Trainer

BATCH, SEQUENCE, VOCABULARY = 16, 16, 128
PEAK_RATE, DECAY_UPDATES = 3e-3, 200

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("job", help="a job folder, or example:gpt itself")
parser.add_argument("--updates", type=int, default=20, help="stop after this many in all (default 20)")
parser.add_argument("--resume", metavar="PATH", help="a checkpoint to start from")
parser.add_argument("--save", metavar="PATH", help="a checkpoint to write at the end")
parser.add_argument("--sharded", action="store_true", help="save a folder, with a file from each rank")
arguments = parser.parse_args()

trainer = Trainer(arguments.job)
if arguments.resume:
    trainer.load(arguments.resume)

for update in range(trainer.updates, arguments.updates):
    trainer.set_learning_rate(PEAK_RATE * (1 + math.cos(math.pi * min(update / DECAY_UPDATES, 1))) / 2)
    # One batch for each update, whatever the mesh. Each replica takes its share.
    starts = np.random.default_rng(update).integers(VOCABULARY, size=(BATCH, 1))
    text = np.split((starts + np.arange(SEQUENCE + 1)) % VOCABULARY, trainer.replicas)[trainer.replica]
    loss = trainer.update({"tokens": text[:, :-1], "labels": text[:, 1:, None]})
    if trainer.rank == 0:
        print(f"update {trainer.updates}: loss {loss:.4f}", flush=True)

if arguments.save:
    trainer.save(arguments.save, sharded=arguments.sharded)
