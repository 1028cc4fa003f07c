"""An inference model with its weights, and what its tensors depend on."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from ... import ops as table
from ...analysis.dataflow import flow_of
from ...analysis.interface import feed_names, fetch_names
from ...analysis.liveness import names_read, with_inner_ops
from ...analysis.randomness import draws_anew
from ...driver import rewrite
from ...errors import MeshpassError
from ...ir import Op, Program, Var, VarKind
from ...ir.job import Job
from ...ir.numbers import Array
from ...ir.tensor import LazyTensor
from ...ops import Trait
from ...passes.fold import Fold
from ...simulate.samples import feed_variables
from ...simulate.single import Values, ops_for


class Model:
    """`title` names it in messages. `source` is the program from which its file was just written, if any."""

    def __init__(self, title: str, job: Job, source: Program | None = None) -> None:
        self.title, self.program, self._job = title, job.main, job
        self.vars, self.flow = job.main.vars, flow_of(job.main)
        listed = feed_names(job.main)
        if not table.having(job.main.ops, Trait.FEED):  # such a file need not mark its feeds
            listed += [var.name for var in feed_variables(job.main)]
        self.feeds = [name for name in dict.fromkeys(listed) if name in self.vars]
        self.fetches = [name for name in fetch_names(job.main) if name in self.vars] or self._last_results()
        self.source, self._known_as = source, dict[str, str]()
        if source is not None:  # JSON does not keep every name, but it keeps the order of the inputs and the outputs
            ends = (pair for names in (feed_names, fetch_names) for pair in zip(names(job.main), names(source)))
            self._known_as = {new: source.vars[old].identity.stands_for or old for new, old in ends}
        self._loaded: Values = {}

    def _last_results(self) -> list[str]:
        """A file with no fetch ops does not say what is fetched. It may be the first result of any op that ends it."""
        ends = (op for op in self.program.ops if not any(self.flow.readers(name) for name in op.writes))
        names = (name for op in ends for name in table.values_written(op)[:1] if self.has(name))
        return [name for name in names if not self.vars[name].persistable]

    def has(self, name: str) -> bool:
        """Whether a run gives the name a value."""
        var = self.vars.get(name)
        is_used = bool(self.flow.writers(name) or self.flow.readers(name))
        return var is not None and var.kind == VarKind.DENSE and is_used

    def earlier_name(self, name: str) -> str:
        """What a renamed or copied tensor stands for."""
        return self._known_as.get(name) or self.vars[name].identity.stands_for or name

    def is_arranged(self, trait: Trait) -> bool:
        """Whether a pass chose the order of the feeds or of the fetches."""
        return any(op.origin for op in table.having((self.source or self.program).ops, trait))

    @property
    def has_two_orders(self) -> bool:
        """Paddle's loaders go by the order of the fetch ops, and its executor by their columns."""
        listed = [name for op in table.having(self.program.ops, Trait.FETCH) for name in op.reads[:1]]
        return listed != fetch_names(self.program)

    @cached_property
    def tensors(self) -> Mapping[str, LazyTensor]:
        return {} if self._job.weights is None else self._job.weights.tensors()

    @cached_property
    def folded(self) -> "Model":
        """What `fold` makes of it, or else itself."""
        try:
            return Model(self.title, rewrite(self._job, [Fold()]))
        except MeshpassError:
            return self

    def behind(self, names: Collection[str]) -> list[Op]:
        """The ops on which these tensors depend, with those of their sub-blocks."""
        return list(with_inner_ops(self.program, ops_for(self.program, names)))

    def state_behind(self, names: Collection[str]) -> dict[str, Var]:
        read = {name for op in self.behind(names) for name in names_read(op)}.union(names)
        return {var.name: var for var in self.program.all_vars() if var.is_state_tensor and var.name in read}

    def weight(self, name: str) -> Array:
        if name not in self._loaded:
            self._loaded[name] = self.tensors[name].whole()
        return self._loaded[name]

    def random_op_behind(self, name: str) -> Op | None:
        return next(filter(draws_anew, self.behind([name])), None)

    @cached_property
    def varying(self) -> set[str]:
        """The tensors that depend on the values of the feeds, and not merely on their sizes."""
        found = set(self.feeds)
        for op in self.program.ops:
            if not found.isdisjoint(self.flow.reads[op] if op.blocks else table.values_read(op)):
                found.update(self.flow.writes[op])
        return found

    def writer(self, name: str) -> Op | None:
        writers = self.flow.writers(name)
        return writers[-1] if writers else None

    def operands(self, op: Op) -> Iterable[str]:
        return filter(self.has, self.flow.reads[op] if op.blocks else table.values_read(op))
