"""From a few given mappings to one for every variable, and to the sharding with which each op runs."""

from collections import defaultdict

from .. import ops as table
from ..ir import Mapping, Mesh, Op, Role
from ..ir.attrs import MASTER_OF
from ..ir.layout import Sectioned, Split, axis_of, sections_of
from ..ops import Dims, Factors, Trait
from .layouts import FactorSharding, agreed_sharding, factors_for, laid_out, operands, takes_sections, whole
from .phases import Phase
from .randomness import has_fixed_seed, shared_seed
from .step import Step

Operand = tuple[str, str, Dims]


class Propagation:
    """One sweep in program order.

    State and what is made of state alone stay open until an op needs them in some layout: that is how a bias
    follows its column. A gradient has the mapping of its value, and optimizer state that of its parameter.
    """

    def __init__(self, step: Step, mesh: Mesh, given: dict[str, Mapping], *, update_alone: bool = False) -> None:
        """In the update alone, a parameter may stay whole while its gradient and its master are sharded."""
        self._update_alone = update_alone
        self.step, self.vars, self._sizes = step, step.vars, mesh.sizes()
        # A half parameter and its master are one tensor in a checkpoint, so they are split alike.
        masters = {var.attr(MASTER_OF): name for name, var in self.vars.items() if MASTER_OF in var.attrs}
        self._twins = {} if update_alone else masters | {master: half for half, master in masters.items()}
        self.mappings: dict[str, Mapping] = {}
        for name, mapping in given.items():
            self._map(name, mapping)
        self.sharding: dict[Op, FactorSharding] = {}
        self.factors: dict[Op, Factors | None] = {}
        self._waiting: dict[str, Op] = {}  # open values, by the op that makes each
        self._by_seed: dict[str, FactorSharding] = {}  # dropouts that share a seed must share their sharding
        ops = [op for op in (step.update if update_alone else step.flow.ops) if not table.has(op, Trait.ORDERING)]
        for op in ops:
            self._visit(op)
        for op in reversed(ops):
            if op not in self.sharding:
                self._decide(op)
        for name, var in self.vars.items():
            self.mappings.setdefault(name, whole(var))

    def _map(self, name: str, mapping: Mapping) -> None:
        self.mappings.update(dict.fromkeys((name, self._twins.get(name, name)), mapping))

    def _visit(self, op: Op) -> None:
        if table.has(op, Trait.MEASURES):  # it takes its input in any layout
            self.factors[op], self.sharding[op] = None, {}
            self.mappings.update((name, whole(self.vars[name])) for name in op.writes if name in self.vars)
            return
        for name in op.writes:
            value = self.step.gradient_of.get(name, "")
            if value in self.mappings and self._alike(name, value) and not self._update_alone:
                self.mappings.setdefault(name, self.mappings[value])
        self.factors[op] = self._factors(op)
        if table.row(op.type).updates_parameter:
            self._follow_parameter(op)
        is_open = [
            name not in self.mappings and (name in self._waiting or self.step.is_state(name)) for name in op.reads
        ]
        makes_new = all(name not in self.mappings and len(self.step.flow.writers(name)) == 1 for name in op.writes)
        if self.factors[op] is not None and all(is_open) and makes_new:
            self._waiting.update(dict.fromkeys(op.writes, op))
        else:
            self._decide(op)

    def _factors(self, op: Op) -> Factors | None:
        if op.role & Role.LOSS:
            return None
        is_clip = table.has(op, Trait.CLIPS_BY_NORM) and self.step.phase[op] is Phase.UPDATE
        # A later stage takes the whole tensor's norm for a clip. A sum over other ranks goes element by element.
        if is_clip or (op.place.ring is not None and table.has(op, Trait.LINEAR)):
            dims = (tuple(range(len(self.vars[op.reads[0]].shape))),)
            return Factors(dict.fromkeys([*op.inputs, *op.outputs], dims))
        # Draws for shards are not the shards of the whole draw, which matters where the file fixes the seed.
        random = table.effect(op) is table.Effect.RANDOM and not table.is_gradient(op.type)
        drops = table.has(op, Trait.TAKES_SEED) or table.has(op, Trait.DROPS_INSIDE)
        if random and (not drops or (has_fixed_seed(op, self.step.flow) and not op.attr("is_test"))):
            return None
        if (forward := self._drawn_by(op)) in self.factors and self.factors[forward] is None:
            return None
        return factors_for(op, self.vars, self.mappings)

    def _drawn_by(self, op: Op) -> Op:
        """The forward op whose mask a gradient op draws again, and so on the same shard. Else the op itself."""
        state = table.drawn_again_from(op)
        return (state and self.step.flow.producer(state, op)) or op

    def _follow_parameter(self, op: Op) -> None:
        for index, (parameter, gradient) in enumerate(zip(op.inputs.get("Param", ()), op.inputs.get("Grad", ()))):
            # Paddle may declare the gradient of a 0-D parameter as [1].
            mapping = self.mappings.get(parameter, self.mappings.get(gradient))
            if mapping is None or parameter not in self.vars or len(mapping) != len(self.vars[parameter].shape):
                continue
            for name in (names[index] for names in op.inputs.values() if index < len(names)):
                if name in op.writes and self._alike(name, parameter):
                    self._map(name, self.mappings.get(name, mapping))

    def _decide(self, op: Op) -> None:
        pending = [op]
        while pending:
            op = pending.pop()
            if op in self.sharding:
                continue
            factors = self.factors[op]
            inputs, outputs = list(operands(op.inputs, factors)), list(operands(op.outputs, factors))
            sharding = self.sharding[op] = {} if factors is None else self._choose(op, factors, inputs, outputs)
            for slot, name, dims in inputs + outputs:
                # XShape holds no data, so it cannot be resharded: it is as its op made it.
                if name in self.vars and (name not in self.mappings or (slot in table.NO_DATA and name in op.writes)):
                    fed = name not in op.writes and name not in self._waiting and not self.step.is_state(name)
                    self._map(name, laid_out(self.vars[name], dims, {} if fed else sharding))
                    if name in self._waiting:
                        pending.append(self._waiting[name])

    def _choose(self, op: Op, factors: Factors, inputs: list[Operand], outputs: list[Operand]) -> FactorSharding:
        if (forward := self._drawn_by(op)) in self.sharding:
            return self.sharding[forward]
        seed = shared_seed(op)
        if seed in self._by_seed:
            return self._by_seed[seed]
        every = inputs + outputs
        sharding: FactorSharding = {}
        if any(any(self.mappings.get(name, ())) for _, name, _ in every):
            sizes: defaultdict[int | None, list[int]] = defaultdict(list)
            for _, name, dims in every:
                for factor, size in zip(dims, self.vars[name].shape):
                    sizes[factor].append(size if dims.count(factor) == 1 else -1)

            def divides(factor: int, split: Split) -> bool:
                if isinstance(split, Sectioned) and not takes_sections(op, factors, factor):
                    return False
                parts = self._sizes[axis_of(split)] * sum(sections_of(split))
                return all(size > 0 and size % parts == 0 for size in sizes[factor])

            votes = ((dims, self.mappings.get(name, ())) for _, name, dims in self._voters(op, inputs, every))
            sharding = agreed_sharding(votes, factors, divides)
        if seed is not None:
            self._by_seed[seed] = sharding
        return sharding

    def _voters(self, op: Op, inputs: list[Operand], every: list[Operand]) -> list[Operand]:
        """A gradient op must undo what its forward op did. What is changed in place stays put, and so do weights."""
        written = set(op.writes)
        return (
            [operand for operand in inputs if operand[0] in table.NO_DATA]
            or [operand for operand in inputs if operand[2] and operand[1] in written and operand[1] in self.mappings]
            or sorted(every, key=lambda each: (not self.step.is_state(each[1]), each[1] in self.step.from_batch))
        )

    def _alike(self, name: str, other: str) -> bool:
        return name in self.vars and other in self.vars and self.vars[name].shape == self.vars[other].shape
