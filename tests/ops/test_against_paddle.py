"""Each op runs in Paddle whole, and then in halves along each of its factors."""

from dataclasses import dataclass

import numpy as np
import pytest
from paddle.base import core

from meshpass import ops
from meshpass.ir.attrs import AttrKind, make_attr
from meshpass.ops.table import ROWS
from support.fused_ops import COMPOSED
from support.op_cases import CASES, SHAPES_ALONE
from support.op_runner import Case, run

PARTS = 2


@dataclass
class Cut:
    """An op, cut along one factor."""

    op: object
    factors: ops.Factors
    factor: int

    def axes(self, slots):
        """For each argument: its slot, its name, and the dimension that is cut or None."""
        for slot, names in slots.items():
            for name, dims in zip(names, self.factors.slots.get(slot, [()] * len(names)), strict=True):
                yield slot, name, dims.index(self.factor) if self.factor in dims else None

    def name(self, name, part):
        return f"{name}/{self.factor}/{part}"

    def part(self, part, variables, values):
        """The op on one part, with its inputs' values and its operands' shapes."""
        local = dict(variables)
        for _, name, axis in (*self.axes(self.op.inputs), *self.axes(self.op.outputs)):
            shape = variables[name].shape
            halved = tuple(size // PARTS if i == axis and size > 0 else size for i, size in enumerate(shape))
            local[name] = variables[name].replace(shape=halved)
        op = self.op.with_attrs(ops.local_attrs(self.op, local))
        if ops.forward_type(op.type) == "lookup_table_v2" and self.factors.slots["W"][0][0] == self.factor:
            start, ids = part * local[op.input("W")].shape[0], op.input("Ids")
            # As the partitioner does, since the sharded op has no padding row.
            beyond = variables[op.input("W")].shape[0]
            values = values | {ids: np.where(values[ids] == op.attr("padding_idx", -1), beyond, values[ids])}
            op = op.replace(type=op.type.replace("lookup_table_v2", "c_embedding"), attrs={})
            op = op.with_attrs(
                {
                    "start_index": make_attr("start_index", start, AttrKind.LONG),
                    "vocab_size": make_attr("vocab_size", -1, AttrKind.LONG),
                }
            )
        names = {name: self.name(name, part) for name in op.reads + op.writes}
        inputs = {
            names[name]: values[name] if axis is None else np.split(values[name], PARTS, axis)[part]
            for _, name, axis in self.axes(self.op.inputs)
        }
        return op.renamed(names, names), inputs, {names[name]: local[name].shape for name in op.writes}

    def joined(self, results):
        for slot, name, axis in self.axes(self.op.outputs):
            if slot == "InnerCache":  # einsum's workspace
                continue
            parts = [results.get(self.name(name, part)) for part in range(PARTS)]
            if axis is not None:
                yield name, np.concatenate(parts, axis)
            elif slot in self.factors.summed:
                yield name, sum(parts)
            else:
                yield from ((name, part) for part in parts)


def runs_of(case):
    """The case's ops in turn, each with the variables, the values that it reads and the values that it writes."""
    program, values = case.build()
    random = np.random.default_rng(1)
    for op in program.ops:
        for name in set(op.reads) - set(values):
            values[name] = np.asarray(random.normal(size=values[name.removesuffix(ops.GRAD)].shape), "float32")
        read = {name: values[name] for name in op.reads}
        written = run([op], read, {name: program.vars[name].shape for name in op.writes})
        yield op, program.vars, read, written
        values |= written


def cuts_of(op, variables):
    found = ops.factors(op, variables)
    assert found is not None
    every = {factor for entries in found.slots.values() for dims in entries for factor in dims}
    return [Cut(op, found, factor) for factor in sorted(every - {None})]


def arbitrary_outputs(op):
    """Those that are random, or that Paddle allocates and does not fill."""
    if op.type == "empty" or (ops.row(op.type).effect is ops.Effect.RANDOM and not ops.is_gradient(op.type)):
        return op.writes
    unfilled = ("ReserveSpace", "SavedMean", "SavedVariance") if op.attr("use_global_stats") else ("ReserveSpace",)
    return [op.output(slot) for slot in unfilled]


def check_cuts(op, variables, read, written):
    cuts, parts, values, shapes = cuts_of(op, variables), [], {}, {}
    for cut in cuts:
        for part in range(PARTS):
            local_op, local_values, local_shapes = cut.part(part, variables, read)
            parts.append(local_op)
            values |= local_values
            shapes |= local_shapes
    results = run(parts, values, shapes) if parts else {}
    arbitrary = arbitrary_outputs(op)
    for cut in cuts:
        for name, value in cut.joined(results):
            where = f"{name} of {op.type} along {cut.factor} of {cut.factors}"
            assert value.shape == written[name].shape, where
            if name not in arbitrary:
                np.testing.assert_allclose(value, written[name], rtol=1e-4, atol=1e-4, equal_nan=False, err_msg=where)


def check_shapes(op, variables, written):
    for slot, shapes in ops.output_shapes(op, variables).items():
        for name, shape in zip(op.outputs[slot], shapes, strict=True):
            assert len(shape) == written[name].ndim and ops.shapes_agree(shape, written[name].shape), (op.type, slot)
            assert shape.count(-1) <= sum(size < 0 for size in variables[name].shape), (op.type, slot)


def check_shape_only(op):
    inputs, outputs = ({slot: list(names) for slot, names in slots.items()} for slots in (op.inputs, op.outputs))
    unread = core.infer_no_need_buffer_slots(op.type, inputs, outputs, {}) | {"XShape"}
    assert ops.shape_only(op) & set(op.inputs) == unread & set(op.inputs)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.type)
def test_the_row_tells_what_paddle_does(case):
    for op, variables, read, written in runs_of(case):
        check_cuts(op, variables, read, written)
        check_shapes(op, variables, written)
        check_shape_only(op)
        assert ops.flops(op, variables, 4) >= 0


@pytest.mark.parametrize("case", SHAPES_ALONE, ids=lambda case: case.type)
def test_a_row_without_factors_tells_paddles_shapes(case):
    for op, variables, _, written in runs_of(case):
        check_shapes(op, variables, written)


def test_every_row_with_factors_has_a_case():
    assert {op_type for op_type, row in ROWS.items() if row.factors} == {case.type for case in CASES} | {*COMPOSED}


def test_a_false_factor_is_caught(monkeypatch):
    softmax = next(runs_of(Case("softmax", {"X": (4, 6)})))
    monkeypatch.setattr(ops, "factors", lambda op, variables: ops.Factors({"X": ((0, 1),), "Out": ((0, 1),)}))
    with pytest.raises(AssertionError, match="along 1"):
        check_cuts(*softmax)
