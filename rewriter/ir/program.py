"""Blocks and programs."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, TypeVar, cast

from .op import Op
from .variable import Var

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Block:
    index: int
    parent: int  # -1 for block 0, though some files have 0 there
    vars: dict[str, Var]
    ops: tuple[Op, ...]
    forward: int | None = None  # for a gradient block, the block whose variables it also sees
    extra: bytes = b""  # unknown fields, as read


@dataclass(frozen=True, eq=False)
class Program:
    blocks: tuple[Block, ...]
    extra: bytes = b""  # the version, the op version map and unknown fields, as read
    raw: bytes | None = field(default=None, repr=False)  # the file that it was read from. No edited copy has it
    analyses: dict[object, Any] = field(default_factory=dict, init=False, repr=False)  # see `once_per_program`

    @staticmethod
    def empty() -> "Program":
        return Program((Block(0, -1, {}, ()),))

    @property
    def ops(self) -> tuple[Op, ...]:
        """The ops of the top block."""
        return self.blocks[0].ops

    @property
    def vars(self) -> dict[str, Var]:
        """The variables of the top block."""
        return self.blocks[0].vars

    def all_ops(self) -> Iterator[Op]:
        return chain.from_iterable([block.ops for block in self.blocks])

    def with_top(self, **changes: Any) -> "Program":
        """With other `ops` or `vars` in its top block."""
        return Program((replace(self.blocks[0], **changes), *self.blocks[1:]), self.extra)

    def with_ops(self, ops: Iterable[Op]) -> "Program":
        return self.with_top(ops=tuple(ops))

    def map_ops(self, rewrite: Callable[[Op], Op]) -> "Program":
        """With each op of every block replaced by what `rewrite` gives for it."""
        return Program(tuple(replace(block, ops=tuple(map(rewrite, block.ops))) for block in self.blocks), self.extra)

    def all_vars(self) -> Iterator[Var]:
        """Of every block. Two blocks may each declare a name."""
        return chain.from_iterable([block.vars.values() for block in self.blocks])

    def declared(self) -> dict[str, Var]:
        """The variables of every block by name. Where blocks share a name, the first block's counts."""
        found: dict[str, Var] = {}
        for block in reversed(self.blocks):
            found.update(block.vars)
        return found

    def scopes(self, block: int) -> list[Block]:
        """The blocks in which a name is looked up from `block`, nearest first."""
        order = [block]
        for index in order:
            here = self.blocks[index]
            outer = (here.forward, here.parent) if index else ()
            order += [i for i in dict.fromkeys(outer) if i is not None and i >= 0 and i not in order]
        return [self.blocks[index] for index in sorted(order, key=lambda index: index == 0)]

    def visible(self, block: int) -> Mapping[str, Var]:
        """Every variable that ops of `block` can name. It is a view, since a program may have thousands of blocks."""
        return ChainMap(*[scope.vars for scope in self.scopes(block)]) if block else self.vars


def once_per_program(analyse: Callable[[Program], T]) -> Callable[[Program], T]:
    """Keeps each result while its program lives. A result must not refer to the program, or neither would go."""

    def remembered(program: Program) -> T:
        if analyse not in program.analyses:
            program.analyses[analyse] = analyse(program)
        return cast(T, program.analyses[analyse])

    return remembered
