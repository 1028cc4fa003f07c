"""Raw ProgramDesc messages, through Paddle's own schema."""

from pathlib import Path

from paddle.base.proto import framework_pb2 as schema

Kind = schema.VarType
EMPTY_SLOT = "@EMPTY@"
DTYPE_NAMES = {
    Kind.BOOL: "bool",
    Kind.UINT8: "uint8",
    Kind.INT8: "int8",
    Kind.INT16: "int16",
    Kind.INT32: "int32",
    Kind.INT64: "int64",
    Kind.FP16: "float16",
    Kind.BF16: "bfloat16",
    Kind.FP32: "float32",
    Kind.FP64: "float64",
}
VALUE_FIELDS = {
    schema.INT: "i",
    schema.LONG: "l",
    schema.FLOAT: "f",
    schema.FLOAT64: "float64",
    schema.STRING: "s",
    schema.BOOLEAN: "b",
    schema.INTS: "ints",
    schema.LONGS: "longs",
    schema.FLOATS: "floats",
    schema.STRINGS: "strings",
    schema.BLOCK: "block_idx",
}
NEW_TYPES = {bool: schema.BOOLEAN, int: schema.INT, float: schema.FLOAT, str: schema.STRING, list: schema.LONGS}


class JobFault(AssertionError):
    """Something that would crash or hang a real cluster, or leave its ranks in disagreement."""


def load(path):
    return schema.ProgramDesc.FromString(Path(path).read_bytes())


def every_op(program):
    for block in program.blocks:
        yield from block.ops


def inputs(op):
    return {slot.parameter: list(slot.arguments) for slot in op.inputs if slot.arguments}


def outputs(op):
    return {slot.parameter: list(slot.arguments) for slot in op.outputs if slot.arguments}


def operands(op):
    """(slot, variable name) for every input and output."""
    return [(slot.parameter, name) for slot in [*op.inputs, *op.outputs] for name in slot.arguments]


def attribute(op, name, default=None):
    for found in op.attrs:
        if found.name == name:
            return getattr(found, VALUE_FIELDS[found.type])
    return default


def has_sub_block(op):
    return attribute(op, "sub_block") is not None


def set_attribute(op, name, value):
    """Set a bool, int, float, str or shape. An attribute that exists keeps its type."""
    found = next((a for a in op.attrs if a.name == name), None)
    if found is None:
        found = op.attrs.add(name=name, type=NEW_TYPES[type(value)])
    if isinstance(value, list):
        getattr(found, VALUE_FIELDS[found.type])[:] = value
    else:
        setattr(found, VALUE_FIELDS[found.type], value)


def new_op(op_type, reads, writes, **attributes):
    op = schema.OpDesc(type=op_type)
    op.inputs.extend(schema.OpDesc.Var(parameter=slot, arguments=names) for slot, names in reads.items())
    op.outputs.extend(schema.OpDesc.Var(parameter=slot, arguments=names) for slot, names in writes.items())
    for name, value in attributes.items():
        set_attribute(op, name, value)
    return op


def declare(block, name, dtype):
    """Add a dense variable to the block, and return its name."""
    variable = block.vars.add(name=name)
    variable.type.type = Kind.LOD_TENSOR
    tensor_of(variable).data_type = dtype
    return name


def conditional(block, condition, body, touched=()):
    """An op for `block` that runs the block numbered `body`, which reads and writes the `touched` variables."""
    scope = block.vars.add(name=f"@SCOPE@{body}", type=Kind(type=Kind.STEP_SCOPES))
    reads, writes = {"Cond": [condition], "Input": touched}, {"Out": touched, "Scope": [scope.name]}
    op = new_op("conditional_block", reads, writes, is_scalar_condition=True)
    op.attrs.add(name="sub_block", type=schema.BLOCK, block_idx=body)
    return op


def replace_ops(block, ops):
    fresh = schema.BlockDesc(ops=ops)
    block.ClearField("ops")
    block.ops.extend(fresh.ops)


def tensor_of(variable):
    """The dtype and dims of a dense, sparse or array variable; None for any other kind."""
    return {
        Kind.LOD_TENSOR: variable.type.lod_tensor.tensor,
        Kind.SELECTED_ROWS: variable.type.selected_rows,
        Kind.LOD_TENSOR_ARRAY: variable.type.tensor_array.tensor,
    }.get(variable.type.type)


def dtype_of(variable):
    tensor = tensor_of(variable)
    return None if tensor is None else DTYPE_NAMES.get(tensor.data_type)


def is_dense(variable):
    return variable.type.type == Kind.LOD_TENSOR


def visible_variables(program, block):
    """The variables that the block's ops can name."""
    variables = {}
    if block.idx > 0:
        for outer in (block.parent_idx, block.forward_block_idx):
            if outer >= 0:
                variables |= visible_variables(program, program.blocks[outer])
    return variables | {variable.name: variable for variable in block.vars}


def describe(op):
    written = [name for names in outputs(op).values() for name in names]
    return f"{op.type} -> {', '.join(written[:3])}"
