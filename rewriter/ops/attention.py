"""The fused ops of a transformer: flash attention, rotary positions, RMS norm and SwiGLU.

Queries, keys and values are [batch, sequence, heads, size]. Several query heads in a row may share one head of the
keys, so contiguous shards of both belong together.
"""

from collections.abc import Callable
from functools import partial

from ..ir import Op
from ..ir.variable import elements
from .row import GRAD, Dims, Effect, Factors, Operands, UnsureError
from .rules import FOLLOW, HALF, Shapes, per_element, pure, relate
from .sizes import leading, own_dims, position, product, replaced, same_shape, same_size
from .traits import Trait

_BATCH, _HEADS = 0, 2
_BLOCK = 128  # flash attention pads the sequences of its side results to a multiple of this


def _where_declared(o: Operands, **slots: Dims) -> dict[str, Dims]:
    """Paddle 2.6 records no shape for a result that only the gradient op reads."""
    return {slot: dims for slot, dims in slots.items() if o.has(slot) and len(o.shape(slot)) == len(dims)}


def _attention(o: Operands) -> Factors:
    dims, scores = (_BATCH, None, _HEADS, None), (_BATCH, _HEADS, None, None)
    sides = _where_declared(o, softmax=scores, softmax_lse=scores[:3])
    if o.static("return_softmax", False) and o.has("softmax") and "softmax" not in sides:
        raise UnsureError("softmax")
    return relate(o, summed=(), uneven=[_HEADS], q=dims, k=dims, v=dims, out=dims, attn_mask=scores, **sides)


def _attention_shapes(o: Operands) -> Shapes:
    (batch, queries, heads, size), k, v = o.shape("q"), o.shape("k"), o.shape("v")
    _, keys, shared = same_shape([k[:3], v[:3]])
    batch = same_size(batch, k[0])
    same_size(size, k[3])
    if min(heads, shared) > 0 and heads % shared:
        raise ValueError(f"{heads} query heads cannot share {shared} key heads")
    found: Shapes = {"out": [(batch, queries, heads, v[3])]}
    for slot, lengths in ("softmax_lse", (queries,)), ("softmax", (queries, keys)):
        for declared in o.shapes(slot):
            if len(declared) == 2 + len(lengths):
                found[slot] = [(batch, heads, *map(_padded, declared[2:], lengths))]
    return found


def _padded(declared: int, length: int) -> int:
    return declared if declared >= 0 or length < 0 else -(-length // _BLOCK) * _BLOCK


def _attention_flops(o: Operands, batch: int) -> int:
    """Two matmuls. The gradient op has five, as it computes the scores again, and is counted twice by the caller."""
    q, v = o.shape("q"), o.shape("v")
    count = 2 * elements((*q[:3], v[1]), batch) * (elements(q[3:], batch) + elements(v[3:], batch))
    if o.has("out" + GRAD):
        count = count * 5 // 4
    return count // 2 if o.static("causal", False) else count


def _rotated(o: Operands) -> list[str]:
    """The gradient op need not have all of an operand, its result and their gradients."""
    return [slot for name in "qkv" for slot in (name, f"out_{name}") if o.has(slot)]


def _rotary(o: Operands) -> Factors:
    if any(len(table) == 4 and table[0] != 1 for table in o.shapes("sin")):
        raise UnsureError("a table for each sample")
    # The gradient of a single head beside several would be taken for a partial sum.
    single = {o.shape(slot)[2] == 1 for slot in _rotated(o)}
    outer = (None, _BATCH) if o.static("time_major", False) else (_BATCH, None)
    dims = (*outer, _HEADS if len(single) == 1 else None, None)
    return relate(o, summed=(), uneven=[_HEADS], position_ids=(_BATCH, None), **dict.fromkeys(_rotated(o), dims))


def _rotary_flops(o: Operands, batch: int) -> int:
    return 3 * sum(elements(shape, batch) for name in "qkv" for shape in o.shapes(name))


def first_normalised(attr: Callable[..., object], rank: int) -> int:
    """The dimension from which on an RMS norm averages. Paddle's versions say so in different attributes."""
    begin, shape = attr("begin_norm_axis", -1), attr("normalized_shape", ())
    if not isinstance(begin, int) or not isinstance(shape, tuple):
        raise TypeError("begin_norm_axis or normalized_shape")
    return position(-len(shape) or begin, rank)


def _rms_norm(o: Operands) -> Factors:
    x = o.shape("x")
    begin = first_normalised(o.static, len(x))
    dims, flat = own_dims(x, whole=range(begin, len(x))), []
    rows = dims[:begin]
    if begin > 1 and any(len(shape) == 1 for shape in o.shapes("invvar") + o.shapes("inv_var")):
        outer = leading(x, range(begin))  # the statistics of all rows lie in one flat tensor
        dims, rows = tuple(i if i == outer else None for i in range(len(x))), (outer,)
        flat = [] if outer is None else [outer]
    sides = _where_declared(o, invvar=rows, inv_var=rows, residual_out=dims)
    return relate(o, summed=(), uneven=flat, x=dims, residual=dims, y=dims, out=dims, **sides)


def _rms_norm_shapes(o: Operands) -> Shapes:
    x = same_shape(o.shapes("x") + o.shapes("residual"))
    begin = first_normalised(o.static, len(x))
    for shape in o.shapes("scale") + o.shapes("norm_weight") + o.shapes("norm_bias"):
        same_size(product(shape), product(x[begin:]))
    rows = {begin: x[:begin], 1: (product(x[:begin]),)}
    found = {slot: [rows[len(s)] for s in o.shapes(slot) if len(s) in rows] for slot in ("invvar", "inv_var")}
    return found | {"y": [x], "out": [x]} | ({"residual_out": [x]} if o.has("residual") else {})


def _swiglu(o: Operands) -> Factors:
    """A single input holds the gate and then the value, along its last dimension. `fused.py` can shard that."""
    x = o.shape("x")
    dims = own_dims(x, whole=() if o.has("y") else (len(x) - 1,))
    return relate(o, x=dims, y=dims, out=dims)


def _swiglu_shapes(o: Operands) -> Shapes:
    x = o.shape("x")
    if o.has("y"):
        return {"out": [same_shape([x, o.shape("y")])]}
    if x[-1] > 0 and x[-1] % 2:
        raise ValueError(f"a size of {x[-1]} has no halves")
    return {"out": [replaced(x, len(x) - 1, x[-1] // 2)]}


def unfilled_slots(op: Op) -> tuple[str, ...]:
    """The outputs that one of these ops declares, and gives no memory."""
    return ("softmax",) * (not op.attr("return_softmax")) + ("residual_out",) * (not op.input("residual"))


_fused = partial(pure, traits={Trait.NO_CPU_KERNEL})
_rms = partial(pure, _rms_norm, _rms_norm_shapes, FOLLOW, flops=per_element(4, lambda o: o.shape("x")))
_LEAVING_EMPTY = {Trait.NO_CPU_KERNEL, Trait.LEAVES_OUTPUTS_EMPTY}

ROWS = {
    "flash_attn": pure(
        _attention,
        _attention_shapes,
        HALF,
        full_slots="softmax_lse",
        effect=Effect.RANDOM,
        flops=_attention_flops,
        traits={*_LEAVING_EMPTY, Trait.DROPS_INSIDE},
    ),
    "fused_rotary_position_embedding": _fused(
        _rotary, lambda o: {f"out_{name}": o.shapes(name) for name in "qkv"}, HALF, flops=_rotary_flops
    ),
    "fused_rms_norm fused_rms_norm_ext": _rms(full_slots="invvar", traits={Trait.NO_CPU_KERNEL}),
    "fused_rms_norm_quant": _rms(full_slots="inv_var", traits=_LEAVING_EMPTY),
    # In Paddle 2.6 it has the slots of fused_rms_norm_quant, and in 3.3 those of fused_rms_norm.
    "rms_norm": _rms(full_slots="inv_var invvar", traits=_LEAVING_EMPTY),
    "swiglu": _fused(_swiglu, _swiglu_shapes, FOLLOW, flops=per_element(2, lambda o: o.shape("out"))),
}
