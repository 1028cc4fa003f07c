"""float16 and bfloat16 programs on a CPU build of Paddle, which lacks most of their kernels.

A half variable is stored as float32 and is cast down and up again after every op that writes it. Since Paddle then
sees no half operand, the dtype rules of the GPU kernels are checked here, on the declared dtypes.
"""

import numpy as np

from support import descs
from support.descs import JobFault, Kind

HALF = {"float16", "bfloat16"}
HALF_CODES = {Kind.FP16, Kind.BF16}
FLOATS = HALF | {"float32", "float64"}

NO_KERNEL = {"nop", "depend", "conditional_block", "conditional_block_grad", "while", "while_grad"}
KEEPS_VALUES = NO_KERNEL | {"coalesce_tensor", "empty", "assign", "share_data", "reshape2", "transpose2"}
NO_DATA_SLOTS = {"XShape", "x_shape", "ReserveSpace"}
ANY_DTYPE_SLOTS = NO_DATA_SLOTS | {"ScaleTensor", "FactorTensor", "ValueTensor", "Min", "Max"}
NORM_SLOTS = {"Scale", "Bias", "Mean", "Variance", "MeanOut", "VarianceOut", "SavedMean", "SavedVariance"}
FLOAT32_SLOTS = {
    "layer_norm": NORM_SLOTS,
    "batch_norm": NORM_SLOTS,
    "instance_norm": NORM_SLOTS,
    "group_norm": {"Mean", "Variance"},
    "check_finite_and_unscale": {"Scale"},
    "update_loss_scaling": {"PrevLossScaling", "LossScaling"},
}


def rounded(values, dtype):
    """The values as a variable of this dtype would hold them: for a half dtype, rounded but still float32."""
    if dtype not in HALF:
        return np.asarray(values, dtype)
    values = np.asarray(values, "float32")
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype == "float16":
            return values.astype("float16").astype("float32")
        fraction, exponent = np.frexp(values)
        return np.asarray(np.ldexp(np.rint(fraction * 256), exponent - 8), "float32")  # 8 significant bits


def check_dtype_attributes(op, floats):
    """An attribute that names a dtype decides it at run time, whatever the variable declares."""
    slots = {"in_dtype": "X", "out_dtype": "Out"} if op.type == "cast" else {"dtype": "Out", "out_dtype": "Out"}
    if op.type == "coalesce_tensor":
        slots = {"dtype": "FusedOutput"}
    for name, slot in slots.items():
        stated = descs.DTYPE_NAMES.get(descs.attribute(op, name))
        for declared in (dtype for other, dtype in floats if other == slot):
            if stated not in (None, declared):
                raise JobFault(f"{descs.describe(op)}: {name} is {stated}, but {slot} is declared {declared}")


def check_operands_agree(op, floats):
    if op.type in NO_KERNEL or op.type in ("cast", "fill_any_like", "fill_constant_batch_size_like"):
        return
    if op.type == "reduce_sum" and descs.attribute(op, "out_dtype", -1) >= 0:
        return
    if op.type == "elementwise_add" and dict(floats).get("X") == "float32":
        floats = [(slot, dtype) for slot, dtype in floats if slot != "Y"]
    is_optimizer = {"Param", "Grad"} <= descs.inputs(op).keys()
    float32_slots = FLOAT32_SLOTS.get(op.type.removesuffix("_grad"), ())
    others = set()
    for slot, dtype in floats:
        if is_optimizer or slot.removesuffix("@GRAD") in float32_slots:
            if dtype != "float32":
                raise JobFault(f"{descs.describe(op)}: {slot} must be float32, not {dtype}")
        elif slot not in ANY_DTYPE_SLOTS:
            others.add(dtype)
    if len(others) > 1:
        raise JobFault(f"{descs.describe(op)}: no kernel takes the mixed dtypes {floats}")


def check(op, variables):
    dtypes = [(slot, descs.dtype_of(variables[name])) for slot, name in descs.operands(op) if name in variables]
    floats = [(slot, dtype) for slot, dtype in dtypes if dtype in FLOATS]
    has_half_operand = any(dtype in HALF for _, dtype in floats)
    if has_half_operand or op.type == "cast" or descs.attribute(op, "dtype") in HALF_CODES:
        check_dtype_attributes(op, floats)
    if has_half_operand:
        check_operands_agree(op, floats)


def rounding_ops(op, variables, scratch):
    """Casts that round each half output of the op. Their variables are added to `scratch`."""
    if op.type in KEEPS_VALUES or descs.attribute(op, "ring_id") is not None:
        return
    for slot, names in descs.outputs(op).items():
        for variable in (variables[name] for name in names if name in variables and slot not in NO_DATA_SLOTS):
            if descs.is_dense(variable) and descs.dtype_of(variable) in HALF:
                narrow = descs.schema.VarDesc(name=f"{variable.name}@ROUNDED", type=variable.type)
                scratch[narrow.name] = narrow
                code = descs.tensor_of(variable).data_type
                wide_slot, narrow_slot = [variable.name], [narrow.name]
                yield descs.new_op("cast", {"X": wide_slot}, {"Out": narrow_slot}, in_dtype=Kind.FP32, out_dtype=code)
                yield descs.new_op("cast", {"X": narrow_slot}, {"Out": wide_slot}, in_dtype=code, out_dtype=Kind.FP32)


def emulated(program):
    """A copy of the program that CPU kernels can run. Raises JobFault where a GPU would reject the original."""
    result = descs.schema.ProgramDesc()
    result.CopyFrom(program)
    for block in result.blocks:
        variables = descs.visible_variables(program, block)
        ops, scratch = [], {}
        for op in block.ops:
            check(op, variables)
            if op.type == "coalesce_tensor" and descs.attribute(op, "dtype") in HALF_CODES:
                # The padding stays that of two-byte elements, as the buffer is declared.
                op.attrs.add(name="user_defined_size_of_dtype", type=descs.schema.INT, i=2)
            for attribute in op.attrs:
                if attribute.name in ("dtype", "in_dtype", "out_dtype") and attribute.i in HALF_CODES:
                    attribute.i = Kind.FP32
            ops += [op, *rounding_ops(op, variables, scratch)]
        for variable in block.vars:
            if descs.dtype_of(variable) in HALF:
                descs.tensor_of(variable).data_type = Kind.FP32
        block.vars.extend(scratch.values())
        descs.replace_ops(block, ops)
    return result
