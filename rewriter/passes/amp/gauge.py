"""Watches a run in fp32, and works out what rounding would do to each op."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ... import ops as table
from ...analysis.interface import named_in_attributes
from ...errors import MeshpassError
from ...ir import Op, dtype_name
from ...ir.numbers import Array, rounded
from ...simulate.machine import Machine, RunError, Variables
from ...simulate.single import Values, run_alone
from .policy import Policy
from .ranges import FORMATS

_ROUNDINGS = 10  # an op may lose as much as this many roundings can
_LONGEST_CHAIN = 16  # of ops that stay fp32 for the sake of one after them


@dataclass(eq=False)
class Execution:
    """One run of one op."""

    op: Op
    number: int
    variables: Variables
    operands: Values
    makers: "dict[str, Execution]"  # of the operands that an op computed
    results: Values


Operand = tuple[Execution, str]


class Gauge:
    def __init__(self, policy: Policy) -> None:
        self.reasons: dict[Op, str] = {}
        self.seen: set[Op] = set()
        self.first_nan: Op | None = None
        self._policy, self._half = policy, dtype_name(policy.half)
        self._format = FORMATS[policy.half]
        self._limit = _ROUNDINGS / self._format.whole
        self.start()

    def start(self) -> None:
        """Call it before each batch."""
        self._makers: dict[str, Execution] = {}
        self._operands: Values = {}
        self._count = 0

    def before(self, machine: Machine, op: Op) -> None:
        names = (*op.reads, *named_in_attributes(op))
        self._operands = {name: machine.values[name] for name in names if name in machine.values}

    def after(self, machine: Machine, op: Op) -> None:
        results = {name: machine.values[name] for name in table.values_written(op) if name in machine.values}
        makers = {name: self._makers[name] for name in self._operands if name in self._makers}
        run = Execution(op, self._count, machine.variables, self._operands, makers, results)
        self._count += 1
        self._makers.update(dict.fromkeys(results, run))
        self.seen.add(op)
        if self.first_nan is None and any(np.isnan(value).any() for value in results.values()):
            self.first_nan = op
        if op in self._policy.in_half:
            self._check_range(run)
        # What an unknown op with integer results does may be a choice, as that of NMS is. No norm measures that.
        if table.is_known(op.type) or self._policy.floats.issuperset(results):
            self._check_loss(run)

    def _keep(self, op: Op, reason: str) -> None:
        if op in self._policy.in_half:
            self.reasons.setdefault(op, reason)

    def _check_range(self, run: Execution) -> None:
        for slots, values, verb in ((run.op.outputs, run.results, "its result"), (run.op.inputs, run.operands, "")):
            for name in filter(values.__contains__, self._policy.convertible(run.op, slots)):
                size = np.abs(values[name])
                if (largest := float(size.max(initial=0, where=np.isfinite(size)))) > self._format.most:
                    self._keep(run.op, f"{verb or name} reaches {largest:.3g}, too much for {self._half}")

    def _is_half(self, op: Op) -> bool:
        return op in self._policy.in_half and (op not in self.reasons or op in self._policy.forced)

    def _rounded_operands(self, run: Execution) -> list[Operand]:
        """Those that are cast for the op, or that an op in half has made."""
        op, policy = run.op, self._policy
        cast = policy.convertible(op, op.inputs) if self._is_half(op) else []
        made = (n for n, m in run.makers.items() if self._is_half(m.op) and n in policy.convertible(m.op, m.op.outputs))
        return [(run, name) for name in dict.fromkeys([*cast, *made]) if name in run.operands]

    def _check_loss(self, run: Execution) -> None:
        """An op that amplifies rounding needs exact operands, so the ops that make them stay fp32 too."""
        if self._is_half(run.op):
            loss = self._loss([run], self._rounded_operands(run), in_half=True)
            if loss <= self._limit:
                return
            self._keep(run.op, f"in {self._half} it is off by {_percent(loss)}")
        chain, suspects = [run], self._rounded_operands(run)
        while suspects and len(chain) <= _LONGEST_CHAIN:
            reader, name = operand = suspects.pop(0)
            maker = reader.makers.get(name)
            if maker is not None and maker not in chain and (loss := self._loss(chain, [operand])) > self._limit:
                self._keep(maker.op, f"with its result in {self._half}, {run.op} is off by {_percent(loss)}")
                chain = sorted([*chain, maker], key=lambda each: each.number)
                suspects += self._rounded_operands(maker)

    def _loss(self, chain: list[Execution], operands: Collection[Operand], *, in_half: bool = False) -> float:
        """The relative error of the last op's results, if these operands are rounded and the ops run again."""
        half, again = self._policy.half, dict[Execution, Values]()
        for run in chain:
            values = run.operands | {name: again[maker][name] for name, maker in run.makers.items() if maker in again}
            values |= {name: rounded(values[name], half) for reader, name in operands if reader is run}
            try:
                again[run] = run_alone(run.op, run.variables, values)
            except (RunError, MeshpassError):  # a rounded value no longer fits the op
                return np.inf
        last = chain[-1]
        names = filter(last.results.__contains__, self._policy.convertible(last.op, last.op.outputs))
        pairs = ((again[last][name], last.results[name]) for name in names)
        return max((_error(rounded(found, half) if in_half else found, exact) for found, exact in pairs), default=0.0)


def _error(found: Array, exact: Array) -> float:
    if found.shape != exact.shape:  # the op selects elements
        return 0.0
    finite = np.isfinite(exact)
    found, exact = found[finite].astype(np.float64), exact[finite].astype(np.float64)
    apart, size = float(np.linalg.norm(found - exact)), float(np.linalg.norm(exact))
    return 0.0 if not size else apart / size if np.isfinite(apart) else np.inf


def _percent(error: float) -> str:
    return f"{error:.1%}" if error <= 1 else "more than 100%"
