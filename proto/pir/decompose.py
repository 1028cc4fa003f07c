"""PIR ops that ProgramDesc lacks, or runs on other dtypes, spelled out in ops that have a row."""

from collections.abc import Callable
from typing import Any

from meshpass.errors import MeshpassError
from meshpass.ir import FLOATS, DType, Shape

from .constants import constant_of
from .graph import Graph, PirOp, Value, Values
from .row import GRADIENT
from .table import TRANSLATIONS

_OPEN = 2**31 - 1  # a bound that a slice leaves out


class Decomposer:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[PirOp] = []
        self._read = {value for node in graph.nodes for value in node.reads}
        self._layer = ""
        self._filled: dict[tuple[Value, ...], tuple[Value, Value]] = {}  # what each masked_fill's `where` chooses from

    def add(self, node: PirOp) -> None:
        self._layer = node.layer
        try:
            DECOMPOSITIONS.get(node.type, Decomposer._keep)(self, node)
        except (LookupError, TypeError, ValueError):
            raise MeshpassError(f"a damaged Paddle 3 program: {node.type} has the wrong operands or results") from None

    def _keep(self, node: PirOp) -> None:
        self.nodes.append(node)

    def _emit(self, op_type: str, operands: list[Value], results: list[Values], **attrs: Any) -> None:
        self.nodes.append(PirOp(op_type, [(value,) for value in operands], results, attrs, self._layer))

    def _new(self, op_type: str, operands: list[Value], of: int | None, sizes: Shape, **attrs: Any) -> Value:
        value = Value(of, sizes)
        self._emit(op_type, operands, [(value,)], **attrs)
        return value

    def _full_like(self, like: Value, number: float, dtype: int | None) -> Value:
        constant = self._new("full", [], dtype, (1,), shape=(1,), value=number, dtype=None)
        return self._new("full_like", [like, constant], dtype, like.shape, dtype=None)

    def _cast(self, value: Value, dtype: int | None) -> Value:
        if value.dtype == dtype:
            return value
        if (numbers := constant_of(value)) is not None and len(numbers) == 1:
            return self._new("full", [], dtype, value.shape, shape=value.shape, value=numbers[0], dtype=None)
        return self._new("cast", [value], dtype, value.shape, dtype=None)

    def _shape64(self, node: PirOp) -> None:
        ((result,),) = node.results
        self._emit("cast", [self._new("shape", node.reads, DType.INT32, result.shape)], node.results, dtype=None)

    def _arange(self, node: PirOp) -> None:
        """In ProgramDesc, the bounds have the dtype of the result."""
        node.operands = [(self._cast(bound, node.writes[0].dtype),) for bound in node.reads]
        self._keep(node)

    def _interpolate(self, node: PirOp) -> None:
        """Paddle 2.6 reads sizes as int32."""
        node.operands[1:3] = [tuple(self._cast(size, DType.INT32) for size in sizes) for sizes in node.operands[1:3]]
        self._keep(node)

    def _interpolate_grad(self, node: PirOp) -> None:
        """It takes the converted sizes from its forward op."""
        node.operands[1:3] = (), ()
        self._keep(node)

    def _batch_norm(self, node: PirOp) -> None:
        """In ProgramDesc, its gradient op needs a scale and a bias."""
        (mean,) = node.operands[1]
        for position, neutral in ((3, 1.0), (4, 0.0)):
            if not node.operands[position]:
                node.operands[position] = (self._full_like(mean, neutral, mean.dtype),)
        self._keep(node)

    def _batch_norm_grad(self, node: PirOp) -> None:
        """In ProgramDesc, it gives the gradients of both the scale and the bias, or of neither."""
        _, scale, bias = node.results
        if len(given := scale + bias) == 1:
            node.results[1:] = [each or (Value(given[0].dtype, given[0].shape, node),) for each in (scale, bias)]
        self._keep(node)

    def _coalesce_tensor(self, node: PirOp) -> None:
        """A recurrent layer in static mode copies its weights into one buffer, and never uses it."""
        if not self._read.isdisjoint(node.writes):
            self._keep(node)

    def _strided_slice(self, node: PirOp) -> None:
        """No end says "to the beginning" to both Paddles, so x[::-1] and its gradient are flips."""
        *_, tensor, starts, ends, strides = node.reads
        count = len(node.attrs["axes"])
        bounds = [constant_of(each) or () for each in (starts, ends, strides)]
        if sum(start >= _OPEN and end <= -_OPEN and stride == -1 for start, end, stride in zip(*bounds)) == count:
            self._emit("flip", [tensor], node.results, axis=node.attrs["axes"])
        else:
            self._keep(node)

    def _expand_as(self, node: PirOp) -> None:
        """The gradient op of Paddle 2.6 is wrong if a size is open. Adding zeros broadcasts as well."""
        x, like = node.reads[0], node.reads[-1]
        if x.dtype not in FLOATS or -1 not in node.attrs["target_shape"]:
            self._keep(node)
        elif node.type.endswith(GRADIENT):
            self._emit("add" + GRADIENT, [like], node.results)
        else:
            self._emit("add", [x, self._full_like(node.reads[1], 0, x.dtype)], node.results)

    def _masked_fill(self, node: PirOp) -> None:
        """`where` does not broadcast, so its operands are given one shape first."""
        (x, mask, value), (out,) = node.reads, node.writes
        if x.shape != out.shape:
            x = self._new("add", [x, self._full_like(mask, 0, x.dtype)], x.dtype, out.shape)
        if mask.shape != out.shape or -1 in out.shape:
            mask = self._new("logical_or", [mask, self._full_like(x, 0, DType.BOOL)], DType.BOOL, out.shape)
        if (numbers := constant_of(value)) is not None and len(numbers) == 1:
            filling = self._full_like(x, numbers[0], x.dtype)
        else:
            filling = self._new("add", [self._full_like(x, 0, x.dtype), value], x.dtype, out.shape)
        self._emit("where", [mask, filling, x], node.results)
        self._filled[tuple(each.memory for each in node.reads)] = filling, x

    def _masked_fill_grad(self, node: PirOp) -> None:
        *operands, gradient = node.reads
        filling, x = self._filled[tuple(each.memory for each in operands)]
        for_x, for_value = node.results
        was_broadcast = x.shape != operands[0].shape
        to_filling = tuple(Value(filling.dtype, filling.shape) for _ in for_value)
        to_x = tuple(Value(x.dtype, x.shape) for _ in for_x) if was_broadcast else for_x
        self._emit("where" + GRADIENT, [gradient], [to_filling, to_x])
        if for_value:
            self._emit("add" + GRADIENT, [*to_filling], [(), for_value])
        if for_x and was_broadcast:
            self._emit("add" + GRADIENT, [*to_x], [for_x, ()])


_INTERPOLATIONS = [op_type for op_type in TRANSLATIONS if op_type.endswith("_interp")]
DECOMPOSITIONS: dict[str, Callable[[Decomposer, PirOp], None]] = {
    "shape64": Decomposer._shape64,
    "arange": Decomposer._arange,
    "batch_norm_": Decomposer._batch_norm,
    "batch_norm" + GRADIENT: Decomposer._batch_norm_grad,
    "coalesce_tensor": Decomposer._coalesce_tensor,
    **dict.fromkeys(("strided_slice", "strided_slice" + GRADIENT), Decomposer._strided_slice),
    **dict.fromkeys(("expand_as", "expand_as" + GRADIENT), Decomposer._expand_as),
    "masked_fill": Decomposer._masked_fill,
    "masked_fill" + GRADIENT: Decomposer._masked_fill_grad,
    **dict.fromkeys(_INTERPOLATIONS, Decomposer._interpolate),
    **{op_type + GRADIENT: Decomposer._interpolate_grad for op_type in _INTERPOLATIONS},
}


def decompose(graph: Graph) -> None:
    decomposer = Decomposer(graph)
    for node in graph.nodes:
        decomposer.add(node)
    graph.nodes = decomposer.nodes
