"""A main program with its startup, as one program for the whole mesh."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from meshpass.ir.mesh import Mesh
from meshpass.ir.op import Op, Origin
from meshpass.ir.program import Program
from meshpass.ir.variable import Mapping


class Source(NamedTuple):
    """The files that a job was first read from, as the user named them."""

    program: str
    startup: str | None
    sha256: str


class Weights(Protocol):
    """The weights that were saved beside the program as it was read. They may be in no file that we read."""

    def largest(self) -> dict[str, float]:
        """The largest finite magnitude in each fp32 tensor, if the values are at hand."""

    def companions(self, program: Program) -> dict[str, Iterator[bytes]]:
        """By suffix, the files that a rewrite of the program needs beside it."""

    def caveat(self, program: Program, *, written: bool) -> str | None:
        """What the user must know about weights that do not go with the rewrite."""


class Shard(NamedTuple):
    """One `--shard GLOB=SPEC`."""

    pattern: str
    mapping: Mapping

    def __str__(self) -> str:
        return f"{self.pattern}={','.join(axis or '-' for axis in self.mapping)}"


@dataclass(frozen=True)
class Replicas:
    """Every gradient is one replica's share, and is averaged over `dp` on its way to the update."""

    pass_name: str
    bucket_bytes: int
    rings: int = 1
    local: frozenset[str] = frozenset()  # parameters of which each replica holds a piece of its own


@dataclass(frozen=True)
class Ownership:
    """Each parameter is updated by one rank in every `degree` replicas."""

    pass_name: str
    stage: int
    degree: int
    bucket_bytes: int | None


@dataclass(frozen=True, eq=False)
class Job:
    """What `load` and `apply` return. Only `main`, `startup` and `notes` are for passes outside this package."""

    main: Program
    startup: Program
    notes: tuple[str, ...] = ()  # what the passes want the user to know
    has_startup: bool = True  # False: the user gave none, and `startup` holds only what passes added
    source: Source | None = None
    weights: Weights | None = None
    mesh: Mesh = field(default_factory=Mesh)
    shards: tuple[Shard, ...] = ()
    annotated: bool = False  # every variable and op gets its mapping, not only the inserted ones
    split: dict[str, str] = field(default_factory=dict)  # the axes that it is split over, and by which pass
    replicas: Replicas | None = None
    ownership: Ownership | None = None
    pipeline: tuple[str, ...] = ()  # the passes so far, as `-p` would spell them
    removed: dict[Op, Origin] = field(default_factory=dict)
    lifted: bool = False  # False: the programs are still exactly as they were read
    # For a pass with a memory budget: the fullest rank's peak at a batch size, once the passes after it have run.
    peak_bytes: "Callable[[Job, int], int] | None" = None

    @property
    def programs(self) -> dict[str, Program]:
        return {"main": self.main, "startup": self.startup}
