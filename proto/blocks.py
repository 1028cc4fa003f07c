"""Blocks and whole programs, to and from bytes."""

from collections.abc import Iterator
from typing import Any

from meshpass.errors import MeshpassError
from meshpass.ir.program import Block, Program
from meshpass.ir.variable import Var

from .ops import OpDecoder, encode_op
from .schema import field_header, message_class, other_fields, require_fields
from .variables import decode_var, encode_var

_Program, _Block = message_class("Program"), message_class("Block")
_IN_PROGRAM = 1


def decode_program(data: bytes) -> Program:
    message, decoder = _Program.FromString(data), OpDecoder(data)
    blocks = tuple(_decode_block(block, decoder) for block in message.blocks)
    return Program(blocks, other_fields(message, "blocks"), raw=data)


def _decode_block(message: Any, decoder: OpDecoder) -> Block:
    variables: dict[str, Var] = {}
    for encoded in message.vars[:]:
        var = decode_var(encoded, decoder.name)
        first = variables.setdefault(var.name, var)
        if first is not var and encode_var(first.replace()) != encode_var(var):
            raise MeshpassError(f"variable {var.name!r} is declared twice in one block, with different descriptions")
    ops = tuple(map(decoder.decode, message.ops))
    require_fields(message, "a block", "idx", "parent_idx")
    index, parent, forward = message.idx, message.parent_idx, message.forward_block_idx
    if forward == -1 or forward == index == 0:  # two ways to spell "none", which stay in the file as they are
        forward = None
    else:
        message.ClearField("forward_block_idx")
    return Block(index, parent, variables, ops, forward, other_fields(message, "idx", "parent_idx", "vars", "ops"))


def encode_program(program: Program) -> Iterator[list[bytes | memoryview]]:
    """The parts of the file, block by block. They are not joined, so that ranks can share those of their ops."""
    for block in program.blocks:
        parts: list[bytes | memoryview] = [_Block(idx=block.index, parent_idx=block.parent).SerializeToString()]
        parts += [var.raw or encode_var(var) for var in block.vars.values()]
        for op in block.ops:
            parts += op.raw or encode_op(op)
        # The forward block comes last, so that it overrides a "none" in `extra`.
        parts += block.extra, _Block(forward_block_idx=block.forward).SerializePartialToString()
        yield [field_header(_IN_PROGRAM, sum(map(len, parts)))]
        yield parts
    yield [program.extra]
