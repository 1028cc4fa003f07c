"""Whether an output that agrees shows anything. One that hides what the model computes would agree in any case."""

from collections.abc import Iterable, Sequence

import numpy as np

from ... import ops as table
from ...ir import FLOATS, HALF, DType, Op
from ...ops import Trait
from ...simulate.single import Values
from ..tolerance import TOLERANCES
from .limits import LIMITS, error_of
from .model import Model

_PASSING_ON = Trait.REARRANGES, Trait.CASTS, Trait.SCALES
_SATURATED = 0.05  # the distances of all the elements from the bounds add up to less
_CLEAR = 2  # other inputs must change an output by this many times its limit


def squashed(model: Model, name: str) -> str | None:
    """The result of the sigmoid, softmax or the like that the output merely passes on."""
    op = model.writer(name)
    while op is not None and not table.has(op, Trait.BOUNDED):
        operands = [each for each in model.operands(op) if each in model.varying]
        if len(operands) != 1 or not any(table.has(op, trait) for trait in _PASSING_ON):
            return None
        name, op = operands[0], model.flow.producer(operands[0], op)
    return None if op is None or model.vars[name].dtype not in FLOATS else name


def is_saturated(model: Model, name: str, values: Values) -> bool:
    source = squashed(model, name)
    return source is not None and float(np.abs(values[source] - np.rint(values[source])).sum()) < _SATURATED


def blindness(model: Model, name: str, runs: Sequence[Values], others: Sequence[Values], limit: float) -> str | None:
    """Why these runs show nothing about the output. `others` are more runs, to tell whether it follows the inputs."""
    runs = [run for run in runs if run[name].size]
    if not runs:
        return "is empty"
    runs = [run for run in runs if np.isfinite(run[name]).any() and not np.isnan(run[name]).any()]
    if not runs:
        return "is not finite"
    if name not in model.varying:
        return None
    others = [*runs, *others]
    runs = [run for run in runs if not is_saturated(model, name, run)]
    if not runs:
        return "is saturated"
    elements = np.concatenate([run[name].ravel() for run in runs])
    if elements.size > 1 and (elements == elements[0]).all():
        return "is constant"
    if any(error_of(other[name], runs[0][name]) > _CLEAR * limit for other in others):
        return None
    return "hardly changes"


def scores_behind(model: Model, name: str) -> list[str]:
    """For integers or booleans, such as labels, the nearest floats from which they are chosen."""
    names, scores = [name], []
    for current in names:
        op: Op | None = model.writer(current)
        if model.vars[current].dtype in FLOATS:
            scores.append(current)
        elif op is not None:
            names += [read for read in model.operands(op) if read in model.varying and read not in names]
    return [score for score in scores if score != name]


def changed_weights(a: Model, b: Model, names: Iterable[str]) -> Values:
    """The second model's values for those of these weights that the same ops read, and that differ past rounding."""

    def uses(model: Model, name: str) -> list[tuple[str, tuple[str, ...]]]:
        ops = model.flow.readers(name)
        copies = [copy for op in table.having(ops, Trait.CASTS) for copy in op.writes]  # such as amp makes
        ops = [*ops, *(op for copy in copies for op in model.flow.readers(copy))]
        return [
            (op.type, tuple(map(model.earlier_name, filter(model.has, op.writes[:1]))))
            for op in ops
            if not table.has(op, Trait.CASTS)
        ]

    changed = {}
    for name in names:
        if name in b.tensors and a.tensors[name].shape == b.tensors[name].shape and uses(a, name) == uses(b, name):
            steps = (TOLERANCES[DType(m.tensors[name].dtype)].step for m in (a, b) if m.tensors[name].dtype in HALF)
            if error_of(b.weight(name), a.weight(name)) > max(steps, default=LIMITS[DType.FLOAT32]):
                changed[name] = b.weight(name)
    return changed
