"""Ops. Two ops are the same only when they are one object: edits are anchored on that identity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from .attrs import CHANGES, PASS, REASON, Attr, AttrKind, make_attr
from .mesh import ProcessGroup, RankMask

Slots = dict[str, tuple[str, ...]]
Parts = tuple[bytes | memoryview, ...]
NO_VARIABLE = "@EMPTY@"  # Paddle's placeholder in a list of gradients


class Role:
    """The bits of `op_role`."""

    FORWARD = 0
    BACKWARD = 1
    OPTIMIZE = 2
    SCHEDULE = 16
    LOSS = 256


class Origin(NamedTuple):
    """Which pass made a change, and why."""

    pass_name: str
    reason: str


class Placement(NamedTuple):
    """When and where an op runs. Emitting turns all of it into plain ops, blocks and attributes."""

    predicates: tuple[str, ...] = ()  # boolean variables, outermost first, that must all hold
    mask: RankMask | None = None  # the ranks that run it
    ring: ProcessGroup | None = None  # a collective's groups
    varies: tuple[ProcessGroup, tuple[tuple[Attr, ...], ...]] | None = None  # attributes for each position in a group
    op_range: str | None = None  # the range of a pipeline stage's program in which it lies


EVERYWHERE = Placement()


@dataclass(slots=True, eq=False)
class Op:
    type: str
    inputs: Slots
    outputs: Slots
    attrs: dict[str, Attr]
    extra: bytes = b""  # the fields that the IR leaves out, as read
    raw: Parts | None = field(default=None, repr=False)  # this very op's bytes, as read or cached
    place: Placement = EVERYWHERE
    source: "Op | None" = field(default=None, repr=False)  # the op of which this is an edited copy
    reads: tuple[str, ...] = field(init=False, repr=False)
    writes: tuple[str, ...] = field(init=False, repr=False)
    role: int = field(init=False, repr=False)
    blocks: tuple[int, ...] = field(init=False, repr=False)  # the sub-blocks that it runs

    def __post_init__(self) -> None:
        self.reads, self.writes = _arguments(self.inputs), _arguments(self.outputs)
        self._read_attrs()

    def _read_attrs(self) -> None:
        role = self.attrs.get("op_role")
        self.role = role.value if role is not None and type(role.value) is int else Role.FORWARD
        self.blocks = () if self.attrs.keys().isdisjoint(BLOCK_ATTRS) else _blocks(self.attrs)

    def attr(self, name: str, default: Any = None) -> Any:
        found = self.attrs.get(name)
        return default if found is None else found.value

    def input(self, slot: str) -> str | None:
        names = self.inputs.get(slot)
        return names[0] if names else None

    def output(self, slot: str) -> str | None:
        names = self.outputs.get(slot)
        return names[0] if names else None

    @property
    def origin(self) -> Origin | None:
        """The pass that inserted this op. None for the model's own ops."""
        return _origin(self.attrs[PASS].value, self.attr(REASON, "")) if PASS in self.attrs else None

    @property
    def changes(self) -> tuple[Origin, ...]:
        """The passes that changed this op, oldest first."""
        found = self.attrs.get(CHANGES)
        return _changes(found.value) if found is not None and found.kind == AttrKind.STRINGS else ()

    def replace(
        self,
        *,
        type: str | None = None,
        inputs: Slots | None = None,
        outputs: Slots | None = None,
        attrs: dict[str, Attr] | None = None,
    ) -> "Op":
        copy = self._copy(self.attrs if attrs is None else attrs)
        copy.type = type or self.type
        if inputs is not None:
            copy.inputs, copy.reads = inputs, _arguments(inputs)
        if outputs is not None:
            copy.outputs, copy.writes = outputs, _arguments(outputs)
        if attrs is not None:
            copy._read_attrs()
        return copy

    def _copy(self, attrs: dict[str, Attr]) -> "Op":
        """Field by field, since a rewrite copies every op several times and most of what is derived still holds."""
        copy = Op.__new__(Op)
        copy.type, copy.inputs, copy.outputs = self.type, self.inputs, self.outputs
        copy.attrs, copy.extra, copy.raw = attrs, self.extra, None
        copy.place, copy.source, copy.role = self.place, self.source or self, self.role
        copy.reads, copy.writes, copy.blocks = self.reads, self.writes, self.blocks
        return copy

    def marked(self, marks: dict[str, Attr]) -> "Op":
        """A copy with more attributes, none of which gives a role or a block."""
        return self._copy(self.attrs | marks)

    def placed(self, **changes: Any) -> "Op":
        """The same op, bytes and all, with other fields in its placement."""
        copy = self._copy(self.attrs)
        copy.raw, copy.place = self.raw, placement(self.place, **changes)
        return copy

    def with_attrs(self, values: Mapping[str, Any]) -> "Op":
        """An attribute that the op already has keeps its kind."""
        attrs = self.attrs.copy()
        for name, value in values.items():
            attrs[name] = make_attr(name, value, attrs[name].kind if name in attrs else None)
        return self.replace(attrs=attrs)

    def renamed(self, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> "Op":
        return self.replace(inputs=_renamed(self.inputs, inputs), outputs=_renamed(self.outputs, outputs))

    def __str__(self) -> str:
        """How messages name the op."""
        return f"{self.type} (writes {self.writes[0]})" if self.writes else self.type


_BLOCK_KINDS = (AttrKind.BLOCK, AttrKind.BLOCKS)
# Looking through every attribute of every op for its kind would be slow. The reader refuses other names.
BLOCK_ATTRS = frozenset(
    {"sub_block", "blocks", "optimize_blocks", "forward_block", "backward_block", "global_block", "step_block", "block"}
)


@lru_cache(maxsize=4096)
def placement(place: Placement, **changes: Any) -> Placement:
    """One object for all the ops that are placed alike."""
    return place._replace(**changes)


@lru_cache(maxsize=4096)
def _origin(pass_name: object, reason: object) -> Origin:
    return Origin(str(pass_name), str(reason))


@lru_cache(maxsize=4096)
def _changes(entries: tuple[str, ...]) -> tuple[Origin, ...]:
    return tuple(Origin(*entry.partition(": ")[::2]) for entry in entries)


def _blocks(attrs: dict[str, Attr]) -> tuple[int, ...]:
    named = [attrs[name] for name in BLOCK_ATTRS.intersection(attrs)]
    listed = [
        attr.value if attr.kind == AttrKind.BLOCKS else (attr.value,) for attr in named if attr.kind in _BLOCK_KINDS
    ]
    return tuple(sorted(sum(listed, ())))


def _arguments(slots: Slots) -> tuple[str, ...]:
    names = sum(slots.values(), ())
    return tuple([name for name in names if name != NO_VARIABLE]) if NO_VARIABLE in names else names


def _renamed(slots: Slots, names: Mapping[str, str]) -> Slots | None:
    return {slot: _renamed_in_slot(given, names) for slot, given in slots.items()} if names else None


def _renamed_in_slot(given: tuple[str, ...], names: Mapping[str, str]) -> tuple[str, ...]:
    if len(given) == 1:  # as in most slots
        return (names.get(given[0], given[0]),)
    return given and tuple(map(names.get, given, given))


def make_op(
    op_type: str,
    inputs: Mapping[str, str | Sequence[str]],
    outputs: Mapping[str, str | Sequence[str]],
    role: int,
    **attrs: Any,
) -> Op:
    """A new op. Attribute kinds follow from Python types; pass an `Attr` for any other kind."""
    attrs["op_role"] = role
    made = {name: make_attr(name, value) for name, value in attrs.items()}
    return Op(op_type, _slots(inputs), _slots(outputs), made)


def _slots(given: Mapping[str, str | Sequence[str]]) -> Slots:
    return {slot: (names,) if isinstance(names, str) else tuple(names) for slot, names in given.items()}
