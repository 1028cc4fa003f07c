"""What the ranks of a pipeline put together from their stages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..ir import Block, Mesh, Op, Program
from ..ir.blocks import with_numbers, without_unused_blocks
from ..ir.schedule import BACKWARD, FORWARD, PIPELINE_AXIS, ops_by_range, with_ranges
from .backend import Array
from .connections import Message
from .peers import Peers, Replies


def line_of(mesh: Mesh, rank: int) -> list[int]:
    """By stage, the ranks that a micro-batch of this rank passes through."""
    return next(ranks for ranks in mesh.group(PIPELINE_AXIS).members(mesh.ranks) if rank in ranks)


def from_all_stages(
    peers: Peers, mesh: Mesh, call: str, shares: Sequence[Mapping[str, Array]]
) -> list[dict[str, Array]]:
    """Each stage gives the values that it has of each micro-batch, and gets those of all. The last stage's count."""

    def merge(messages: list[Message]) -> Replies:
        arrays = {key: value for message in messages for key, value in message.arrays.items()}
        return lambda _: Message(arrays=arrays)

    own = {f"{index}/{name}": value for index, share in enumerate(shares) for name, value in share.items()}
    merged: list[dict[str, Array]] = [{} for _ in shares]
    reply = peers.gather_and_reply(call, Message(arrays=own), merge, line_of(mesh, peers.process.rank))
    for key, value in reply.arrays.items():
        index, _, name = key.partition("/")
        merged[int(index)][name] = value
    return merged


def joined_stages(mains: Sequence[Program]) -> Program:
    """The forward and backward passes of all stages as one program, which can be analysed but not run."""
    blocks: list[Block] = []
    ranges = []
    for main in map(with_ranges, mains):
        top, *inner = with_numbers(
            main.blocks, {block.index: block.index and block.index + len(blocks) for block in main.blocks}
        )
        blocks += inner
        ranges.append(ops_by_range(main.with_ops(top.ops)))
    ops: dict[object, Op] = {}
    for op_range, stages in ((FORWARD, ranges), (BACKWARD, ranges[::-1])):
        for own in stages:
            earlier = set(ops)  # several stages may run one op, and one stage may run an op in place twice
            for op in own[op_range]:
                key = op.type, op.reads, op.writes
                ops |= {} if key in earlier else {op if key in ops else key: op}
    variables = {name: var for main in mains for name, var in main.vars.items()}
    top = replace(mains[0].blocks[0], vars=variables, ops=tuple(ops.values()))
    return without_unused_blocks(Program((top, *blocks), mains[0].extra))
