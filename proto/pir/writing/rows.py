"""One ProgramDesc op as a PIR op, by its row read backwards."""

from collections import defaultdict
from typing import Any

from meshpass.errors import MeshpassError
from meshpass.ir import AttrKind, DType, Op
from meshpass.ir.attrs import VAR_KINDS
from meshpass.ir.variable import ITEM_BYTES

from ..constants import LIST_KINDS, TYPED_LISTS, Number, in_dtype
from ..ops import XSHAPE
from ..row import AttrRule, OperandRule, Translation
from ..table import OPTIMIZERS, TRANSLATIONS
from .defaults import ADDED, DEFAULTS, INERT
from .document import ANY_PLACE, CPU, Json, Operand, Result, TensorType, attribute, exact_type
from .values import Bindings

_NARROWER = {"assign_out_", "full_int_array", "mv"}  # special cases of other rows
_JSON_TYPES = {"int": "i32", "ints": "i32", "long": "i64", "longs": "i64", "float": "f32", "double": "f64"}
_SCALAR_DTYPES = {"int": DType.INT32, "long": DType.INT64, "float": DType.FLOAT32}
_UNUSED = TensorType(DType.UINT8, (-1,))  # as Paddle declares a mask or scratch space

ROWS: dict[str, dict[str, Translation]] = defaultdict(dict)  # for each type in ProgramDesc, its rows by PIR's type
for _name, _row in TRANSLATIONS.items():
    if _name not in _NARROWER and _name not in OPTIMIZERS:
        ROWS[_row.type][_name] = _row


def write_op(op: Op, bindings: Bindings) -> None:
    """By the first row that fits. An error's message is meant to follow "TYPE with"."""
    misfits = []
    for pir_type, row in ROWS[op.type].items():
        if not (misfit := _misfit(op, pir_type, row)):
            return _Inverse(op, row, bindings).write(pir_type)
        misfits.append(misfit)
    raise MeshpassError(misfits[-1])


def _misfit(op: Op, pir_type: str, row: Translation) -> str | None:
    """What the op has that the row would lose."""
    slots = {slot for rule in row.operands for slot in (rule.slot, rule.list_slot)}
    if unknown := [slot for slot, names in op.inputs.items() if names and slot not in slots]:
        return f"the input {unknown[0]}"
    known = {rule.name for rule in row.attrs.values()} | {rule.attr for rule in row.operands}
    for name, attr in op.attrs.items():
        if name in known or not INERT.fullmatch(name):
            # An attribute that no row names is a later option or a fusion. Each of those is off if it is zero or empty.
            differs = attr.value != row.fixed[name] if name in row.fixed else attr.value and name not in known
            if differs:
                return f"{name}={attr.value!r:.40}"
    if pir_type.endswith("_"):
        for result, operand in row.overwritten.items():
            if op.output(row.results[result]) not in (None, op.input(row.operands[operand].slot)):
                return f"{row.results[result]} in a variable of its own"
    return None


class _Inverse:
    def __init__(self, op: Op, row: Translation, bindings: Bindings) -> None:
        self._op, self._row, self._bindings = op, row, bindings
        self._defaults = DEFAULTS.get(op.type, {}) | ADDED.get(op.type, {})
        if (first := op.output(row.results[0])) is None:
            raise MeshpassError(f"no output {row.results[0]}")
        # Paddle goes by the attribute, if there is one, whatever the variable declares.
        chosen = [op.attr(rule.name) for rule in row.attrs.values() if rule.kind == "dtype"]
        self._dtype = chosen[0] if chosen and chosen[0] in ITEM_BYTES else bindings.declared(first).dtype

    def write(self, pir_type: str) -> None:
        op, row, bindings = self._op, self._row, self._bindings
        operands = [self._operand(rule) for rule in row.operands if rule.slot or rule.attr]
        if op.type == "rnn":  # the state of its dropout, which ProgramDesc has only as a result
            operands.append(bindings.document.scalar(0, DType.UINT8, (0,)))
        if not pir_type.endswith("_") and (updated := bindings.state.intersection(op.writes)):
            raise MeshpassError(f"an update of the stored {min(updated)}")
        attrs = {name: self._attribute(rule) for name, rule in row.attrs.items()}
        slots = [slot for slot in row.results if slot != XSHAPE or slot in row.list_results]
        for slot, tensors in zip(slots, bindings.document.add(pir_type, operands, [*map(self._result, slots)], attrs)):
            bindings.tensors.update(zip(op.outputs.get(slot, ()), tensors))
        if pir_type == "full":
            bindings.constants[bindings.read(op.writes[0])] = self._number("value")

    def _result(self, slot: str) -> Result:
        """PIR has every result, even one that an inference model leaves out."""
        types = [self._bindings.declared(name) for name in self._op.outputs.get(slot, ())]
        if slot == self._row.results[0]:
            types = [each._replace(dtype=self._dtype) for each in types[:1]] + types[1:]
        return types if slot in self._row.list_results else types[0] if types else _UNUSED

    def _operand(self, rule: OperandRule) -> Operand:
        bindings, document = self._bindings, self._bindings.document
        whole, listed = (self._op.inputs.get(slot, ()) for slot in (rule.slot, rule.list_slot))
        if (attr := self._op.attrs.get(rule.attr)) and attr.kind in VAR_KINDS and not whole and not listed:
            whole, listed = ((attr.value,), ()) if attr.kind == AttrKind.VAR else ((), attr.value)
        if rule.slot in self._row.list_operands:
            return [*map(bindings.read, whole)] or None
        if len(whole) + bool(listed) > 1:
            raise MeshpassError(f"several tensors for {rule.attr or rule.slot}")
        if whole or listed:
            return bindings.read(whole[0]) if whole else bindings.stacked(listed)
        if not rule.attr:
            return None
        if rule.kind in LIST_KINDS:
            return document.integers(self._value(rule.attr))
        if rule.kind == "number":
            return document.scalar(self._number(rule.attr), self._dtype)
        return document.scalar(self._value(rule.attr), _SCALAR_DTYPES[rule.kind])

    def _attribute(self, rule: AttrRule) -> Json:
        if rule.name == "place":
            return CPU if self._op.attr("force_cpu") else ANY_PLACE
        if rule.kind == "dtype":
            return attribute(self._dtype, "dtype")
        if rule.kind == "number":
            number = self._number(rule.name)
            return attribute(number, exact_type([number]))
        if rule.kind == "numbers":
            typed = self._op.attr(TYPED_LISTS[self._dtype][0]) if self._dtype in TYPED_LISTS else None
            numbers = tuple(in_dtype(each, self._dtype) for each in typed or self._value(rule.name))
            return attribute(numbers, exact_type(numbers))
        return attribute(self._value(rule.name), rule.json_type or _JSON_TYPES.get(rule.kind, ""))

    def _value(self, name: str) -> Any:
        default = self._row.fixed.get(name, self._defaults.get(name))
        if (attr := self._op.attrs.get(name)) is None:
            if default is None:
                raise MeshpassError(f"no attribute {name}")
            return default
        if attr.kind in VAR_KINDS:
            raise MeshpassError(f"a computed {name}")
        # Old files have integers for some flags and floats.
        return type(default)(attr.value) if isinstance(default, bool | float) else attr.value

    def _number(self, name: str) -> Number:
        """The text keeps the digits that a float32 loses."""
        if not (text := self._op.attr("str_value")):
            return in_dtype(self._value(name), self._dtype)
        return in_dtype(int(text) if text.lstrip("-").isdigit() else float(text), self._dtype)
