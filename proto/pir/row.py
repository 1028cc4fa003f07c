"""How a row of the table is written.

    "embedding=lookup_table_v2": row("Ids W -> Out", "padding_idx:long", grad="Ids W -> W", sparse=False)

- The key lists the PIR ops that share the row, each with its ProgramDesc type after `=` if that differs.
- The signature gives the slot of each operand and each result, in PIR's order. `_` has no slot. Operands and results
  may be missing at the end, and a missing XShape is made up. A slot that holds a list ends in `+`.
- An operand `NAME:KIND` becomes an attribute if it is constant. Otherwise it goes to one of the slots that follow it:
  `|SLOT` takes the tensor, and `|SLOT+` a list of its elements.
- Attributes are written `NAME`, with `=NAME` if ProgramDesc has another, and `:KIND` if their value does not tell it.
  `/TYPE` follows if JSON's type is not the one of that kind or value. `place` is PIR's alone.
- Keywords are attributes that have one value. An op that gives them another is refused. They are written to JSON only
  if they are listed among the attributes too.
- `grad` lists the slots that the gradient op reads from the forward op. After `->` come the slots whose gradients it
  writes, if those are not the first operands. An op whose gradient is an ordinary op names that as `adjoint`.
- An op that ends in `_` works in place. A result SLOTOut overwrites the operand SLOT, or else the first result
  overwrites the operand at `overwrites`.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

GRADIENT = "_grad"


class OperandRule(NamedTuple):
    slot: str  # where the tensor goes, if anywhere
    attr: str = ""
    kind: str = ""
    list_slot: str = ""


class AttrRule(NamedTuple):
    name: str  # in ProgramDesc
    kind: str
    json_type: str  # of the value, or of its items


@dataclass(frozen=True)
class Translation:
    type: str
    operands: tuple[OperandRule, ...]
    results: tuple[str, ...]
    list_operands: frozenset[str]
    list_results: frozenset[str]
    attrs: dict[str, AttrRule]  # by the name in PIR
    fixed: dict[str, Any]
    saved: tuple[str, ...] | None  # None if it has no gradient op
    differentiated: tuple[int, ...]  # the operand of each result of the gradient op
    adjoint: str
    overwritten: dict[int, int]  # for each result that is written in place, its operand


def row(
    signature: str, attrs: str = "", *, grad: str | None = None, adjoint: str = "", overwrites: int = 0, **fixed: Any
) -> Translation:
    left, right = signature.split("->")
    (inputs, list_operands), (outputs, list_results) = _slots(left), _slots(right)
    saved, _, written = (grad or "").partition("->")
    updated = [output.removesuffix("Out") for output in outputs]
    return Translation(
        type="",
        operands=tuple(map(_operand, inputs)),
        results=tuple(outputs),
        list_operands=list_operands,
        list_results=list_results,
        attrs=dict(map(_attribute, attrs.split())),
        fixed=fixed,
        saved=None if grad is None else tuple(saved.split()),
        differentiated=tuple(map(inputs.index, written.split())) or tuple(range(len(inputs))),
        adjoint=adjoint,
        overwritten={i: inputs.index(slot) for i, slot in enumerate(updated) if slot in inputs} or {0: overwrites},
    )


def by_pir_type(rows: dict[str, Translation]) -> dict[str, Translation]:
    pairs = ((word.partition("="), each) for words, each in rows.items() for word in words.split())
    return {pir: replace(each, type=legacy or pir.removesuffix("_")) for (pir, _, legacy), each in pairs}


def _slots(side: str) -> tuple[list[str], frozenset[str]]:
    """The words, and the slots that hold a list."""
    lists = frozenset(word[:-1] for word in side.split() if word.endswith("+") and ":" not in word)
    return [word[:-1] if word[:-1] in lists else word for word in side.split()], lists


def _operand(word: str) -> OperandRule:
    if ":" not in word:
        return OperandRule("" if word == "_" else word)
    constant, *slots = word.split("|")
    attr, kind = constant.split(":")
    whole = next((slot for slot in slots if not slot.endswith("+")), "")
    return OperandRule(whole, attr, kind, next((slot[:-1] for slot in slots if slot.endswith("+")), ""))


def _attribute(word: str) -> tuple[str, AttrRule]:
    word, _, json_type = word.partition("/")
    names, _, kind = word.partition(":")
    pir, _, legacy = names.partition("=")
    return pir, AttrRule(legacy or pir, kind, json_type)
