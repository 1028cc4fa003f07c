"""Ops, to and from bytes."""

from functools import cache, lru_cache
from typing import Any

from google.protobuf.message import DecodeError

from meshpass.errors import MeshpassError
from meshpass.ir.attrs import Attr
from meshpass.ir.op import Op, Parts, Slots

from .attrs import decode_op_attr, encode_op_attr
from .schema import as_field, field_header, from_text, message_class, other_fields, require_fields, to_name
from .validate import checked_op_attr

_Op = message_class("Op")
_IN_BLOCK = 4
_INPUTS, _OUTPUTS, _TYPE = 1, 2, 3
_SLOT_NAME, _ARGUMENT = 1, 2


class OpDecoder:
    """Decodes the ops of one file, and equal parts of them only once."""

    def __init__(self, file: bytes) -> None:
        self._file, self._view, self._end = file, memoryview(file), 0
        self.name = cache(to_name)
        self._attr = cache(_named_attr)
        # All of an op but its slots repeats from layer to layer, call stack and all.
        self._rests: dict[bytes, tuple[dict[str, Attr], bytes]] = {}

    def decode(self, encoded: bytes) -> Op:
        message = _Op.FromString(encoded)
        op_type = self.name(message.type)
        if not op_type:
            raise DecodeError("an op has no type")
        try:
            inputs, outputs = self._slots(message.inputs[:]), self._slots(message.outputs[:])
            if (rest := other_fields(message, "inputs", "outputs")) not in self._rests:
                attrs = dict(map(self._attr, message.attrs[:]))  # Paddle writes some twice, and takes the last
                self._rests[rest] = attrs, other_fields(message, "type", "attrs")
        except MeshpassError as error:
            raise MeshpassError(f"op {op_type!r}: {error}") from None
        attrs, extra = self._rests[rest]
        return Op(op_type, inputs, outputs, attrs, extra, (self._in_file(as_field(_IN_BLOCK, encoded)),))

    def _in_file(self, field: bytes) -> bytes | memoryview:
        """The same bytes as a view of the file. With their call stacks, copies of the ops would double it in memory."""
        start = self._end if self._file.startswith(field, self._end) else self._file.find(field, self._end)
        self._end = len(self._file) if start < 0 else start + len(field)
        return field if start < 0 else self._view[start : self._end]

    def _slots(self, messages: list[Any]) -> Slots:
        name, slots = self.name, {}
        for slot in messages:
            if not (parameter := slot.parameter):
                require_fields(slot, "a slot", "parameter")
            slots[name(parameter)] = tuple(map(name, slot.arguments[:]))
        if len(slots) != len(messages):
            raise MeshpassError("it has two inputs or two outputs of one name")
        return slots


def _named_attr(encoded: bytes) -> tuple[str, Attr]:
    attr = checked_op_attr(decode_op_attr(encoded))
    return attr.name, attr


@lru_cache(maxsize=1 << 16)  # a name stands in several ops
def _argument(name: str) -> bytes:
    return as_field(_ARGUMENT, from_text(name))


@lru_cache(maxsize=1 << 14)
def _slot_start(number: int, slot: str, size: int) -> bytes:
    """What precedes a slot's arguments, which take `size` bytes."""
    name = as_field(_SLOT_NAME, from_text(slot))
    return field_header(number, len(name) + size) + name


@lru_cache(maxsize=4096)
def _rest(op_type: str, names: tuple[str, ...], encoded: tuple[bytes, ...], extra: bytes) -> bytes:
    """What follows the slots. One copy for all the ops that have these attributes, call stack and all."""
    attrs = dict(zip(names, encoded))
    return b"".join([as_field(_TYPE, from_text(op_type)), *map(attrs.__getitem__, sorted(names)), extra])


def encode_op(op: Op) -> Parts:
    """Encodes the op, with slots and attributes sorted by name, and keeps the bytes in `op.raw`."""
    fields: list[bytes] = []
    for number, slots in ((_INPUTS, op.inputs), (_OUTPUTS, op.outputs)):
        for slot in sorted(slots):
            arguments = b"".join(map(_argument, slots[slot]))
            fields += _slot_start(number, slot, len(arguments)), arguments
    try:
        attrs = tuple([attr.raw or encode_op_attr(attr) for attr in op.attrs.values()])
    except MeshpassError as error:
        raise MeshpassError(f"cannot write {op}: {error}") from None
    own, shared = b"".join(fields), _rest(op.type, tuple(op.attrs), attrs, op.extra)
    op.raw = field_header(_IN_BLOCK, len(own) + len(shared)) + own, shared
    return op.raw
