"""From JSON to a list of nodes that read and write values."""

import json
from dataclasses import dataclass, field
from typing import Any, TypeVar

from meshpass.errors import MeshpassError
from meshpass.ir import NO_VARIABLE, DType, Role, Shape

from ..validate import DEEPEST_BLOCK, check_shape

T = TypeVar("T")
VERSIONS = range(1, 5)
DTYPES = {
    "bool": DType.BOOL,
    "ui8": DType.UINT8,
    "i8": DType.INT8,
    "i16": DType.INT16,
    "i32": DType.INT32,
    "i64": DType.INT64,
    "f16": DType.FLOAT16,
    "bf16": DType.BFLOAT16,
    "f32": DType.FLOAT32,
    "f64": DType.FLOAT64,
    "c64": DType.COMPLEX64,
    "c128": DType.COMPLEX128,
}
_DIALECTS = {"0": "builtin.", "1": "", "2": "cf."}
# These say where an op came from or where it would run, and not what it computes.
_BOOKKEEPING = {"place", "op_role", "chunk_id", "origin_id", "stop_gradient", "persistable", "trainable"}


@dataclass(eq=False, slots=True)
class Value:
    dtype: int | None  # None if it is no dense tensor of a dtype that Paddle 2.6 has
    shape: Shape
    maker: "PirOp | None" = None  # None for feeds and stored state
    name: str = ""
    persistable: bool = False
    is_parameter: bool = False
    stop_gradient: bool = False
    is_saved: bool = False  # a parameter that says that it is in the weights file
    is_kept: bool = False  # the program hands it out under a name
    first_version: "Value | None" = None  # what stood in its memory before any op worked in place
    gradient_of: "Value | None" = None

    @property
    def memory(self) -> "Value":
        return self.first_version or self


# An operand or a result: one value, a list of them, or none.
Values = tuple[Value, ...]
ABSENT = Value(None, (), name=NO_VARIABLE)  # a gap in a list


@dataclass(eq=False, slots=True)
class PirOp:
    type: str
    operands: list[Values]
    results: list[Values]
    attrs: dict[str, Any] = field(default_factory=dict)
    layer: str = ""  # as in /Model/Linear_1/
    role: int = Role.FORWARD
    forward: "PirOp | None" = None  # for a gradient op

    def __post_init__(self) -> None:
        for value in self.writes:
            value.maker = self

    @property
    def reads(self) -> list[Value]:
        return [value for values in self.operands for value in values if value is not ABSENT]

    @property
    def writes(self) -> list[Value]:
        return [value for values in self.results for value in values if value is not ABSENT]


@dataclass
class Graph:
    version: object
    nodes: list[PirOp] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)  # feeds and state


def parse_graph(data: bytes) -> Graph:
    try:
        document = json.loads(data.decode("utf-8", "surrogateescape"))
    except RecursionError:
        raise MeshpassError(f"its JSON is nested too deep. The limit for blocks is {DEEPEST_BLOCK}") from None
    except ValueError as error:
        raise MeshpassError(f"not a Paddle program, or JSON that is cut off or damaged ({error})") from None
    header = document.get("base_code")
    if not isinstance(header, dict) or header.get("magic") != "pir":
        raise MeshpassError('not a Paddle program: it is JSON, but has no "base_code" with the magic "pir"')
    graph = Graph(header.get("version"))
    bound: dict[int, Values] = {0: ()}
    where = "its top block"
    try:
        (region,) = document["program"]["regions"]
        (block,) = region["blocks"]
        for position, op in enumerate(_checked(block["ops"], list)):
            where = f"op {position}"
            _add(op, graph, bound)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise MeshpassError(version_problem(graph) or f"a damaged Paddle 3 program: cannot read {where}") from None
    except MeshpassError as error:
        raise MeshpassError(f"{where}: {error}") from None
    return graph


def version_problem(graph: Graph) -> str | None:
    if type(graph.version) is int and graph.version in VERSIONS:
        return None
    return f"its format has the version {graph.version!r:.20}, and meshpass reads {VERSIONS[0]} to {VERSIONS[-1]}"


def _checked(value: object, expected: type[T]) -> T:
    if type(value) is not expected:
        raise TypeError
    return value


def _add(op: dict[str, Any], graph: Graph, bound: dict[int, Values]) -> None:
    """Ops that only declare an input, or pack or unpack a list, become no node."""
    if op["#"] == "p":
        (value,) = bound[op["O"]["%"]] = _values(op["O"]["TT"])
        value.name, value.persistable, value.is_parameter = _checked(op["A"][3], str), True, bool(op["A"][1])
        if "OA" in op:
            value.is_saved, value.stop_gradient = bool(op["OA"][0]), bool(op["OA"][1])
        graph.inputs.append(value)
        return
    dialect, _, name = op["#"].partition(".")
    op_type = _DIALECTS[dialect] + name if dialect in _DIALECTS else op["#"]
    attrs, flags = _attributes(op["A"]), _attributes(op.get("OA", []))
    operands = [bound[operand["%"]] for operand in op["I"]]
    results = [_values(result["TT"]) for result in op["O"]]
    if op_type == "builtin.combine":
        results = [tuple(value for values in operands for value in values or (ABSENT,))]
    elif op_type == "builtin.split":
        results = [() if value is ABSENT else (value,) for value in operands[0]]
    elif op_type == "builtin.slice":
        results = [(operands[0][attrs["index"]],)]
    elif op_type == "data":
        ((value,),) = results
        value.name, value.persistable = _checked(attrs["name"], str), any(flags.get("persistable", ()))
        graph.inputs.append(value)
    else:
        layer = _checked(attrs.pop("struct_name", ""), str)
        kept = {name: value for name, value in attrs.items() if name not in _BOOKKEEPING}
        graph.nodes.append(PirOp(op_type, operands, results, kept, layer))
    for values, stopped in zip(results, flags.get("stop_gradient", ())):
        if len(values) == 1 and op_type != "builtin.combine":
            values[0].stop_gradient = bool(stopped)
    bound.update(zip((result["%"] for result in op["O"]), results, strict=True))


def _values(described: dict[str, Any]) -> Values:
    if described["#"] == "NULL":
        return ()
    if described["#"] == "0.t_vec":
        return tuple((_values(each) or (ABSENT,))[0] for each in described["D"])
    if described["#"] != "0.t_dtensor":
        return (Value(None, ()),)
    dtype, sizes, *_ = described["D"]
    shape = tuple(max(_checked(size, int), -1) for size in sizes)
    check_shape(shape)
    return (Value(DTYPES.get(dtype["#"].removeprefix("0.t_")), shape),)


def _attributes(listed: list[dict[str, Any]]) -> dict[str, Any]:
    return {_checked(each["N"], str): _attribute(each["AT"]) for each in listed}


def _attribute(typed: dict[str, Any]) -> Any:
    if "VD" in typed:  # an infinity or NaN
        return float(typed["VD"])
    value = typed.get("D")
    if typed["#"] == "0.a_array":
        return tuple(map(_attribute, typed["D"]))
    if typed["#"] in ("0.a_f32", "0.a_f64") and type(value) is int:
        return float(str(value))  # by way of text, a number that is too large becomes infinite
    return tuple(value) if isinstance(value, list) else value
