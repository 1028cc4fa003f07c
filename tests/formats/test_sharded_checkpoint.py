"""Sharded checkpoints stay readable. Never write `sharded-checkpoint/` again.

The two ranks of `format2/sections` saved it, from the weights of `format2/serial` and after two of the made-up batches.
"""

from pathlib import Path

import numpy as np

from support import feeds, scenes

STORED = Path(__file__).parent
SERIAL = STORED / "format2/serial"


def test_it_resumes_where_it_stopped():
    batches = feeds.batches(SERIAL)
    straight = scenes.train(SERIAL, batches)
    resumed = scenes.train(SERIAL, batches[2:], load=STORED / "sharded-checkpoint")
    assert resumed["updates"] == straight["updates"] == 3
    for name, expected in straight["state"].items():
        np.testing.assert_allclose(resumed["state"][name], expected, 1e-4, 1e-6, err_msg=name)
