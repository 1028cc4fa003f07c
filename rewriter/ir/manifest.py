"""What meshpass.json says about a job. docs/job-format.md describes each field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .mesh import Mesh
from .plan import LossScaling
from .schedule import PIPELINE_AXIS, Stages
from .shards import Sharding, sharding_of

NEWEST_FORMAT = 2

Target = Literal["current", "legacy"]
Rings = Mapping[int, Sequence[Sequence[int]]]  # by ring id, its groups of ranks


class Source(NamedTuple):
    """The files that a job was first read from, as the user named them."""

    program: str
    startup: str | None
    sha256: str | None


class StateEntry(NamedTuple):
    variable: str
    dims_mapping: Sequence[int]
    ranks: Sequence[int]
    per_replica: bool = False
    sections: Sequence[Sequence[int]] = ()  # of each dimension, unless all shards are contiguous
    slices: int | None = None  # along dp, if ZeRO slices the tensor

    def sharding(self, mesh: Mesh) -> Sharding:
        return sharding_of(mesh, self.dims_mapping, self.sections, self.slices)


@dataclass(frozen=True)
class Manifest:
    """The defaults describe a plain program, which has none."""

    exists: bool = False
    source: Source | None = None
    pipeline: tuple[str, ...] = ()
    shard: tuple[str, ...] = ()
    target: Target = "current"
    has_startup: bool = True
    mesh: Mesh = field(default_factory=Mesh)
    rings: Rings = field(default_factory=dict)
    micro_steps: int = 1
    average: bool | None = None
    loss: str | None = None
    loss_scaling: LossScaling | None = None
    state: Mapping[str, StateEntry] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    stages: Stages | None = None

    @property
    def format(self) -> int:
        """The oldest one whose readers would not misread the job."""
        return 2 if self.stages or any(entry.sections or entry.slices for entry in self.state.values()) else 1

    def stage_of(self, rank: int) -> int:
        return self.mesh.group(PIPELINE_AXIS).position(rank) if self.stages else 0


def group_of(rings: Rings, ring: int, rank: int) -> Sequence[int] | None:
    return next((group for group in rings.get(ring, ()) if rank in group), None)
