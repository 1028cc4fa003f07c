"""Blocks and whole programs, to and from bytes."""

from meshpass.errors import MeshpassError
from meshpass.ir.op import Bytes, Op
from meshpass.ir.program import Block, Program
from meshpass.ir.variable import Var
from meshpass.proto import ops, variables, wire
from meshpass.proto.ops import Names, OpDecoder, encode_op
from meshpass.proto.variables import decode_var, encode_var
from meshpass.proto.wire import FRAMED, VARINT, Fields, integer_field, make_tag

_INDEX, _PARENT, _FORWARD = 1, 2, 5
_BLOCK_TAG = make_tag(1, FRAMED)
_VAR_TAG, _OP_TAG = make_tag(variables.IN_BLOCK, FRAMED), make_tag(ops.IN_BLOCK, FRAMED)


def decode_program(data: bytes) -> Program:
    names = Names()
    decoder = OpDecoder(names)
    blocks, extra = [], []
    for tag, start, at, end in wire.spans(data):
        if tag == _BLOCK_TAG:
            blocks.append(_decode_block(data, at, end, names, decoder))
        else:
            extra.append(data[start:end])
    return Program(tuple(blocks), b"".join(extra), data)


def _decode_block(data: bytes, begin: int, stop: int, names: Names, decoder: OpDecoder) -> Block:
    block_ops: list[Op] = []
    block_vars: dict[str, Var] = {}
    others, view = [], memoryview(data)  # with their call stacks, copies of the ops would double the file in memory
    for tag, start, at, end in wire.spans(data, begin, stop):
        if tag == _OP_TAG:
            try:
                block_ops.append(decoder.decode(data, at, end, view[start:end]))
            except MeshpassError as error:
                raise MeshpassError(f"op {ops.type_of(data[start:end])!r}: {error}") from None
        elif tag == _VAR_TAG:
            var = decode_var(data[start:end], at - start, names)
            first = block_vars.setdefault(var.name, var)
            if first is not var and encode_var(first.replace()) != encode_var(var):
                raise MeshpassError(
                    f"variable {var.name!r} is declared twice in one block, with different descriptions"
                )
        else:
            others.append(data[start:end])
    fields = Fields(b"".join(others))
    index = wire.to_int32(fields.required(_INDEX, VARINT, "a block's index"))
    parent = wire.to_int32(fields.required(_PARENT, VARINT, "a block's parent"))
    with_forward = fields.rest()
    given = fields.values(_FORWARD, VARINT)
    forward = wire.to_int32(given[-1]) if given else -1
    if forward == -1 or forward == index == 0:  # two ways to spell "none", which stay in the file as they are
        return Block(index, parent, block_vars, tuple(block_ops), None, with_forward)
    return Block(index, parent, block_vars, tuple(block_ops), forward, fields.rest())


def encode_program(program: Program) -> list[Bytes]:
    parts: list[Bytes] = []
    for block in program.blocks:
        fields = _block_fields(block)
        parts.append(wire.varint(_BLOCK_TAG) + wire.varint(sum(map(len, fields))))
        parts += fields
    parts.append(program.extra)
    return parts


def _block_fields(block: Block) -> list[Bytes]:
    fields: list[Bytes] = [integer_field(_INDEX, block.index), integer_field(_PARENT, block.parent)]
    fields += [var.raw or encode_var(var) for var in block.vars.values()]
    fields += [op.raw or encode_op(op) for op in block.ops]
    fields.append(block.extra)
    if block.forward is not None:  # last, so that it overrides a "none" in `extra`
        fields.append(integer_field(_FORWARD, block.forward))
    return fields
