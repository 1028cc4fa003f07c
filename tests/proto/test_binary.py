"""Reading and writing the binary format, with Paddle and its schema as the oracle."""

import dataclasses
import random
from pathlib import Path

import numpy as np
import pytest

from meshpass.errors import MeshpassError
from meshpass.ir import Attr, AttrKind, Block, DType, Op, Program, Role, Var, VarKind, make_op
from meshpass.ir.attrs import make_attr
from meshpass.proto import program_pieces, read_program, write_program, write_text

SHARED = Path(__file__).parents[3] / "shared"
PUBLISHED = sorted(
    path
    for path in [*SHARED.glob("public/*"), *SHARED.glob("programs/*/*.pdmodel")]
    if path.suffix not in (".tsv", ".json", ".pbtxt")
)
UNKNOWN = b"\xf2\x07\x03new"  # field 126

# For each kind: Paddle's field, and a value.
VALUES = {
    AttrKind.INT: ("i", -(2**31)),
    AttrKind.FLOAT: ("f", 0.25),
    AttrKind.STRING: ("s", "层" * 6000),
    AttrKind.INTS: ("ints", (-1, 0, 300)),
    AttrKind.FLOATS: ("floats", (0.5, float("inf"))),
    AttrKind.STRINGS: ("strings", ("", "a")),
    AttrKind.BOOLEAN: ("b", False),
    AttrKind.BOOLEANS: ("bools", (True, False)),
    AttrKind.LONG: ("l", -(2**63)),
    AttrKind.LONGS: ("longs", (2**40, -1)),
    AttrKind.FLOAT64S: ("float64s", (0.1,)),
    AttrKind.VAR: ("var_name", "v"),
    AttrKind.VARS: ("vars_name", ("v", "w")),
    AttrKind.FLOAT64: ("float64", 0.1),
}


def program_of(ops=(), variables=()):
    return Program((Block(0, -1, {var.name: var for var in variables}, tuple(ops)),))


def edited(program):
    """The same program, with every op and variable to be encoded anew."""
    blocks = [
        dataclasses.replace(
            block,
            vars={name: var.replace() for name, var in block.vars.items()},
            ops=tuple(op.replace() for op in block.ops),
        )
        for block in program.blocks
    ]
    return Program(tuple(blocks), program.extra)


def meaning(pb, data):
    """What Paddle makes of a file: the order of slots and attributes, and spelled-out defaults, do not count."""
    message = pb.ProgramDesc.FromString(data)
    for block in message.blocks:
        for op in block.ops:
            for items, key in ((op.inputs, "parameter"), (op.outputs, "parameter"), (op.attrs, "name")):
                last = {getattr(item, key): item.SerializeToString() for item in items}
                del items[:]
                for name in sorted(last):
                    items.add().ParseFromString(last[name])
        for var in block.vars:
            for flag in ("persistable", "need_check_feed", "is_parameter", "stop_gradient"):
                setattr(var, flag, getattr(var, flag))
            for holder in (var.type.lod_tensor, var.type.tensor_array):
                if holder.HasField("tensor"):
                    holder.lod_level += 0
    return message


def check_lossless(pb, data):
    program = read_program(data)
    assert write_program(program) == data
    assert write_program(dataclasses.replace(program, raw=None)) == data
    assert meaning(pb, write_program(edited(program))) == meaning(pb, data)


def test_a_saved_program_loses_nothing(paddle_pb, saved):
    check_lossless(paddle_pb, saved)


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_published_program_loses_nothing(paddle_pb, path):
    check_lossless(paddle_pb, path.read_bytes())


def test_what_is_read_is_what_paddle_sees(paddle_pb, saved):
    expected = paddle_pb.ProgramDesc.FromString(saved).blocks
    blocks = read_program(saved).blocks
    assert any(block.forward is not None for block in blocks)
    for block, theirs in zip(blocks, expected, strict=True):
        assert (block.index, block.parent) == (theirs.idx, theirs.parent_idx)
        assert (-1 if block.forward is None else block.forward) == theirs.forward_block_idx
        for op, their_op in zip(block.ops, theirs.ops, strict=True):
            assert op.type == their_op.type
            assert op.inputs == {slot.parameter: tuple(slot.arguments) for slot in their_op.inputs}
            assert op.outputs == {slot.parameter: tuple(slot.arguments) for slot in their_op.outputs}
            assert op.blocks == tuple(attr.block_idx for attr in their_op.attrs if attr.type == AttrKind.BLOCK)
            assert set(op.attrs) == {attr.name for attr in their_op.attrs}
        for var, their_var in zip(block.vars.values(), theirs.vars, strict=True):
            tensor = their_var.type.lod_tensor.tensor
            assert (var.name, var.kind, var.shape) == (their_var.name, their_var.type.type, tuple(tensor.dims))
            assert var.dtype == (tensor.data_type if var.kind == VarKind.DENSE else None)
            flags = (their_var.persistable, their_var.is_parameter, their_var.need_check_feed)
            assert (var.persistable, var.is_parameter, var.is_feed) == flags


@pytest.mark.parametrize("kind", VALUES)
def test_each_kind_of_attribute(paddle_pb, kind):
    field, value = VALUES[kind]
    expected = paddle_pb.ProgramDesc(blocks=[{"idx": 0, "parent_idx": -1}])
    expected.blocks[0].ops.add(type="custom").attrs.add(name="a", type=kind, **{field: value})
    attr = Attr("a", kind, value)
    assert write_program(program_of([Op("custom", {}, {}, {"a": attr})])) == expected.SerializeToString()
    assert read_program(expected.SerializeToString()).ops[0].attrs == {"a": attr}


def test_scalars_keep_their_python_type(paddle_pb):
    values = (True, -3, 0.1, 1 - 2j)
    attrs = {"all": Attr("all", AttrKind.SCALARS, values), "one": Attr("one", AttrKind.SCALAR, 1)}
    data = write_program(program_of([Op("custom", {}, {}, attrs)]))
    several, one = paddle_pb.ProgramDesc.FromString(data).blocks[0].ops[0].attrs
    flag, integer, real, number = several.scalars
    assert [scalar.type for scalar in several.scalars] == [1, 2, 3, 4]
    assert (flag.b, integer.i, real.r, complex(number.c.r, number.c.i)) == values
    assert (one.type, one.scalar.i) == (AttrKind.SCALAR, 1)
    assert repr(read_program(data).ops[0].attr("all")) == repr(values)


@pytest.mark.parametrize("letter", ["v", "层"])
def test_slots_of_every_size(paddle_pb, letter):
    rng = random.Random(0)

    def slots():
        sizes = [0, 1, 2, *range(115, 131), 20000]
        return {
            "S" * rng.choice([0, 1, 3, 130]): tuple(letter * rng.choice(sizes) for _ in range(rng.randrange(3)))
            for _ in range(rng.randrange(4))
        }

    ops = [Op("o", slots(), slots(), {}) for _ in range(400)]
    data = write_program(program_of(ops))
    assert paddle_pb.ProgramDesc.FromString(data).SerializeToString() == data
    assert [(op.inputs, op.outputs) for op in read_program(data).ops] == [(op.inputs, op.outputs) for op in ops]


@pytest.mark.parametrize("count", range(5))
def test_the_pieces_make_up_the_whole(monkeypatch, count):
    monkeypatch.setattr("meshpass.proto.write._FIELDS_IN_PIECE", 3)
    program = program_of([Op(f"op{index}", {}, {}, {}) for index in range(count)])
    assert b"".join(program_pieces(program)) == write_program(program)


def test_fields_in_any_order_and_packed_lists():
    op = b"\x1a\x01o" + b"\x22\x0a\x32\x03\x01\xac\x02\x10\x03\x0a\x01a" + b"\x0a\x06\x12\x01v\x0a\x01X"
    var = b"\x12\x02\x08\x0b\x0a\x01v"
    block = b"\x22%c%b\x1a%c%b\x10\x00\x08\x00" % (len(op), op, len(var), var)
    data = UNKNOWN + b"\x0a%c%b" % (len(block), block)
    program = read_program(data)
    assert write_program(program) == data
    assert write_program(Program(program.blocks)).endswith(b"\x1a%c%b\x22%c%b" % (len(var), var, len(op), op))
    assert (program.ops[0].type, program.ops[0].inputs, program.ops[0].attr("a")) == ("o", {"X": ("v",)}, (1, 300))
    assert program.vars["v"].kind == VarKind.STEP_SCOPES
    assert program.extra == UNKNOWN


def test_edits_keep_unknown_fields(paddle_pb):
    message = paddle_pb.ProgramDesc(blocks=[{"idx": 0, "parent_idx": -1}])
    block = message.blocks[0]
    op = block.ops.add(type="custom", is_target=True, attrs=[{"name": "a", "type": AttrKind.INT, "i": 1}])
    op.attrs.add(name="future").MergeFromString(b"\x10\x63")  # kind 99
    var = block.vars.add(name="v", stop_gradient=True, attrs=[{"name": "a", "type": AttrKind.STRING, "s": "x"}])
    var.type.type, var.type.lod_tensor.tensor.data_type = VarKind.DENSE, DType.FLOAT32
    nested = var.type.lod_tensor
    for part in (message, block, op, *op.attrs, var, *var.attrs, var.type, nested, nested.tensor):
        part.MergeFromString(UNKNOWN)
    program = edited(read_program(message.SerializePartialToString()))
    assert program.ops[0].attrs["future"].kind == 99

    program.ops[0].type = op.type = "renamed"
    program.vars["v"].shape = (-1, 2)
    nested.tensor.dims[:] = (-1, 2)
    written = paddle_pb.ProgramDesc()
    written.MergeFromString(write_program(program))  # which puts the fields in one order
    assert written.SerializePartialToString() == message.SerializePartialToString()


def test_strings_need_not_be_utf8():
    name = b"\xff\xfe\xe5".decode(errors="surrogateescape")
    data = write_program(program_of([make_op("o", {"X": name}, {}, Role.FORWARD, a=name)], [Var(name, DType.BOOL)]))
    assert data.count(b"\xff\xfe\xe5") == 3
    program = read_program(data)
    assert (program.ops[0].reads, program.ops[0].attr("a"), list(program.vars)) == ((name,), name, [name])
    assert write_program(read_program(write_text(program))) == data


def test_bytes_do_not_depend_on_the_order_of_building():
    one = make_op("o", {"X": "x", "Y": "y"}, {}, Role.FORWARD, a=1, z=2)
    other = make_op("o", {"Y": "y", "X": "x"}, {}, Role.FORWARD, z=2, a=1)
    assert write_program(program_of([one])) == write_program(program_of([other]))


@pytest.mark.parametrize("kind", [VarKind.DENSE, VarKind.SELECTED_ROWS, VarKind.TENSOR_ARRAY])
def test_a_variable_edited_back_equals_a_new_one(paddle_pb, kind):
    new = Var("v", DType.BOOL, (-1, 3), kind=kind)
    detour = new.replace(kind=VarKind.DENSE, persistable=True, lod_level=2, shape=(1,)).with_attrs({"a": (1,)})
    message = paddle_pb.ProgramDesc.FromString(write_program(program_of([], [detour])))
    message.blocks[0].vars[0].stop_gradient = message.blocks[0].vars[0].is_parameter = False
    read = read_program(message.SerializeToString()).vars["v"]
    assert read.lod_level == 2
    back = read.replace(kind=kind, persistable=False, lod_level=0, shape=(-1, 3), attrs={})
    assert write_program(program_of([], [back])) == write_program(program_of([], [new]))


def test_one_attribute_on_an_op_and_a_variable(paddle_pb):
    attrs = {"a": Attr("a", AttrKind.INTS, (2, 4))}
    for _ in range(2):  # the second time with bytes that were cached, or read from a variable
        for _ in range(2):
            data = write_program(program_of([Op("o", {}, {}, attrs)], [Var("v", DType.BOOL, attrs=attrs)]))
            block = paddle_pb.ProgramDesc.FromString(data).blocks[0]
            assert block.ops[0].attrs[0].ints == block.vars[0].attrs[0].ints == [2, 4]
        attrs = read_program(data).vars["v"].attrs


@pytest.mark.parametrize(
    ("kind", "value"), [(AttrKind.INT, 2**31), (AttrKind.INT, 0.5), (AttrKind.FLOAT, 1e40), (AttrKind.STRINGS, "ab")]
)
def test_a_value_that_does_not_fit_its_kind_is_refused(kind, value):
    with pytest.raises(MeshpassError, match=f"cannot write custom: attribute 'a' is {kind.name} and cannot hold"):
        write_program(program_of([Op("custom", {}, {}, {"a": Attr("a", kind, value)})]))


def test_a_variable_attribute_that_paddle_cannot_load_is_refused():
    with pytest.raises(MeshpassError, match="variable 'v': attribute 'a' is STRINGS"):
        write_program(program_of([], [Var("v").with_attrs({"a": ("x",)})]))


def test_paddle_runs_a_program_made_from_nothing():
    import paddle

    shape = make_attr("shape", (2,), AttrKind.LONGS)
    ops = [
        make_op("fill_constant", {}, {"Out": "a"}, Role.FORWARD, shape=shape, dtype=DType.FLOAT32, value=1.5),
        make_op("scale", {"X": "a"}, {"Out": "b"}, Role.FORWARD, scale=2.0, bias=1.0, bias_after_scale=False),
    ]
    variables = [Var(name, DType.FLOAT32, (2,)).with_attrs({"note": "x"}) for name in "ab"]
    paddle.enable_static()
    program = paddle.static.Program.parse_from_string(write_program(program_of(ops, variables)))
    (result,) = paddle.static.Executor(paddle.CPUPlace()).run(program, fetch_list=["b"])
    np.testing.assert_array_equal(result, [5, 5])
