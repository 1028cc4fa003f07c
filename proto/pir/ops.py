"""One node as a ProgramDesc op, by its row."""

from meshpass.errors import MeshpassError
from meshpass.ir import Attr, Op, Slots
from meshpass.ir.attrs import make_attr

from .constants import LIST_KINDS, Number, attributes, constant_of, elements_of
from .graph import PirOp, Values
from .names import GRAD
from .row import GRADIENT, OperandRule, Translation

XSHAPE = "XShape"
# What stands in an attribute for an entry that a tensor gives. For expand_v2, -1 would mean "as in the input".
_COMPUTED, _COMPUTED_EXPANSION = -1, -2


def forward_op(node: PirOp, row: Translation) -> Op:
    """An error's message says what the row cannot express, and is meant to follow "TYPE with"."""
    if any(node.operands[len(row.operands) :]) or any(node.results[len(row.results) :]) or not node.writes:
        raise MeshpassError(f"{len(node.operands)} operands and {len(node.results)} results")
    if any(value.dtype is None for value in node.reads + node.writes):
        raise MeshpassError("a value that is sparse, is no tensor, or has a dtype that Paddle 2.6 lacks")
    dtype = node.writes[0].dtype
    attrs = [make_attr(name, value) for name, value in row.fixed.items()]
    for name, value in node.attrs.items():
        if name in row.attrs and name not in row.fixed:
            attrs += attributes(row.attrs[name].name, row.attrs[name].kind, value, dtype)
        elif name not in row.fixed or value != row.fixed[name]:
            raise MeshpassError(f"{name}={value!r:.40}")
    inputs: Slots = {}
    for rule, values in zip(row.operands, node.operands):
        slot = rule.slot
        if rule.attr and values:
            slot, values, entries = _folded(rule, values, _COMPUTED_EXPANSION if row.type == "expand_v2" else _COMPUTED)
            attrs += attributes(rule.attr, rule.kind, entries, dtype) if entries is not None else []
        if slot and values:
            inputs[slot] = _names(values)
    outputs = {slot: _names(values) for slot, values in zip(row.results, node.results) if values}
    if XSHAPE in row.results:
        outputs.setdefault(XSHAPE, (f"{node.writes[0].name}.xshape",))
    return _completed(Op(row.type, inputs, outputs, _by_name(attrs)), node)


def gradient_op(node: PirOp, forward: PirOp, row: Translation, op: Op) -> Op:
    """`op` is the translation of `forward`."""
    slots = op.inputs | op.outputs
    saved = ((word.partition("=")[0], word.rpartition("=")[2]) for word in row.saved or ())
    inputs = {slot: slots[source] for slot, source in saved if source in slots}
    incoming = {value.gradient_of: value for value in node.reads if value.gradient_of}
    for slot, values in zip(row.results, forward.results):
        if gradients := tuple(incoming[value] for value in values if value in incoming):
            if len(gradients) != len(values):
                raise MeshpassError(f"{node.type} has gradients for only some of the results in a list")
            inputs[slot + GRAD] = _names(gradients)
    written = zip(row.differentiated, node.results)
    outputs = {row.operands[i].slot + GRAD: _names(values) for i, values in written if values}
    return Op(op.type + GRADIENT, inputs, outputs, op.attrs)


def _names(values: Values) -> tuple[str, ...]:
    return tuple(value.name for value in values)


def _by_name(attrs: list[Attr]) -> dict[str, Attr]:
    return {attr.name: attr for attr in attrs}


def _folded(rule: OperandRule, values: Values, computed: int) -> tuple[str, Values, Number | tuple[Number, ...] | None]:
    """The slot and the tensors that are still needed, and the attribute's value."""
    is_list = rule.kind in LIST_KINDS
    if len(values) == 1 and (numbers := constant_of(values[0])) is not None and (is_list or len(numbers) == 1):
        return "", (), numbers if is_list else numbers[0]
    if is_list and (elements := elements_of(values)) is not None:
        known = [constant_of(element) for element in elements]
        entries = tuple(each[0] if each else computed for each in known)
        if all(known):
            return "", (), entries
        if rule.list_slot:
            return rule.list_slot, elements, entries
    if not rule.slot or len(values) != 1:
        raise MeshpassError(f"a computed {rule.attr}")
    return rule.slot, values, () if is_list else 1


def _completed(op: Op, node: PirOp) -> Op:
    """With the attributes that PIR leaves to the types of the values."""
    source, result = (node.reads or node.writes)[0], node.writes[0]
    added: dict[str, object] = {}
    if op.type == "cast":
        added = {"in_dtype": source.dtype, "use_mkldnn": False}  # without it, jit.load fails in Paddle 2.6
    elif op.type == "assign_value":
        added = {"shape": result.shape}
    elif op.type == "set_value":
        added = {"dtype": result.dtype}
    elif op.type in ("slice", "strided_slice"):
        added = {"infer_flags": (1 if len(op.inputs) == 1 else -1,) * len(op.attr("axes", ()))}
        if any(stride < 0 and end < 0 for stride, end in zip(op.attr("strides", ()), op.attr("ends", ()))):
            raise MeshpassError("a negative step and an open or negative end, which Paddle's versions read differently")
    elif "keep_dim" in op.attrs:
        converts = source.dtype != result.dtype
        added = {"in_dtype": source.dtype if converts else -1, "out_dtype": result.dtype if converts else -1}
        added["reduce_all"] = bool(op.attr("reduce_all")) or not op.attr("dim")
    return op.with_attrs(added) if added else op
