"""Which attributes count, which are worth showing, and how they read."""

import struct
from functools import lru_cache
from typing import Any

from ..ir import Attr, AttrKind, Op, Role
from ..ir.attrs import CALL_STACK, PREFIX
from ..ir.variable import ITEM_BYTES, dtype_name
from ..text import elided

_BOOKKEEPING = frozenset({CALL_STACK, "op_namescope", "op_role_var"})
_BLOCK_KINDS = (AttrKind.BLOCK, AttrKind.BLOCKS)
_DTYPE_NAMES = frozenset({"dtype", "in_dtype", "out_dtype"})

# Hints for kernels and tools. They are shown only when they change.
_NOISE = frozenset(
    {
        "exhaustive_search",
        "force_cpu",
        "infer_flags",
        "min_row_size_to_use_multithread",
        "op_device",
        "op_role",
        "place_type",
        "scale_out",
        "scale_x",
        "scale_y",
        "skip_eager_deletion_vars",
        "slot",
        "trainer_id",
        "use_calc_stream",
        "use_cudnn",
        "use_mkldnn",
        "use_quantizer",
        "with_quant_attr",
        "workspace_size_MB",
    }
)
_NOISE_PREFIXES = ("Scale_", "mkldnn_", "fuse_alpha", "fuse_beta", "fuse_brelu", "__@")

# Values that go without saying. For any other attribute, those are False, "" and [].
_USUAL: dict[str, Any] = {
    "bias_after_scale": True,
    "data_format": "AnyLayout",
    "diag_num": 0,
    "diag_step": 0,
    "diag_val": 1.0,
    "exclusive": True,
    "in_dtype": -1,
    "is_scalar_condition": True,
    "lr_ratio": 1.0,
    "numeric_stable_mode": True,
    "out_dtype": -1,
    "padding_algorithm": "EXPLICIT",
    "padding_idx": -1,
    "rescale_grad": 1.0,
    "use_softmax": True,
    "with_decay": True,
}
_ROLE_NAMES = {Role.BACKWARD: "backward", Role.OPTIMIZE: "optimize", Role.SCHEDULE: "schedule", Role.LOSS: "loss"}
_LONGEST_STRING = 60


def counts(attr: Attr) -> bool:
    """Whether another value makes another op."""
    return not (attr.name in _BOOKKEEPING or attr.name.startswith(PREFIX) or attr.kind in _BLOCK_KINDS)


def worth_showing(attr: Attr, op: Op) -> bool:
    name, value = attr.name, attr.value
    if name in _NOISE or not counts(attr) or name.startswith(_NOISE_PREFIXES):
        return False
    if name in _USUAL:
        return bool(value != _USUAL[name])
    if name == "str_value" and _repeats(value, op.attr("value")):
        return False
    return not (value is False or value in ("", ()))


def role_name(role: int) -> str:
    names = [name for bit, name in _ROLE_NAMES.items() if role & bit]
    return "+".join(names) or ("forward" if role == Role.FORWARD else f"role {role}")


def value_text(attr: Attr, first: int = 0) -> str:
    """`first` is the position from which a long list or string is shown."""
    value = attr.value
    if type(value) is int:
        if attr.name in _DTYPE_NAMES and value in ITEM_BYTES:
            return dtype_name(value)
        if attr.name == "op_role":
            return role_name(value)
    if isinstance(value, str | bytes) and len(value) > _LONGEST_STRING:
        end = first + _LONGEST_STRING
        return "..." * (first > 0) + repr(value[first:end]) + "..." * (end < len(value))
    show = _float32_text if attr.kind in (AttrKind.FLOAT, AttrKind.FLOATS) else repr
    return f"[{elided(value, show, first)}]" if isinstance(value, tuple) else show(value)


def _repeats(text: Any, number: Any) -> bool:
    try:
        return _float32_text(float(text)) == _float32_text(number)
    except (TypeError, ValueError):
        return False


@lru_cache(maxsize=1024)
def _float32_text(value: float) -> str:
    """The shortest decimal that is the same float32."""
    try:
        stored = struct.pack("f", value)
        shorter = (float(f"{value:.{digits}g}") for digits in range(6, 10))
        return repr(next((short for short in shorter if struct.pack("f", short) == stored), value))
    except (OverflowError, struct.error):
        return repr(value)
