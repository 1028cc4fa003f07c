"""How a job splits the batch of one update, and what the serial program says about that."""

from typing import NamedTuple

from ..analysis.caveats import gradient_gain, split_caveats
from ..analysis.loss import loss_of
from ..ir import Program
from ..ir.manifest import Manifest


class Split(NamedTuple):
    replicas: int
    micro_steps: int
    gain: float  # how many times the serial gradient the job is meant to apply
    is_mean: bool  # whether the loss is a plain mean over the samples
    is_sum: bool
    batch_norm: list[str]  # the caveats about batch norm
    caveats: list[str]  # all other reasons why the job may differ from the serial program

    @property
    def micro_batches(self) -> int:
        return self.replicas * self.micro_steps


def split_of(serial: Program, manifest: Manifest) -> Split:
    """From the serial program, and not from the job's warnings, which an older job lacks."""
    replicas, micro_steps = manifest.mesh.replicas.size, manifest.micro_steps
    found, loss = split_caveats(serial, replicas, micro_steps, manifest.average), loss_of(serial)
    return Split(
        replicas,
        micro_steps,
        gradient_gain(serial, micro_steps, manifest.average),
        loss.is_mean,
        loss.is_sum,
        [caveat.text for caveat in found if caveat.batch_norm],
        [caveat.text for caveat in found if not caveat.batch_norm],
    )
