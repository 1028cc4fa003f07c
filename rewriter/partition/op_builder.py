"""Short computations that partitioning inserts, such as those on the counts and weights of a share of the batch."""

from collections.abc import Callable

from ..ir import DType, Layout, Op, Var, build
from ..ir.edit import ProgramEdit


class OpBuilder:
    """Collects ops of one role. Each method returns the new variable that its op writes.

    A new variable has the dtype and shape of `unit`, unless another is given.
    """

    def __init__(self, edit: ProgramEdit, unit: Var, role: int) -> None:
        self.edit, self.unit, self.role = edit, unit, role
        self.ops: list[Op] = []

    def new(self, hint: str, like: Var | None = None, dtype: int | None = None) -> Var:
        like = like or self.unit
        var = Var("", like.dtype if dtype is None else dtype, like.shape, layout=Layout(like.layout.dims))
        return self.edit.temporary(hint, var)

    def constant(self, value: float, like: Var | None = None) -> Var:
        var = self.new("share.constant", like)
        self.ops.append(build.fill(var, value, self.role))
        return var

    def cast(self, var: Var, dtype: int | None) -> Var:
        if var.dtype == dtype:
            return var
        result = self.new(f"{var.name}.cast", var, dtype)
        self.ops.append(build.cast(var, result, self.role))
        return result

    def scalar(self, var: Var) -> Var:
        """The one element of a tensor, in the unit's dtype and shape."""
        var = self.cast(var, self.unit.dtype)
        if var.shape == self.unit.shape:
            return var
        result = self.new(f"{var.name}.scalar")
        self.ops.append(build.reshape(var.name, result, self.role))
        return result

    def binary(
        self, make: Callable[[str, str, str, int], Op], hint: str, x: Var, y: Var, dtype: int | None = None
    ) -> Var:
        result = self.new(hint, x, dtype)
        self.ops.append(make(x.name, y.name, result.name, self.role))
        return result

    def times(self, var: Var, factor: float) -> Var:
        return var if factor == 1 else self.binary(build.multiply, "share.weight", var, self.constant(factor, var))

    def is_zero(self, var: Var) -> Var:
        return self.binary(build.equal, f"{var.name}.is_zero", var, self.constant(0, var), DType.BOOL)

    def nonzero(self, var: Var) -> Var:
        """The value, with 1 in the place of 0."""
        return self.binary(build.add, f"{var.name}.nonzero", var, self.cast(self.is_zero(var), var.dtype))

    def multiply_in_place(self, var: Var, factor: Var) -> None:
        self.ops.append(build.multiply(var.name, self.cast(factor, var.dtype).name, var.name, self.role))

    def take(self) -> list[Op]:
        """The ops so far, to be placed."""
        ops, self.ops = self.ops, []
        return ops
