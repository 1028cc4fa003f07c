"""The weights of a cut, from an .npz file of arrays by name."""

from functools import partial
from pathlib import Path

import numpy as np

from ... import ops as table
from ...analysis.liveness import names_changed
from ...errors import MeshpassError
from ...ir import Program, Var, dtype_name
from ...ir.job import Job
from ...ir.numbers import NUMPY_TYPES, Array
from ...ir.tensor import LazyTensor, in_memory
from ...simulate.machine import RunError
from ...simulate.samples import opened_arrays
from ...simulate.single import ops_for, run_once
from ...syntax import suggestion
from ...text import elided

_IN_CHECKPOINT = "state/"  # Trainer.save puts it before each name
_CONVERT = ". To convert a .pdparams file: numpy.savez('weights.npz', **paddle.load(FILE, return_numpy=True))"
_opened = partial(opened_arrays, doing="take the weights from", way_out=_CONVERT)


def weights_from(path: Path, job: Job, variables: list[Var]) -> dict[str, LazyTensor]:
    """A tensor for each variable. All are checked now, one at a time, and read again when they are written."""
    found = _constants(job, variables)
    with _opened(path) as archive:
        members = {member.removeprefix(_IN_CHECKPOINT): member for member in archive.files}
        keys = {var.name: [members[key] for key in _keys(var) if key in members] for var in variables}
        if missing := [name for name in keys if not keys[name] and name not in found]:
            hint = suggestion(missing[0], members.keys() - keys.keys()) or " Its keys must be the program's names"
            raise MeshpassError(f"it lacks {elided(missing)}.{hint}")
        for var in variables:
            if keys[var.name]:
                first, *tied = keys[var.name]
                values = np.asarray(archive[first])
                _require_fit(var, values)
                for key in tied:
                    if not np.array_equal(values, archive[key]):
                        raise MeshpassError(f"{first} and {key} are one tensor in the program, and their values differ")
                found[var.name] = _lazy(path, first, var)
    return found


def _keys(var: Var) -> list[str]:
    return list(dict.fromkeys([var.name, *var.state_dict_keys]))


def _require_fit(var: Var, values: Array) -> None:
    wanted = NUMPY_TYPES.get(var.dtype)
    if wanted is None or values.dtype.kind.replace("u", "i") != wanted.kind.replace("u", "i"):
        raise MeshpassError(f"{var.name} is {values.dtype}, but {dtype_name(var.dtype)} in the program. Convert it")
    if values.shape != var.shape and not {values.shape, var.shape} <= {(), (1,)}:  # Paddle 2.5 changed its scalars
        raise MeshpassError(f"{var.name} has the shape {list(values.shape)}, but {list(var.shape)} in the program")


def _lazy(path: Path, member: str, var: Var) -> LazyTensor:
    def pieces() -> list[Array]:
        with _opened(path) as archive:
            return [np.asarray(archive[member], NUMPY_TYPES[var.dtype]).ravel()]

    assert var.dtype is not None
    return LazyTensor(var.dtype, var.shape, pieces)


def _constants(job: Job, variables: list[Var]) -> dict[str, LazyTensor]:
    """An exported layer may read tensors that its state_dict lacks, such as a mask. Its startup has their values."""
    if not any(var.state_dict_keys for var in job.main.vars.values()):
        return {}
    changed = {name for op in job.main.ops for name in names_changed(job.main, op)}
    constant = [var for var in variables if not (var.state_dict_keys or var.name in changed)]
    values = _initial_values(job.startup, [var.name for var in constant])
    return {v.name: in_memory(values[v.name], v.dtype) for v in constant if v.name in values and v.dtype is not None}


def _initial_values(startup: Program, names: list[str]) -> dict[str, Array]:
    ops = ops_for(startup, names)
    if any(table.effect(op) is not table.Effect.PURE for op in ops):
        return {}
    try:
        return run_once(startup, ops, {}, rounds=True)
    except RunError as error:
        raise MeshpassError(f"the startup fails at {error.op}: {error}") from error
