"""From a few given mappings to one for every variable, and to the cuts with which each op runs."""

from collections import defaultdict

from meshpass import ops as table
from meshpass.analysis.layouts import Cuts, agreeing_cuts, laid_out, operands, whole
from meshpass.analysis.open_sizes import factors_of
from meshpass.analysis.phases import Phase
from meshpass.analysis.randomness import has_fixed_seed, shared_seed
from meshpass.analysis.step import Step, forward_name
from meshpass.ir import Mapping, Mesh, Op, Role
from meshpass.ops import Dims, Factors

Operand = tuple[str, str, Dims]


class Layout:
    """One sweep in program order.

    State and what is made of state alone stay open until an op needs them in some layout: that is how a bias
    follows its column. A gradient has the mapping of its value, and optimizer state that of its parameter.
    """

    def __init__(self, step: Step, mesh: Mesh, given: dict[str, Mapping]) -> None:
        self.step, self.vars, self._sizes = step, step.vars, mesh.sizes()
        self.mappings = dict(given)
        self.cuts: dict[Op, Cuts] = {}
        self.factors: dict[Op, Factors | None] = {}
        self._waiting: dict[str, Op] = {}  # open values, by the op that makes each
        self._masks: dict[str, Cuts] = {}  # dropouts that share a seed must share their cuts
        ops = [op for op in step.flow.ops if op.type != "nop"]
        for op in ops:
            self._visit(op)
        for op in reversed(ops):
            if op not in self.cuts:
                self._decide(op)
        for name, var in self.vars.items():
            self.mappings.setdefault(name, whole(var))

    def _visit(self, op: Op) -> None:
        self.factors[op] = self._factors(op)
        for name in op.writes:
            value = forward_name(name)
            if value != name and value in self.mappings and self._alike(name, value):
                self.mappings.setdefault(name, self.mappings[value])
        if table.row(op.type).updates_parameter:
            self._follow_parameter(op)
        is_open = [name not in self.mappings and (name in self._waiting or self._is_state(name)) for name in op.reads]
        makes_new = all(name not in self.mappings and len(self.step.flow.writers(name)) == 1 for name in op.writes)
        if self.factors[op] is not None and all(is_open) and makes_new:
            self._waiting.update(dict.fromkeys(op.writes, op))
        else:
            self._decide(op)

    def _factors(self, op: Op) -> Factors | None:
        if op.role & Role.LOSS:
            return None
        if op.type == "clip_by_norm" and self.step.phase[op] is Phase.UPDATE:  # lowering takes the norm across ranks
            dims = (tuple(range(len(self.vars[op.reads[0]].shape))),)
            return Factors({"X": dims, "Out": dims})
        # Draws for parts are not the parts of the whole draw, which matters where the file fixes the seed.
        random = table.row(op.type).effect is table.Effect.RANDOM and not table.is_gradient(op.type)
        if random and (op.type != "dropout" or (has_fixed_seed(op, self.step.flow) and not op.attr("is_test"))):
            return None
        return factors_of(op, self.vars)

    def _follow_parameter(self, op: Op) -> None:
        for index, (parameter, gradient) in enumerate(zip(op.inputs.get("Param", ()), op.inputs.get("Grad", ()))):
            mapping = self.mappings.get(parameter) or self.mappings.get(gradient)
            if mapping is None:
                continue
            for name in (names[index] for names in op.inputs.values() if index < len(names)):
                if name in op.writes and self._alike(name, parameter):
                    self.mappings.setdefault(name, mapping)

    def _decide(self, op: Op) -> None:
        pending = [op]
        while pending:
            op = pending.pop()
            if op in self.cuts:
                continue
            factors = self.factors[op]
            inputs, outputs = list(operands(op.inputs, factors)), list(operands(op.outputs, factors))
            cuts = self.cuts[op] = {} if factors is None else self._choose(op, inputs, outputs)
            for slot, name, dims in inputs + outputs:
                # XShape holds no data, so it cannot be resharded: it is as its op made it.
                if name in self.vars and (name not in self.mappings or (slot == "XShape" and name in op.writes)):
                    fed = name not in op.writes and name not in self._waiting and not self._is_state(name)
                    self.mappings[name] = laid_out(self.vars[name], dims, {} if fed else cuts)
                    if name in self._waiting:
                        pending.append(self._waiting[name])

    def _choose(self, op: Op, inputs: list[Operand], outputs: list[Operand]) -> Cuts:
        seed = shared_seed(op)
        if seed in self._masks:
            return self._masks[seed]
        every = inputs + outputs
        cuts: Cuts = {}
        if any(any(self.mappings.get(name, ())) for _, name, _ in every):
            sizes: defaultdict[int | None, list[int]] = defaultdict(list)
            for _, name, dims in every:
                for factor, size in zip(dims, self.vars[name].shape):
                    sizes[factor].append(size if dims.count(factor) == 1 else -1)

            def divides(factor: int, axis: str) -> bool:
                return all(size > 0 and size % self._sizes[axis] == 0 for size in sizes[factor])

            votes = ((dims, self.mappings.get(name, ())) for _, name, dims in self._voters(op, inputs, every))
            cuts = agreeing_cuts(votes, self.factors[op], divides)
        if seed is not None:
            self._masks[seed] = cuts
        return cuts

    def _voters(self, op: Op, inputs: list[Operand], every: list[Operand]) -> list[Operand]:
        """A gradient op must undo what its forward op did. What is changed in place stays put, and so do weights."""
        written = set(op.writes)
        return (
            [operand for operand in inputs if operand[0] == "XShape"]
            or [operand for operand in inputs if operand[2] and operand[1] in written and operand[1] in self.mappings]
            or sorted(every, key=lambda operand: not self._is_state(operand[1]))
        )

    def _is_state(self, name: str) -> bool:
        return name in self.vars and self.vars[name].persistable

    def _alike(self, name: str, other: str) -> bool:
        return name in self.vars and other in self.vars and self.vars[name].shape == self.vars[other].shape
