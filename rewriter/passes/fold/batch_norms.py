"""Merge a batch norm into the convolution or matrix product before it.

In test mode a batch norm is `scale * x + shift` for each channel. The scale goes into the layer's weight, and the
shift, together with the layer's own bias, becomes one new bias.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ... import ops as table
from ...ir import HALF, Op, build
from ...ir.edit import Edit
from ...ir.numbers import NUMPY_TYPES, Array
from ...ir.tensor import LazyTensor, in_memory
from ...ir.variable import NO_IDENTITY
from ...ops import Filter, Operands, Trait
from .constants import new_weight
from .values import NotComputedError, Values

_AT_ONCE = 2**18  # elements of a weight that are scaled together


class _StaysError(Exception):
    """Why a batch norm cannot be merged."""


class _Path(NamedTuple):
    """From a layer to its batch norm."""

    layer: Op
    filter: Filter
    steps: list[tuple[Op, str | None]]  # in order. Each adds the named bias, or else only moves elements


def merge_batch_norms(edit: Edit) -> dict[str, list[str]]:
    """Returns, for each reason, the results of the batch norms that stay."""
    program, values = edit.job.main, Values(edit.job)
    top = set(program.ops)
    left: dict[str, list[str]] = defaultdict(list)
    for op in program.all_ops():
        if table.row(op.type).statistics and values.has_weights:
            try:
                if op not in top:
                    raise _StaysError("it is inside a loop or a branch")
                _merge(edit, op, values)
            except _StaysError as reason:
                left[str(reason)].append(op.output("Y") or op.type)
    return left


def _merge(edit: Edit, norm: Op, values: Values) -> None:
    uses, main = values.uses, edit.main
    if not table.is_frozen(norm):
        raise _StaysError("it is in training mode. Put -p cut:test_mode=true before this pass")
    result = uses.only_result(norm, "Y")
    if result is None or norm.attr("fuse_with_relu"):
        raise _StaysError("it does more than normalise")
    axis = table.channel_axis(Operands(norm, uses.vars))
    layer, layout, steps = _path(norm, axis, values)
    if any(map(uses.is_quantized, (layer, norm, *(op for op, _ in steps)))):
        raise _StaysError("its layer is quantised")
    weight = uses.vars[layer.inputs[layout.slot][0]]
    if weight.name not in values.weights:
        raise _StaysError("its layer's weight is computed at run time")
    if uses.readers(weight.name) != [layer] or layer.reads.count(weight.name) > 1:
        raise _StaysError("other ops share its layer's weight")
    if weight.dtype is None or weight.dtype in HALF:
        raise _StaysError("its layer's weight is in half precision. Fold the model before -p amp")
    biases = [bias for _, bias in steps if bias is not None]
    scale, shift = _scale_and_shift(norm, biases, layout.groups * layout.channels, values)
    rank = len(uses.vars[norm.inputs["X"][0]].shape)
    if axis < rank - 1:  # the form that Paddle gives a convolution's bias, and that its deployment passes fuse
        shift = shift.reshape([-1 if dim == axis else 1 for dim in range(rank)])

    scaled = new_weight(
        edit, values, f"{weight.name}.folded", weight, _scaled(values.weights[weight.name], layout, scale)
    )
    bias = new_weight(edit, values, f"{weight.name}.folded_bias", weight, in_memory(shift, weight.dtype))
    # The values on the way differ from those that had these names.
    names = {weight.name: scaled.name}
    for op, added in [(layer, None), *steps]:
        old = op.output("Out") or op.writes[0]
        if added is None:
            names[old] = current = main.temporary(f"{old}.folded", uses.vars[old], identity=NO_IDENTITY).name
            main.change(op, op.renamed(names, {old: current}), "the batch norm after it is merged into the weight")
        else:
            names[old] = current
            main.remove(op, "its bias is merged with a batch norm's")
    main.before(norm, [build.add(current, bias.name, result, norm.role)], "it adds a merged batch norm's bias")
    main.remove(norm, "it is merged into the layer before it")


def _path(norm: Op, axis: int, values: Values) -> _Path:
    uses, name = values.uses, norm.inputs["X"][0]
    steps: list[tuple[Op, str | None]] = []
    while (op := uses.writer(name)) is not None:
        layout = table.filter_of(op, uses.vars)
        if layout is not None:
            if layout.axis != axis:
                raise _StaysError("its channels are not those of the layer before it")
            steps.reverse()
            readers = [*(step for step, _ in steps), norm]
            for writer, reader in zip([op, *readers], readers):
                if [other for each in writer.writes for other in uses.readers(each)] != [reader]:
                    raise _StaysError("other ops read its layer's result too")
            return _Path(op, layout, steps)
        if (slot := _bias_slot(op, axis, values)) is not None:
            steps.append((op, op.input(slot)))
            name = op.inputs["X" if slot == "Y" else "Y"][0]
        elif (before := table.channel_before(op, uses.vars, axis)) is not None:
            steps.append((op, None))
            name, axis = op.reads[0], before
        else:
            break
    raise _StaysError("no convolution or matrix product with its channels comes right before it")


def _bias_slot(op: Op, axis: int, values: Values) -> str | None:
    """The slot in which the op adds a constant to each channel."""
    if not table.has(op, Trait.ADDS):
        return None
    constant = (slot for slot in ("Y", "X") if values.is_given(op.inputs[slot][0]))
    return next((slot for slot in constant if table.bias_fits(op, values.uses.vars, slot, axis)), None)


def _scale_and_shift(norm: Op, biases: list[str], channels: int, values: Values) -> tuple[Array, Array]:
    def vector(name: str | None, absent: float = 0.0) -> Array:
        if name is not None and not values.is_given(name):
            raise _StaysError("its statistics or parameters are computed at run time")
        try:
            found = np.array(absent) if name is None else values.given(name)
            return np.broadcast_to(found.astype(np.float64).ravel(), channels)
        except (NotComputedError, ValueError):
            raise _StaysError("its parameters do not fit the layer before it") from None

    with np.errstate(all="ignore"):
        scale = vector(norm.input("Scale"), 1.0) / np.sqrt(vector(norm.input("Variance")) + norm.attr("epsilon", 1e-5))
        shift = vector(norm.input("Bias")) + scale * (sum(map(vector, biases)) - vector(norm.input("Mean")))
    if not np.isfinite([scale, shift]).all():
        raise _StaysError("its statistics give no finite result")
    return scale, shift


def _scaled(weight: LazyTensor, layout: Filter, scale: Array) -> LazyTensor:
    _, _, _, rows, channels, run = layout

    def pieces() -> Iterator[Array]:
        done = 0
        for piece in weight.pieces():
            for start in range(0, piece.size, _AT_ONCE):
                part = piece[start : start + _AT_ONCE]
                runs = np.arange(done, done + part.size) // run
                channel = runs // (rows * channels) * channels + runs % channels
                yield (part * scale[channel]).astype(NUMPY_TYPES[weight.dtype])
                done += part.size

    return weight._replace(pieces=pieces)
