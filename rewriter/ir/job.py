"""A main program with its startup, as one program for the whole mesh."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from .manifest import Source
from .mesh import Mesh
from .op import Op, Origin
from .plan import Plan
from .program import Program

if TYPE_CHECKING:  # numpy is slow to import, and most rewrites read no values
    from .tensor import LazyTensor


class Weights(Protocol):
    """The weights that were saved beside the program as it was read. They may be in no file that we read."""

    def tensors(self) -> "Mapping[str, LazyTensor]":
        """By the name of its variable, each tensor that is at hand. Empty if no weights were saved."""

    def with_tensors(self, made: "Mapping[str, LazyTensor]") -> "Weights":
        """The same, with tensors that a pass has made."""

    def largest(self) -> dict[str, float]:
        """The largest finite magnitude in each fp32 tensor, if the values are at hand."""

    def companions(self, program: Program) -> dict[str, Iterator[bytes]]:
        """By suffix, the files that a rewrite of the program needs beside it."""

    def caveat(self, program: Program, *, written: bool) -> str | None:
        """What the user must know about weights that do not go with the rewrite."""


@dataclass(frozen=True, eq=False)
class Job:
    """What `load` and `apply` return. Only `main`, `startup` and `notes` are for passes outside this package."""

    main: Program
    startup: Program
    notes: tuple[str, ...] = ()  # what the passes want the user to know
    has_startup: bool = True  # False: the user gave none, and `startup` holds only what passes added
    source: Source | None = None
    weights: Weights | None = None
    plan: Plan = field(default_factory=Plan)
    pipeline: tuple[str, ...] = ()  # the passes so far, as `-p` takes them
    removed: dict[Op, Origin] = field(default_factory=dict)
    lifted: bool = False  # False: the programs are still exactly as they were read
    edited: bool = False  # a pass has changed the main program
    warnings: tuple[str, ...] = ()  # those of the notes that say the job may not train as the serial program does

    @property
    def mesh(self) -> Mesh:
        return self.plan.mesh

    @property
    def programs(self) -> dict[str, Program]:
        return {"main": self.main, "startup": self.startup}
