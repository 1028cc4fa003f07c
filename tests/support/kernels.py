"""Runs the op of a `Case`, and its gradient ops, both in real Paddle and in the interpreter."""

from unittest import mock

import numpy as np

from meshpass.ir.op import NO_VARIABLE
from meshpass.simulate import foreign
from meshpass.simulate.machine import Machine
from support.op_runner import run


class NoKernelError(Exception):
    """The interpreter would have handed the op to Paddle."""


def _no_kernel(op, variables, values, form):
    raise NoKernelError(f"{op.type}: {form}")


def simulate(program, ops, values, uniform=None):
    """Every value after the ops have run. `uniform(shape)` gives the random draws."""
    uniform = uniform or np.random.default_rng(2).random
    machine = Machine(0, lambda machine, op, shape: np.asarray(uniform(shape)), rounds=True)
    for op in ops:
        machine.values.update({name: values[name] for name in op.reads if name in values.keys() - machine.values})
        for value in machine.values.values():
            value.flags.writeable = False  # a kernel must not change what it is given
        with mock.patch.object(foreign, "run", _no_kernel), np.errstate(all="ignore"):
            assert not list(machine.play(program, [op]))
    return machine.values


def _assert_same(ops, actual, expected, tolerance, unspecified):
    for slot, name in ((slot, name) for op in ops for slot, names in op.outputs.items() for name in names):
        if name not in expected or slot == "InnerCache":  # einsum's workspace
            continue
        assert name in actual, f"{name} is not written"
        assert actual[name].shape == expected[name].shape, f"{name}: {actual[name].shape}, not {expected[name].shape}"
        if slot == "XShape":
            continue
        assert actual[name].dtype == expected[name].dtype, f"{name}: {actual[name].dtype}, not {expected[name].dtype}"
        if slot in unspecified:
            continue
        if expected[name].dtype.kind == "f":
            np.testing.assert_allclose(actual[name], expected[name], tolerance, tolerance / 10, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], expected[name], name)


def assert_like_paddle(case, *, tolerance=2e-5, unspecified=""):
    """Every output that Paddle fills has Paddle's shape, dtype and values.

    `unspecified` lists output slots whose values may differ, as random ones do. The gradient is then given Paddle's.
    """
    program, values = case.build()
    block = program.blocks[0]
    forward, *backward = block.ops
    shapes = {name: var.shape for name, var in block.vars.items()}

    expected = run([forward], values, {name: shapes[name] for name in forward.writes})
    assert expected, "Paddle wrote nothing"
    actual = simulate(program, [forward], values)
    _assert_same([forward], actual, expected, tolerance, unspecified.split())
    if not backward:
        return

    random = np.random.default_rng(1)
    written = {name for op in backward for name in op.writes} - {NO_VARIABLE}
    upstream = {
        name + "@GRAD": np.asarray(random.uniform(-1, 1, value.shape)).astype(value.dtype)
        for name, value in expected.items()
        if any(name + "@GRAD" in op.reads for op in backward)
    }
    declared = {name: shapes[name] for name in written.union(forward.writes)}
    if unspecified:
        gradients = run(backward, values | expected | upstream, declared)
    else:  # in one run, since some ops keep state for their gradient in outputs that numpy cannot hold
        gradients = run([forward, *backward], values | upstream, declared)
    assert written & gradients.keys(), "Paddle wrote no gradient"
    given = values | actual | (expected if unspecified else {}) | upstream
    _assert_same(backward, simulate(program, backward, given), gradients, tolerance, ())


def op_types(cases):
    """The types of the ops that the cases run, gradient ops among them."""
    return {op.type for case in cases for op in case.build()[0].blocks[0].ops}
