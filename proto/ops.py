"""Ops, to and from bytes."""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from meshpass.errors import MeshpassError
from meshpass.ir.attrs import Attr
from meshpass.ir.op import Op, Slots
from meshpass.proto import wire
from meshpass.proto.attrs import ON_OP, OP_ATTR_TAG, decode_attr, encode_op_attr
from meshpass.proto.validate import checked_op_attr
from meshpass.proto.wire import FRAMED, Fields, WireError, framed_field, from_text, make_tag, to_text

IN_BLOCK = 4
_INPUTS, _OUTPUTS, _TYPE = 1, 2, 3
_SLOT_NAME, _SLOT_ARGUMENTS = 1, 2
_INPUT_TAG, _OUTPUT_TAG, _TYPE_TAG = (make_tag(number, FRAMED) for number in (_INPUTS, _OUTPUTS, _TYPE))
_SLOT_NAME_TAG, _ARGUMENT_TAG = make_tag(_SLOT_NAME, FRAMED), make_tag(_SLOT_ARGUMENTS, FRAMED)
_SHORT_HEADS = [chr(_ARGUMENT_TAG) + chr(size) for size in range(0x80)]

_Slot = tuple[str, tuple[str, ...]]


class Names(dict[bytes, str]):
    """Decoded names. One object for each name makes every later look-up of it quick."""

    def __missing__(self, encoded: bytes) -> str:
        name = self[encoded] = encoded.decode("utf-8", "surrogateescape")
        return name


class _Tail(NamedTuple):
    """What follows an op's slots. It repeats from layer to layer, call stack and all."""

    type: str
    attrs: dict[str, Attr]
    extra: bytes
    slots: list[tuple[int, _Slot]]  # only from writers that put fields in another order than Paddle does


class OpDecoder:
    """Decodes the ops of one file, and equal parts of them only once."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._tails: dict[bytes, _Tail] = {}
        self._attrs: dict[bytes, Attr] = {}

    def decode(self, data: bytes, at: int, stop: int, raw: memoryview) -> Op:
        """The op whose fields run from `at` to `stop`. The loop is spelled out since most of a read is spent in it."""
        names = self._names
        inputs: Slots = {}
        outputs: Slots = {}
        last, given = stop - 4, 0
        while at < last and ((tag := data[at]) == _INPUT_TAG or tag == _OUTPUT_TAG):
            slots = inputs if tag == _INPUT_TAG else outputs
            size, name_size = data[at + 1], data[at + 3]
            end, name_end = at + 2 + size, at + 4 + name_size
            short = size < 0x80 and end < last and data[at + 2] == _SLOT_NAME_TAG
            if (
                short
                and name_end + 1 < end
                and data[name_end] == _ARGUMENT_TAG
                and data[name_end + 1] == end - name_end - 2
            ):
                slots[names[data[at + 4 : name_end]]] = (names[data[name_end + 2 : end]],)
            elif short and name_end == end:
                slots[names[data[at + 4 : end]]] = ()
            else:
                _, _, value_at, end = next(wire.spans(data, at, stop))
                slot, arguments = self._slot(data[value_at:end])
                slots[slot] = arguments
            at = end
            given += 1
        encoded = data[at:stop]
        tail = self._tails.get(encoded)
        if tail is None:
            tail = self._tails[encoded] = self._tail(encoded)
        op_type, attrs, extra, late_slots = tail
        for tag, (slot, arguments) in late_slots:
            (inputs if tag == _INPUT_TAG else outputs)[slot] = arguments
            given += 1
        if given != len(inputs) + len(outputs):
            raise MeshpassError("it has two inputs or two outputs of one name")
        return Op(op_type, inputs, outputs, attrs, extra, raw)

    def _slot(self, encoded: bytes) -> _Slot:
        fields = Fields(encoded)
        name = self._names[fields.required(_SLOT_NAME, FRAMED, "a slot's name")]
        return name, tuple([self._names[argument] for argument in fields.values(_SLOT_ARGUMENTS)])

    def _tail(self, encoded: bytes) -> _Tail:
        op_type, attrs, extra, slots = "", {}, [], []
        for tag, start, at, end in wire.spans(encoded):
            if tag == OP_ATTR_TAG:
                raw = encoded[start:end]
                attr = self._attrs.get(raw)
                if attr is None:
                    attr = self._attrs[raw] = checked_op_attr(decode_attr(raw, ON_OP))
                attrs[attr.name] = attr  # Paddle writes some twice, and takes the last
            elif tag == _TYPE_TAG:
                op_type = self._names[encoded[at:end]]
            elif tag in (_INPUT_TAG, _OUTPUT_TAG):
                slots.append((tag, self._slot(encoded[at:end])))
            else:
                extra.append(encoded[start:end])
        if not op_type:
            raise WireError("an op's type is missing")
        return _Tail(op_type, attrs, b"".join(extra), slots)


def type_of(raw: bytes) -> str:
    """For messages about an op that could not be decoded."""
    return to_text(Fields(wire.unframed(raw)).required(_TYPE, FRAMED, "an op's type"))


def encode_op(op: Op) -> bytes:
    """Encodes the op, with slots and attributes sorted by name, and keeps the bytes in `op.raw`."""
    parts: list[bytes] = []
    for number, slots in ((_INPUTS, op.inputs), (_OUTPUTS, op.outputs)):
        for slot in sorted(slots) if len(slots) > 1 else slots:
            if len(arguments := slots[slot]) == 1:
                name = arguments[0].encode("utf-8", "surrogateescape")
                parts += _slot_head(number, slot, len(name)), name
            else:
                parts.append(framed_field(number, _encode_name(_SLOT_NAME, slot) + _encode_arguments(arguments)))
    parts.append(_encode_name(_TYPE, op.type))
    attrs = op.attrs
    try:
        parts += [
            raw if (raw := attr.raw) and raw[0] == OP_ATTR_TAG else encode_op_attr(attr)
            for attr in map(attrs.__getitem__, sorted(attrs))
        ]
    except MeshpassError as error:
        raise MeshpassError(f"cannot write {op}: {error}") from None
    parts.append(op.extra)
    op.raw = encoded = framed_field(IN_BLOCK, b"".join(parts))
    return encoded


def _encode_arguments(names: tuple[str, ...]) -> bytes:
    """Each rank's conditional blocks list thousands of names. Short ASCII ones are framed as text, all at once."""
    with suppress(IndexError, UnicodeEncodeError):  # a name is long, or not ASCII
        return "".join([_SHORT_HEADS[len(name)] + name for name in names]).encode("ascii")
    return b"".join([framed_field(_SLOT_ARGUMENTS, from_text(name)) for name in names])


@lru_cache(maxsize=1 << 14)
def _slot_head(number: int, slot: str, size: int) -> bytes:
    """All that comes before a slot's only argument. It depends on the argument's size alone."""
    whole = framed_field(number, _encode_name(_SLOT_NAME, slot) + framed_field(_SLOT_ARGUMENTS, bytes(size)))
    return whole[: len(whole) - size]


@lru_cache(maxsize=4096)
def _encode_name(number: int, name: str) -> bytes:
    return framed_field(number, from_text(name))
