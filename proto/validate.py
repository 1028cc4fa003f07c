"""What a file must get right before the rest of meshpass can rely on it."""

import math
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from meshpass.errors import MeshpassError
from meshpass.ir import attrs as names
from meshpass.ir.attrs import Attr, AttrKind
from meshpass.ir.op import BLOCK_ATTRS
from meshpass.ir.program import Block
from meshpass.ir.variable import Shape

from .attrs import kind_name

MOST_BLOCKS = 10_000
DEEPEST_BLOCK = 64
MOST_REPEATED_OPS = 100_000
MOST_DIMENSIONS = 32
MOST_ELEMENTS = 2**63 - 1

# Variables hold only INT, INTS and STRING, so some of these have a second kind.
_KINDS: dict[str, tuple[AttrKind, ...]] = {
    "op_role": (AttrKind.INT,),
    "op_role_var": (AttrKind.STRINGS,),
    "op_namescope": (AttrKind.STRING,),
    "sub_block": (AttrKind.BLOCK,),
    names.PASS: (AttrKind.STRING,),
    names.REASON: (AttrKind.STRING,),
    names.CHANGES: (AttrKind.STRINGS,),
    names.RECOMPUTED: (AttrKind.BOOLEAN,),
    names.PREDICATED: (AttrKind.BOOLEAN,),
    names.STANDS_FOR: (AttrKind.STRING,),
    names.GRADIENT_OF: (AttrKind.STRING,),
    names.PARTIAL_AXES: (AttrKind.INTS,),
    names.MASTER_OF: (AttrKind.STRING,),
    names.MICRO_STEPS: (AttrKind.INT,),
    names.MESH_SHAPE: (AttrKind.INTS,),
    names.MESH_AXES: (AttrKind.STRING,),
    names.DIMS_MAPPING: (AttrKind.INTS,),
    names.OPERAND_MAPPINGS: (AttrKind.STRINGS,),
}
_LISTS = (AttrKind.INTS, AttrKind.STRINGS)


def checked_var_attr(attr: Attr) -> Attr:
    allowed = _KINDS.get(attr.name)
    if allowed is None or attr.kind in allowed:
        return attr
    if attr.value == () and allowed[0] in _LISTS:  # Paddle guesses the kind of an empty list
        return Attr(attr.name, allowed[0], (), attr.raw)
    raise MeshpassError(f"attribute {attr.name!r} is {kind_name(attr.kind)}, but must be {allowed[0].name}")


def checked_op_attr(attr: Attr) -> Attr:
    if attr.kind in (AttrKind.BLOCK, AttrKind.BLOCKS) and attr.name not in BLOCK_ATTRS:
        known = ", ".join(sorted(BLOCK_ATTRS))
        raise MeshpassError(f"attribute {attr.name!r} names a block, and meshpass follows only these: {known}")
    return checked_var_attr(attr)


def check_shape(shape: Shape) -> None:
    if len(shape) > MOST_DIMENSIONS:
        raise MeshpassError(f"it has {len(shape):,} dimensions, and the limit is {MOST_DIMENSIONS}")
    if math.prod(size for size in shape if size > 0) > MOST_ELEMENTS:
        raise MeshpassError(f"its shape {list(shape)} has more elements than the limit of 2^63 - 1")


def check_blocks(blocks: Sequence[Block]) -> None:
    if len(blocks) > MOST_BLOCKS:
        raise MeshpassError(f"it has {len(blocks):,} blocks, and the limit is {MOST_BLOCKS:,}")
    for position, block in enumerate(blocks):
        if block.index != position:
            raise MeshpassError(f"blocks are out of order: the one at position {position} has index {block.index}")
    if blocks[0].parent not in (-1, 0):
        raise MeshpassError(f"block 0 is the top block, but names block {blocks[0].parent} as its parent")
    count = len(blocks)
    scopes = {block.index: _outer_scopes(block, count) for block in blocks}
    _in_order(scopes, "parent and forward blocks")
    _refuse_repeats(blocks, {block.index: _sub_blocks(block, count) for block in blocks})


def _outer_scopes(block: Block, count: int) -> list[int]:
    found = []
    forward = None if block.forward == block.index else block.forward  # as in Paddle's own gradient merge
    for what, index in (("parent", block.parent if block.index else -1), ("forward block", forward)):
        if index is not None and index != -1:
            if not 0 <= index < count:
                raise MeshpassError(f"block {block.index} names block {index} as its {what}, which does not exist")
            found.append(index)
    return found


def _sub_blocks(block: Block, count: int) -> list[int]:
    found = []
    for op in block.ops:
        if op.blocks:
            for index in op.blocks:
                if not 0 <= index < count:
                    raise MeshpassError(
                        f"op {op.type!r} in block {block.index} runs block {index}, which does not exist"
                    )
                found.append(index)
    return found


def _in_order(edges: dict[int, list[int]], what: str) -> list[int]:
    """Each block after those that it names. Refuses cycles and long chains."""
    try:
        order = list(TopologicalSorter(edges).static_order())
    except CycleError as error:
        cycle = [*map(str, reversed(error.args[1]))]
        shown = cycle if len(cycle) < 8 else [*cycle[:4], "...", cycle[-1]]
        raise MeshpassError(f"{what} form a cycle: {' -> '.join(shown)}") from None
    depths: dict[int, int] = {}
    for index in order:
        depths[index] = max((depths[other] + 1 for other in edges[index]), default=0)
    if (depth := max(depths.values())) > DEEPEST_BLOCK:
        raise MeshpassError(f"{what} are nested {depth:,} deep, and the limit is {DEEPEST_BLOCK}")
    return order


def _refuse_repeats(blocks: Sequence[Block], runs: dict[int, list[int]]) -> None:
    """Analyses walk a block once for each op that runs it, and that multiplies from level to level."""
    walks = dict.fromkeys(runs, 0)
    for index in reversed(_in_order(runs, "sub-blocks")):
        for inner in runs[index]:
            walks[inner] += max(walks[index], 1)
    repeats = {index: (count - 1) * max(len(blocks[index].ops), 1) for index, count in walks.items() if count > 1}
    if sum(repeats.values()) > MOST_REPEATED_OPS:
        worst = max(repeats, key=repeats.__getitem__)
        raise MeshpassError(
            f"several ops run the same blocks, such as block {worst}, which repeats more ops than the limit of "
            f"{MOST_REPEATED_OPS:,}. Give each op a block of its own"
        )
