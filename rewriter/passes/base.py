"""What a pass is."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeVar

from ..errors import MeshpassError
from ..ir import BATCH_AXIS, ProcessGroup
from ..ir.edit import Edit
from ..ir.job import Job

T = TypeVar("T")
MEGABYTE = 2**20


@dataclasses.dataclass(frozen=True)
class Pass(ABC):
    """Subclass it as a frozen dataclass. The docstring is its help, and the typed fields are its options."""

    name: ClassVar[str]
    takes_shards: ClassVar[bool] = False  # private: whether it reads `--shard`
    takes_axis: ClassVar[str | None] = None  # private: a mesh axis that no other pass may use beside it

    @abstractmethod
    def run(self, job: Job) -> Edit:
        """The edits that this pass makes. Raise MeshpassError to refuse."""


def option(default: T, help: str, *, alias: str | None = None, least: float | None = None) -> T:
    """A field of a pass: its default, its help text, another name for it, and the least value that it takes."""
    field: Any = dataclasses.field(default=default, metadata={"help": help, "alias": alias, "least": least})
    return field  # type: ignore[no-any-return]


def batch_group(job: Job) -> ProcessGroup:
    if BATCH_AXIS not in job.mesh.axes:
        raise MeshpassError(f"the mesh has no axis {BATCH_AXIS}. Give one, as in --mesh {BATCH_AXIS}=4")
    return job.mesh.group(BATCH_AXIS)
