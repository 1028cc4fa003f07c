"""Find the tensor at which the second model first leaves the first."""

from functools import cached_property

from ...ir import FLOATS, Shape
from ...simulate.single import Values
from ..result import Mismatch
from ..tolerance import finite_norm
from .limits import difference, error_of
from .model import Model
from .pairing import Pair, by_name


class Divergence:
    """Holds all the values of one run of each model."""

    def __init__(self, a: Model, b: Model, expected: Values, found: Values, limit: float) -> None:
        self.a, self.b, self.expected, self.found, self.limit = a, b, expected, found, limit

    def agrees(self, name: str) -> bool:
        """Whether the first model has this tensor of the second, under any name."""
        return self._equal_to(name) is not None

    def first(self, output: Pair) -> Mismatch:
        """Goes back from the output through the tensors that differ. One that agrees clears all that is before it."""
        b, suspects, path = self.b, {output.b}, []
        for op in reversed(b.program.ops):
            if written := [name for name in b.flow.writes[op] if name in suspects and name in self.found]:
                path.append((op, written[0]))
                suspects.update(name for name in b.operands(op) if name in self.found and not self.agrees(name))
        computed = [(op, name) for op, name in reversed(path) if name in b.varying and name not in b.feeds]
        # The first model never had the result of a folded convolution, but it has that of the bias after it.
        named = [(op, name) for op, name in computed[:2] if self._namesake(name)]
        writer, name = (named or computed)[0] if computed else (b.writer(output.b), output.b)
        problem = self._problem(name, output)
        if weight := min(suspects & self._sources(name), default=None):
            problem += f". It is computed from the weight {weight}, which {self._weight_problem(weight)}"
        return Mismatch(problem, name, op=writer)

    def is_choice(self, mismatch: Mismatch) -> bool:
        """Whether the op takes floats that agree, and makes a choice among them, as a sort or a threshold does."""
        op, variables = mismatch.op, self.b.vars
        if op is None or op.blocks or not all(map(self.agrees, self.b.operands(op))):
            return False
        return any(variables[name].dtype not in FLOATS for name in op.writes if name in variables)

    def _problem(self, name: str, output: Pair) -> str:
        other = output.a if name == output.b else self._namesake(name)
        if other is None:
            return f"no tensor of {self.a.title} has its values"
        problem = difference(self.found[name], self.expected[other], self.b.vars[name].dtype)
        if name == output.b and (twin := self._equal_to(name)):
            kind = "output" if twin in self.a.fetches else "tensor"
            return f"it has the values of the {kind} {twin} of {self.a.title}, not those of {other}"
        return problem

    def _sources(self, name: str) -> set[str]:
        """The weights that enter the tensor after the last tensors that both models have."""
        names = [name]
        for current in names:
            if (op := self.b.writer(current)) and (current in (name, *self.b.tensors) or not self._is_shared(current)):
                names += [read for read in self.b.operands(op) if read not in names]
        return {each for each in names if each in self.b.tensors and self._namesake(each)}

    def _is_shared(self, name: str) -> bool:
        return name in self.b.varying and self._namesake(name) is not None

    def _weight_problem(self, name: str) -> str:
        expected = self.expected[self._namesake(name) or name]
        return f"differs too: {difference(self.found[name], expected, self.b.vars[name].dtype)}"

    def _namesake(self, name: str) -> str | None:
        other = by_name(self.a, self.b, name)
        return other if other in self.expected else None

    def _equal_to(self, name: str) -> str | None:
        value, namesake = self.found[name], self._namesake(name)
        if namesake is not None and error_of(value, self.expected[namesake]) <= self.limit:
            return namesake
        if namesake is not None and name not in self.b.fetches:
            return None
        size = finite_norm(abs(value))
        near = (other for other, norm in self._by_shape.get(value.shape, ()) if abs(norm - size) <= self.limit * norm)
        return next((other for other in near if error_of(value, self.expected[other]) <= self.limit), None)

    @cached_property
    def _by_shape(self) -> dict[Shape, list[tuple[str, float]]]:
        """The first model's tensors with their norms, the latest first."""
        found: dict[Shape, list[tuple[str, float]]] = {}
        for name, value in reversed(self.expected.items()):
            found.setdefault(value.shape, []).append((name, finite_norm(abs(value))))
        return found
