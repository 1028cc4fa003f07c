"""What each variable holds at one point of the program."""

from collections import Counter
from itertools import count

from meshpass.errors import MeshpassError
from meshpass.ir import DType, Program, Shape, Var, VarKind

from ..constants import Number
from ..graph import DTYPES
from .document import Document, JsonValue, TensorType, attribute


class Bindings:
    """A variable may be written many times, and a JSON value only once. A name stands for its latest value."""

    def __init__(self, program: Program) -> None:
        self.document = Document()
        self.variables = dict(program.vars)
        self.writers = Counter(name for op in program.ops for name in op.writes)
        self.tensors: dict[str, JsonValue] = {}
        self.constants: dict[JsonValue, Number] = {}  # of those that are filled with one number
        self.state: set[str] = set()  # the weights whose stored value has been read
        self._stored: set[JsonValue] = set()
        self._temporaries = count()

    def add_weight(self, name: str) -> None:
        self.declared(name)
        self.tensors[name] = self.document.parameter(self.variables[name])
        self._stored.add(self.tensors[name])

    def add_feed(self, name: str) -> None:
        self.declared(name)
        self.tensors[name] = self.document.feed(self.variables[name])

    def read(self, name: str) -> JsonValue:
        if name not in self.tensors:
            raise MeshpassError(f"the input {name}, which is not fed, stored or computed")
        if self.tensors[name] in self._stored:
            self.state.add(name)
        return self.tensors[name]

    def declared(self, name: str) -> TensorType:
        var = self.variables.get(name)
        if var is None or var.kind != VarKind.DENSE or var.dtype not in DTYPES.values():
            raise MeshpassError(f"{name}, which is not declared as a dense tensor")
        return TensorType(var.dtype, var.shape)

    def temporary(self, dtype: int | None, shape: Shape) -> str:
        name = f"\0{next(self._temporaries)}"  # no name in a file is like it, and JSON keeps no such names
        self.variables[name] = Var(name, dtype, shape)
        return name

    def stacked(self, names: tuple[str, ...]) -> JsonValue:
        """A list of sizes as one tensor. ProgramDesc lets the sizes differ in dtype, and have the shape [] or [1]."""
        sizes = [self._as_size(self.read(name)) for name in names]
        return self.document.compute("stack", [sizes], TensorType(DType.INT64, (len(sizes),)), {"axis": attribute(0)})

    def _as_size(self, size: JsonValue) -> JsonValue:
        document = self.document
        if size in self.constants:
            return document.scalar(self.constants[size], DType.INT64, ())
        if size.shape:
            size = document.compute("reshape", [size, document.integers(())], TensorType(size.dtype, ()), {})
        if size.dtype != DType.INT64:
            dtype = {"dtype": attribute(DType.INT64, "dtype")}
            size = document.compute("cast", [size], TensorType(DType.INT64, ()), dtype)
        return size
