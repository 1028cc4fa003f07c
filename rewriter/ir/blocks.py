"""Keep the numbers of blocks whole when some come or go."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from .attrs import AttrKind
from .op import BLOCK_ATTRS, Op
from .program import Block, Program


def in_use(blocks: Sequence[Block]) -> list[Block]:
    """The top block, those that its ops run, and those in which these look up variables."""
    found = [0]
    for index in found:
        block = blocks[index]
        linked = (block.parent, block.forward, *(inner for op in block.ops for inner in op.blocks))
        found += [i for i in dict.fromkeys(linked) if i is not None and i > 0 and i not in found]
    return [blocks[index] for index in sorted(found)]


def without_unused_blocks(program: Program) -> Program:
    return Program(renumbered(in_use(program.blocks)), program.extra)


def renumbered(blocks: list[Block]) -> tuple[Block, ...]:
    """The blocks with no gaps in their numbers, and each after its parent."""
    by_index = {block.index: block for block in blocks}
    number = {0: 0}
    for block in blocks:
        chain = []
        while block.index not in number:
            chain.append(block.index)
            block = by_index[max(block.parent, 0)]
        for index in reversed(chain):
            number[index] = len(number)
    if all(old == new for old, new in number.items()):
        return tuple(blocks)
    return with_numbers([by_index[index] for index in number], number)


def with_numbers(blocks: Iterable[Block], number: Mapping[int, int]) -> tuple[Block, ...]:
    """The blocks under other numbers, which their ops use too."""

    def follow(op: Op) -> Op:
        if not op.blocks:
            return op
        named = (op.attrs[name] for name in BLOCK_ATTRS.intersection(op.attrs))
        return op.with_attrs(
            {
                attr.name: number[attr.value] if attr.kind == AttrKind.BLOCK else tuple(number[i] for i in attr.value)
                for attr in named
                if attr.kind in (AttrKind.BLOCK, AttrKind.BLOCKS)
            }
        )

    return tuple(
        replace(
            block,
            index=number[block.index],
            parent=number.get(block.parent, block.parent),
            forward=None if block.forward is None else number.get(block.forward, block.forward),
            ops=tuple(map(follow, block.ops)),
        )
        for block in blocks
    )
