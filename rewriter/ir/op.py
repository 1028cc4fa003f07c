"""Ops. Two ops are the same only when they are one object: edits are anchored on that identity."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meshpass.ir.attrs import CHANGES, PASS, REASON, Attr, AttrKind, make_attr
from meshpass.ir.mesh import Guard, Span

Slots = dict[str, tuple[str, ...]]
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
    """When and where an op runs. Lowering turns all of it into plain ops, blocks and attributes."""

    gates: tuple[str, ...] = ()  # boolean variables, outermost first, that must all hold
    guard: Guard | None = None  # the ranks that run it
    ring: Span | None = None  # a collective's groups
    varies: tuple[Span, tuple[tuple[Attr, ...], ...]] | None = None  # attributes for each position in a span


EVERYWHERE = Placement()


@dataclass(slots=True, eq=False)
class Op:
    type: str
    inputs: Slots
    outputs: Slots
    attrs: dict[str, Attr]
    extra: bytes = b""  # the fields that the IR leaves out, as read
    raw: bytes | None = field(default=None, repr=False)  # this very op's bytes, as read or cached
    place: Placement = EVERYWHERE
    source: "Op | None" = field(default=None, repr=False)  # the op of which this is an edited copy
    reads: tuple[str, ...] = field(init=False, repr=False)
    writes: tuple[str, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.reads = _arguments(self.inputs)
        self.writes = _arguments(self.outputs)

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
    def role(self) -> int:
        found = self.attrs.get("op_role")
        return found.value if found is not None and isinstance(found.value, int) else Role.FORWARD

    @property
    def blocks(self) -> tuple[int, ...]:
        """The sub-blocks that this op runs."""
        found: tuple[int, ...] = ()
        for name in BLOCK_ATTRS.intersection(self.attrs):
            attr = self.attrs[name]
            if attr.kind == AttrKind.BLOCK:
                found += (attr.value,)
            elif attr.kind == AttrKind.BLOCKS:
                found += attr.value
        return tuple(sorted(found)) if found else found

    @property
    def origin(self) -> Origin | None:
        """The pass that inserted this op. None for the model's own ops."""
        return Origin(str(self.attr(PASS)), str(self.attr(REASON, ""))) if PASS in self.attrs else None

    @property
    def changes(self) -> tuple[Origin, ...]:
        """The passes that changed this op, oldest first."""
        found = self.attrs.get(CHANGES)
        entries = found.value if found is not None and found.kind == AttrKind.STRINGS else ()
        return tuple(Origin(*entry.partition(": ")[::2]) for entry in entries)

    def replace(
        self,
        *,
        type: str | None = None,
        inputs: Slots | None = None,
        outputs: Slots | None = None,
        attrs: dict[str, Attr] | None = None,
    ) -> "Op":
        return Op(
            type or self.type,
            self.inputs if inputs is None else inputs,
            self.outputs if outputs is None else outputs,
            self.attrs if attrs is None else attrs,
            self.extra,
            None,
            self.place,
            self.source or self,
        )

    def placed(self, **changes: Any) -> "Op":
        """The same op, bytes and all, with other fields in its placement."""
        copy = self.replace()
        copy.raw, copy.place = self.raw, self.place._replace(**changes)
        return copy

    def with_attrs(self, values: Mapping[str, Any]) -> "Op":
        """An attribute that the op already has keeps its kind."""
        attrs = dict(self.attrs)
        for name, value in values.items():
            attrs[name] = make_attr(name, value, attrs[name].kind if name in attrs else None)
        return self.replace(attrs=attrs)

    def renamed(self, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> "Op":
        return self.replace(inputs=_renamed(self.inputs, inputs), outputs=_renamed(self.outputs, outputs))

    def __str__(self) -> str:
        """How messages name the op."""
        return f"{self.type} (writes {self.writes[0]})" if self.writes else self.type


# Looking through every attribute of every op for its kind would be slow. The reader refuses other names.
BLOCK_ATTRS = frozenset(
    {"sub_block", "blocks", "optimize_blocks", "forward_block", "backward_block", "global_block", "step_block", "block"}
)


def _arguments(slots: Slots) -> tuple[str, ...]:
    names = sum(slots.values(), ())
    return tuple(name for name in names if name != NO_VARIABLE) if NO_VARIABLE in names else names


def _renamed(slots: Slots, names: Mapping[str, str]) -> Slots:
    if not names:
        return slots
    return {slot: tuple([names.get(name, name) for name in arguments]) for slot, arguments in slots.items()}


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
    return Op(op_type, _slots(inputs.items()), _slots(outputs.items()), made)


def _slots(given: Iterable[tuple[str, str | Sequence[str]]]) -> Slots:
    return {slot: (names,) if isinstance(names, str) else tuple(names) for slot, names in given}
