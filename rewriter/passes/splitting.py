"""What the passes that split the batch have in common."""

from dataclasses import replace

from ..analysis.caveats import split_caveats
from ..analysis.loss import loss_of
from ..errors import MeshpassError
from ..ir.edit import Edit


def split_batch(edit: Edit, *, replicas: int = 1, micro_steps: int = 1) -> None:
    """Plan to weight the shares as the loss needs, and warn of whatever that cannot make up for."""
    if replicas * micro_steps == 1:
        return
    program = edit.job.main
    for caveat in split_caveats(program, replicas, micro_steps, edit.plan.average):
        edit.warn(caveat.text)
    loss = loss_of(program)
    if loss.is_mean and not loss.samples.masks:
        return
    merged = [gradient for gradient in loss.step.gradients if gradient.accumulated]
    if merged and edit.plan.merge is None:
        raise MeshpassError(
            f"{merged[0].writer} merges gradients already, and the loss is no plain mean. "
            "Apply all the passes to the serial program in one command"
        )
    if len(loss.step.seeds) != 1:
        raise MeshpassError(
            "the loss is no plain mean, and op_role does not mark one op as the start of the backward pass. "
            "Save the program after one optimizer.minimize"
        )
    edit.plan = replace(edit.plan, weighs_shares=True, adds_shares=loss.is_sum)
