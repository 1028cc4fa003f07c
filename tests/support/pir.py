"""Paddle 3's JSON: the stored samples, and a translated program run by either Paddle or by numpy."""

import json
from pathlib import Path

import numpy as np

from meshpass.proto import read_program
from meshpass.simulate.machine import Machine

SAMPLES = Path(__file__).parents[1] / "proto" / "paddle3_samples"  # written by pir_export.py
FLOAT32, CPU = {"#": "1.a_dtype", "D": "float32"}, {"#": "1.a_place", "D": [1, 0, ""]}


def translated(folder):
    return [read_program((folder / f"{name}.json").read_bytes()) for name in ("main", "startup")]


def in_paddle(folder, state, batches, fetches):
    """Runs the translated startup, overwrites `state`, and trains. Gives the last fetches, and all the state."""
    from meshpass.runtime.backend import core, loaded, paddle, static_mode

    main, startup = translated(folder)
    scope, place = core.Scope(), paddle.CPUPlace()
    with static_mode():
        executor, program = paddle.static.Executor(place), loaded(main)
        executor.run(loaded(startup), scope=scope)
        for name, value in state.items():
            scope.find_var(name).get_tensor().set(value, place)
        results = [executor.run(program, feed, fetches, scope=scope) for feed in batches][-1]
    return dict(zip(fetches, results)) | {name: np.array(scope.find_var(name).get_tensor()) for name in state}


def in_numpy(folder, state, batches, fetches):
    main, _ = translated(folder)
    machine = Machine(0, lambda machine, op, shape: np.full(shape, 0.5), rounds=False)
    machine.values.update(state)
    for feed in batches:
        machine.forget_temporaries(main)
        machine.values.update(feed)
        assert not list(machine.play(main))
    return {name: machine.values[name] for name in (*fetches, *state)}


def assert_same(found, expected, start):
    """State is compared by how far it moved."""
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        origin = start.get(name, 0.0)
        wanted, got = (np.asarray(each, "float64") - origin for each in (value, found[name]))
        assert got.shape == wanted.shape, name
        tolerance = 2e-4 * np.abs(wanted).max(initial=0) + 3e-7
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance, err_msg=name)


def op(name, operands=(), results=(), /, **attrs):
    """One op of a JSON program. A result is (number, dtype, shape), or a bare number if it is absent."""

    def typed(value):
        if isinstance(value, dict):
            return value
        if isinstance(value, list):
            return {"#": "0.a_array", "D": [typed(each) for each in value]}
        return {"#": {bool: "0.a_bool", int: "0.a_i32", float: "0.a_f32", str: "0.a_str"}[type(value)], "D": value}

    def result(number, dtype=None, shape=None):
        tensor = {"#": "0.t_dtensor", "D": [{"#": f"0.t_{dtype}"}, shape, "NCHW", [], 0]}
        return {"%": number, "TT": tensor if dtype else {"#": "NULL"}}

    return {
        "#": name if "." in name else f"1.{name}",
        "A": [{"N": key, "AT": typed(value)} for key, value in attrs.items()],
        "I": [{"%": number} for number in operands],
        "O": [result(*each) if isinstance(each, tuple) else result(each) for each in results],
        "OA": [],
    }


def feed(number, name, shape, dtype="f32"):
    attrs = {"shape": {"#": "1.a_intarray", "D": shape}, "dtype": FLOAT32, "place": CPU}
    return op("data", [], [(number, dtype, shape)], name=name, **attrs)


def full(number, value):
    shape = {"#": "1.a_intarray", "D": [1]}
    value = {"#": "0.a_f64", "D": value}
    return op("full", [], [(number, "f32", [1])], shape=shape, value=value, dtype=FLOAT32, place=CPU)


def document(*ops, version=4):
    block = {"#": "block_0", "args": [], "ops": list(ops)}
    header = {"magic": "pir", "trainable": False, "version": version}
    return json.dumps({"base_code": header, "program": {"regions": [{"#": "region_0", "blocks": [block]}]}}).encode()
