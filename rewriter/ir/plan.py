"""What the passes have decided about a job, beside the ops that they changed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .layout import Mapping, format_mapping
from .mesh import BATCH_AXIS, Mesh

BUCKET_BYTES = 32 * 2**20  # unless a pass is told otherwise


class ShardRule(NamedTuple):
    """One `--shard GLOB=SPEC`."""

    pattern: str
    mapping: Mapping

    def __str__(self) -> str:
        return f"{self.pattern}={format_mapping(self.mapping)}"


class ChosenLayouts(NamedTuple):
    """The mappings of some variables. Partitioning derives all others from them."""

    pass_name: str
    mappings: dict[str, Mapping]
    gathers_again: bool = False  # the backward pass makes its own copies, so that only shards are saved for it


class GradientSync(NamedTuple):
    """Every gradient is one replica's share, and is averaged over `dp` on its way to the update."""

    pass_name: str
    bucket_bytes: int
    rings: int = 1
    local: frozenset[str] = frozenset()  # parameters of which each replica holds a shard of its own


class Zero(NamedTuple):
    """Each parameter is updated by one rank in every `degree` replicas."""

    pass_name: str
    stage: int
    degree: int
    bucket_bytes: int | None
    owner_accumulates: bool = False  # each micro-step's gradients are reduced, and only the owner adds them up
    sliced: frozenset[str] = frozenset()  # the parameters that have no owner, since every replica has a slice


class Merge(NamedTuple):
    """The gradients of this many micro-steps make one update."""

    pass_name: str
    steps: int


class Pipelining(NamedTuple):
    """The step is cut into stages along `pp`."""

    pass_name: str
    micro_batches: int
    cuts: tuple[str, ...]  # the tensors at which the stages end. Partitioning chooses them unless they are given
    tied: tuple[str, ...] = ()  # the state that several stages keep, once the step has been cut


class LossScaling(NamedTuple):
    """The fields are options of amp."""

    init_loss_scaling: float
    use_dynamic_loss_scaling: bool
    incr_every_n_steps: int
    decr_every_n_nan_or_inf: int
    incr_ratio: float
    decr_ratio: float
    stop_update: bool


@dataclass(frozen=True)
class Plan:
    mesh: Mesh = field(default_factory=Mesh)
    shard_rules: tuple[ShardRule, ...] = ()
    annotated: bool = False  # every variable and op gets its mapping, not only the inserted ones
    split: dict[str, str] = field(default_factory=dict)  # the axes that the job is split over, and by which pass
    chosen: ChosenLayouts | None = None  # until the program has been partitioned by them
    partitioned_by: str | None = None  # the pass whose layouts the model has been sharded by
    gradient_sync: GradientSync | None = None
    zero: Zero | None = None
    pipelining: Pipelining | None = None
    reserved_axis: str | None = None  # some pass of this command takes it, so it splits no tensor
    loss_scaling: LossScaling | None = None
    merge: Merge | None = None  # unless an earlier command has finished it
    average: bool | None = None  # gradient-merge's option avg, if it was given
    weighs_shares: bool = False  # the batch is split, and a plain average of the shares' gradients will not do
    adds_shares: bool = False  # the loss is a sum, so the replicas' gradients are added and not averaged

    @property
    def tensor_axes(self) -> list[str]:
        return [axis for axis in self.mesh.axes if axis not in (BATCH_AXIS, self.reserved_axis)]
