"""Blocks and whole programs, to and from bytes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from meshpass.errors import MeshpassError
from meshpass.ir.op import Op
from meshpass.ir.program import Block, Program
from meshpass.ir.variable import Var

from .ops import OpDecoder, encode_op
from .schema import field_header, message_class, other_fields, require_fields
from .variables import decode_var, encode_var

T = TypeVar("T")
_Program, _Block = message_class("Program"), message_class("Block")
_IN_PROGRAM = 1


@dataclass
class Decoded:
    """The ops and variables of the last file that was read, by their bytes. The ranks of a job differ in few."""

    ops: dict[bytes, Op] = field(default_factory=dict)
    vars: dict[bytes, Var] = field(default_factory=dict)


def decode_program(data: bytes, last: Decoded | None = None) -> Program:
    """With `last`, the program shares objects with the one before it, and then takes its place there."""
    # An op that outlives its program must not be a view of the file.
    message, decoder = _Program.FromString(data), OpDecoder(data if last is None else b"")
    decode_op, decode_variable = decoder.decode, partial(decode_var, to_name=decoder.name)
    op_of = decode_op if last is None else _reusing(last.ops, decode_op)
    var_of = decode_variable if last is None else _reusing(last.vars, decode_variable)
    blocks = tuple(_decode_block(block, op_of, var_of) for block in message.blocks)
    return Program(blocks, other_fields(message, "blocks"), raw=data)


def _reusing(kept: dict[bytes, T], decode: Callable[[bytes], T]) -> Callable[[bytes], T]:
    earlier = kept.copy()
    kept.clear()

    def reuse(encoded: bytes) -> T:
        kept[encoded] = found = earlier.pop(encoded, None) or decode(encoded)  # two equal ops stay two objects
        return found

    return reuse


def _decode_block(message: Any, op_of: Callable[[bytes], Op], var_of: Callable[[bytes], Var]) -> Block:
    variables: dict[str, Var] = {}
    for var in map(var_of, message.vars[:]):
        first = variables.setdefault(var.name, var)
        if first is not var and encode_var(first.replace()) != encode_var(var):
            raise MeshpassError(f"variable {var.name!r} is declared twice in one block, with different descriptions")
    ops = tuple(map(op_of, message.ops))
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
