"""A JSON program, built op by op."""

import json
import math
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from meshpass.errors import MeshpassError
from meshpass.ir import DType, Shape, Var, dtype_name

from ..constants import Number
from ..graph import DTYPES, VERSIONS

Json = dict[str, Any]
_TYPE_NAMES: dict[int | None, str] = {dtype: name for name, dtype in DTYPES.items()}
_JSON_TYPES = {bool: "bool", int: "i32", float: "f32", str: "str"}
_CONVERSIONS = {"bool": bool, "i32": int, "i64": int, "f32": float, "f64": float, "str": str}
ANY_PLACE, CPU = ({"#": "1.a_place", "D": [device, 0, ""]} for device in (0, 1))


class TensorType(NamedTuple):
    dtype: int | None
    shape: Shape


class JsonValue(NamedTuple):
    number: int
    dtype: int | None
    shape: Shape


Operand = JsonValue | list[JsonValue] | None
Result = TensorType | list[TensorType]


def attribute(value: Any, json_type: str = "") -> Json:
    """`json_type` is that of the value or its items. Without one, it follows from the Python type."""
    if json_type == "dtype":
        return {"#": "1.a_dtype", "D": dtype_name(value)}
    if json_type == "intarray":
        return {"#": "1.a_intarray", "D": [*map(int, value)]}
    if isinstance(value, tuple):
        return {"#": "0.a_array", "D": [attribute(each, json_type) for each in value]}
    json_type = json_type or _JSON_TYPES[type(value)]
    if isinstance(value, float) and not math.isfinite(value):
        return {"#": f"0.a_{json_type}", "VD": "NaN" if math.isnan(value) else "INF" if value > 0 else "-INF"}
    return {"#": f"0.a_{json_type}", "D": _CONVERSIONS[json_type](value)}


def exact_type(numbers: Sequence[Number]) -> str:
    """Paddle saves the values of a constant as doubles, which would round a large integer."""
    return "i64" if any(isinstance(each, int) and float(each) != each for each in numbers) else "f64"


class Document:
    def __init__(self) -> None:
        self._ops: list[Json] = []
        self._numbers = count(1)  # 0 is an absent operand

    def parameter(self, var: Var) -> JsonValue:
        value = JsonValue(next(self._numbers), var.dtype, var.shape)
        result = {"%": value.number, "TT": _described(TensorType(var.dtype, var.shape))}
        flags = [0, int(var.is_parameter), 1, var.name]
        self._ops.append({"#": "p", "A": flags, "DA": [], "O": result, "OA": [1, 1, 0], "QA": []})
        return value

    def feed(self, var: Var) -> JsonValue:
        attrs = {"name": attribute(var.name), "shape": attribute(var.shape, "intarray")}
        attrs |= {"dtype": attribute(var.dtype, "dtype"), "place": ANY_PLACE}
        return self.compute("data", [], TensorType(var.dtype, var.shape), attrs)

    def fetch(self, value: JsonValue, name: str, column: int) -> None:
        attrs = {"name": attribute(name), "col": attribute(column)}
        self.compute("fetch", [value], TensorType(value.dtype, value.shape), attrs)
        self._ops[-1]["OA"] += _listed({"persistable": attribute((True,))})

    def scalar(self, number: Number, dtype: int | None, shape: Shape = (1,)) -> JsonValue:
        attrs = {"shape": attribute(shape, "intarray"), "value": attribute(number, exact_type([number]))}
        return self.compute("full", [], TensorType(dtype, shape), attrs | _on_cpu(dtype))

    def integers(self, numbers: tuple[int, ...]) -> JsonValue:
        attrs = {"value": attribute(numbers, "i64")} | _on_cpu(DType.INT64)
        return self.compute("full_int_array", [], TensorType(DType.INT64, (len(numbers),)), attrs)

    def compute(self, op_type: str, operands: Sequence[Operand], result: TensorType, attrs: Json) -> JsonValue:
        ((value,),) = self.add(op_type, operands, [result], attrs)
        return value

    def add(
        self, op_type: str, operands: Sequence[Operand], results: list[Result], attrs: Json
    ) -> list[list[JsonValue]]:
        """Gives the tensors of each result. Lists are packed before the op, and unpacked after it."""
        numbers = self._append(f"1.{op_type}", [*map(self._packed, operands)], results, attrs)
        return [self._unpacked(number, result) for number, result in zip(numbers, results)]

    def encoded(self) -> bytes:
        block = {"#": "block_0", "args": [], "ops": self._ops}
        header = {"magic": "pir", "trainable": True, "version": VERSIONS[-1]}
        document = {"base_code": header, "program": {"regions": [{"#": "region_0", "blocks": [block]}]}}
        try:
            return json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
        except UnicodeEncodeError:
            raise MeshpassError("JSON cannot hold a name that is not UTF-8. Write a .pdmodel file") from None

    def _packed(self, operand: Operand) -> int:
        if not isinstance(operand, list):
            return 0 if operand is None else operand.number
        types = [TensorType(each.dtype, each.shape) for each in operand]
        return self._append("0.combine", [each.number for each in operand], [types], {})[0]

    def _unpacked(self, number: int, result: Result) -> list[JsonValue]:
        if not isinstance(result, list):
            return [JsonValue(number, *result)]
        return [JsonValue(each, *kind) for each, kind in zip(self._append("0.split", [number], result, {}), result)]

    def _append(self, op_type: str, operands: list[int], results: Sequence[Result], attrs: Json) -> list[int]:
        numbers = [next(self._numbers) for _ in results]
        self._ops.append(
            {
                "#": op_type,
                "A": _listed(attrs),
                "I": [{"%": number} for number in operands],
                "O": [{"%": number, "TT": _described(result)} for number, result in zip(numbers, results)],
                "OA": _listed({"stop_gradient": attribute((True,) * len(results))}),
            }
        )
        return numbers


def _on_cpu(dtype: int | None) -> Json:
    return {"dtype": attribute(dtype, "dtype"), "place": CPU}


def _listed(attrs: Json) -> list[Json]:
    return [{"AT": value, "N": name} for name, value in attrs.items()]


def _described(result: Result) -> Json:
    if isinstance(result, list):
        return {"#": "0.t_vec", "D": [*map(_described, result)]}
    return {"#": "0.t_dtensor", "D": [{"#": f"0.t_{_TYPE_NAMES[result.dtype]}"}, result.shape, "NCHW", [], 0]}
