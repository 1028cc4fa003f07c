"""The ops that take a value from one layout to another."""

from meshpass.ir import Mapping, Mesh, Op, Var, build, make_op
from meshpass.ir.attrs import make_attr
from meshpass.ir.edit import ProgramEdit


def part_of(var: Var, mapping: Mapping, mesh: Mesh) -> Var:
    """One rank's part of a whole variable."""
    sizes = mesh.sizes()
    shape = tuple(size if axis is None else size // sizes[axis] for size, axis in zip(var.shape, mapping))
    return var.replace(shape=shape, mapping=mapping)


class Resharder:
    """Builds one chain of ops from `source`. `whole` is the variable before it was split."""

    def __init__(self, edit: ProgramEdit, mesh: Mesh, whole: Var, source: Var, role: int) -> None:
        self.edit, self.mesh, self.whole, self.role = edit, mesh, whole, role
        self.value = source
        self.ops: list[Op] = []

    def to(self, mapping: Mapping, partial: tuple[str, ...] = (), target: Var | None = None) -> list[Op]:
        """Sum over the `partial` axes, gather what is split otherwise, then slice. The result is `self.value`."""
        current = list(self.value.mapping or [None] * len(mapping))
        steps = [("sum", axis, 0) for axis in partial]
        steps += [("gather", axis, dim) for dim, axis in enumerate(current) if axis and axis != mapping[dim]]
        steps += [("slice", axis, dim) for dim, axis in enumerate(mapping) if axis and axis != current[dim]]
        for index, (kind, axis, dim) in enumerate(steps):
            if kind != "sum":
                current[dim] = axis if kind == "slice" else None
            like = part_of(self.whole, tuple(current), self.mesh)
            last = target if index == len(steps) - 1 else None
            result = last or self.edit.temporary(f"{self.whole.name}.{_SUFFIXES[kind]}", like)
            if kind == "sum":
                self.ops.append(build.all_reduce(self.value.name, result.name, self.mesh.span(axis), self.role))
            else:
                (self._gather if kind == "gather" else self._slice)(axis, dim, result)
            self.value = result
        return self.ops

    def _gather(self, axis: str, dim: int, result: Var) -> None:
        span, part = self.mesh.span(axis), self.value
        if dim == 0:
            self.ops.append(build.all_gather(part.name, result.name, span, self.role))
            return
        # Paddle gathers along the first dimension only.
        shape = (max(part.shape[0] * span.size, -1), *part.shape[1:])
        stacked = self.edit.temporary(f"{self.whole.name}.stacked", result, shape=shape)
        parts = [
            self.edit.temporary(f"{self.whole.name}.part", result, shape=part.shape).name for _ in range(span.size)
        ]
        self.ops += [
            build.all_gather(part.name, stacked.name, span, self.role),
            make_op("split", {"X": stacked.name}, {"Out": parts}, self.role, axis=0, num=span.size, sections=()),
            make_op("concat", {"X": parts}, {"Out": result.name}, self.role, axis=dim),
        ]

    def _slice(self, axis: str, dim: int, result: Var) -> None:
        span, size = self.mesh.span(axis), result.shape[dim]
        bounds = tuple(
            (make_attr("starts", (i * size,)), make_attr("ends", ((i + 1) * size,))) for i in range(span.size)
        )
        op = make_op(
            "slice",
            {"Input": self.value.name},
            {"Out": result.name},
            self.role,
            axes=(dim,),
            starts=bounds[0][0],
            ends=bounds[0][1],
            infer_flags=(1,),
            decrease_axis=(),
        )
        self.ops.append(op.placed(varies=(span, bounds)))


_SUFFIXES = {"sum": "summed", "gather": "gathered", "slice": "sliced"}
