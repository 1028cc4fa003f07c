"""Protobuf's wire format: tags, varints and framed fields."""

from collections.abc import Iterator

VARINT, FIXED64, FRAMED, FIXED32 = 0, 1, 2, 5
_FIXED_WIDTHS = {FIXED64: 8, FIXED32: 4}
_ONE_BYTE = [bytes([number]) for number in range(0x80)]
_MASK64 = (1 << 64) - 1


class WireError(Exception):
    """The bytes are not the message that was expected."""


def make_tag(number: int, wire_type: int) -> int:
    return number << 3 | wire_type


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The unsigned number that starts at `at`, and where it ends."""
    number = shift = 0
    for byte in data[at : at + 10]:
        at += 1
        if byte < 0x80:
            return number | byte << shift, at
        number |= (byte & 0x7F) << shift
        shift += 7
    raise WireError("a number has no end")


def spans(data: bytes, at: int = 0, size: int | None = None) -> Iterator[tuple[int, int, int, int]]:
    """For each field from `at` to `size`: its tag, where it starts, where its value starts, and where it ends."""
    size = len(data) if size is None else size
    while at < size:
        start = at
        tag = data[at]
        at += 1
        if tag >= 0x80:
            tag, at = read_varint(data, start)
        if tag < 8 or at == size:
            raise WireError("a field has no number or no value")
        wire_type = tag & 7
        if wire_type == FRAMED:
            length = data[at]
            if length < 0x80:
                at += 1
            elif at + 1 < size and data[at + 1] < 0x80:
                length, at = length & 0x7F | data[at + 1] << 7, at + 2
            else:
                length, at = read_varint(data, at)
            end = at + length
        elif wire_type == VARINT:
            end = at + 1 if data[at] < 0x80 else read_varint(data, at)[1]
        elif wire_type in _FIXED_WIDTHS:
            end = at + _FIXED_WIDTHS[wire_type]
        else:
            raise WireError("a field has an unknown encoding")
        if end > size:
            raise WireError("a field runs past the end")
        yield tag, start, at, end
        at = end


class Fields:
    """A small message, taken apart field by field. What nobody takes is its `rest`."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._spans = list(spans(data))
        self._taken: set[int] = set()

    def values(self, number: int, wire_type: int = FRAMED) -> list[bytes]:
        """The encoded values of a field. Numbers may come one to a field, or packed."""
        plain, framed = make_tag(number, wire_type), make_tag(number, FRAMED)
        self._taken.update((plain, framed))
        found = []
        for tag, _, at, end in self._spans:
            if tag == plain:
                found.append(self._data[at:end])
            elif tag == framed:
                found += _unpack(self._data[at:end], wire_type)
        return found

    def integers(self, number: int) -> list[int]:
        return [to_int(value) for value in self.values(number, VARINT)]

    def integer(self, number: int, default: int = 0) -> int:
        found = self.integers(number)
        return found[-1] if found else default

    def required(self, number: int, wire_type: int, what: str) -> bytes:
        found = self.values(number, wire_type)
        if not found:
            raise WireError(f"{what} is missing")
        return found[-1]

    def message(self, number: int) -> "Fields":
        """A nested message, empty when absent. As in protobuf, several occurrences merge."""
        return Fields(b"".join(self.values(number)))

    def __bool__(self) -> bool:
        return bool(self._spans)

    def rest(self) -> bytes:
        return b"".join([self._data[start:end] for tag, start, _, end in self._spans if tag not in self._taken])


def _unpack(packed: bytes, wire_type: int) -> Iterator[bytes]:
    at = 0
    while at < len(packed):
        end = read_varint(packed, at)[1] if wire_type == VARINT else at + _FIXED_WIDTHS[wire_type]
        if end > len(packed):
            raise WireError("a list of numbers runs past its end")
        yield packed[at:end]
        at = end


def unframed(field: bytes) -> bytes:
    """The value of one framed field."""
    return field[read_varint(field, read_varint(field, 0)[1])[1] :]


def to_int(value: bytes) -> int:
    number = read_varint(value, 0)[0] & _MASK64
    return number - (1 << 64) if number >> 63 else number


def to_int32(value: bytes) -> int:
    """Some writers give a negative int32 only 32 bits, where protobuf gives it 64."""
    return (to_int(value) + (1 << 31)) % (1 << 32) - (1 << 31)


def to_text(value: bytes) -> str:
    return value.decode("utf-8", "surrogateescape")


def varint(number: int) -> bytes:
    if 0 <= number < 0x80:
        return _ONE_BYTE[number]
    number &= _MASK64
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def from_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def framed_field(number: int, value: bytes) -> bytes:
    size = len(value)
    if number < 16 and size < 0x4000:  # nearly every field, so it is spelled out
        if size < 0x80:
            return b"%c%c%b" % (number << 3 | FRAMED, size, value)
        return b"%c%c%c%b" % (number << 3 | FRAMED, size & 0x7F | 0x80, size >> 7, value)
    return varint(make_tag(number, FRAMED)) + varint(size) + value


def plain_field(number: int, wire_type: int, value: bytes) -> bytes:
    """A field of any wire type, from its encoded value."""
    return framed_field(number, value) if wire_type == FRAMED else varint(make_tag(number, wire_type)) + value


def integer_field(number: int, value: int) -> bytes:
    return plain_field(number, VARINT, varint(value))
