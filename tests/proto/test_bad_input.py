"""Files that must be refused, and odd ones that must not be."""

import pickle
import random

import pytest

from meshpass.errors import MeshpassError
from meshpass.proto import read_program, write_program, write_text
from meshpass.proto.text import to_binary
from support.commands import run


def block(index, parent, body=""):
    return f"blocks {{ idx: {index} parent_idx: {parent} {body} }}\n"


def op(name, kind, value=""):
    return f'ops {{ type: "custom" attrs {{ name: "{name}" type: {kind} {value} }} }}'


def runs(index):
    return op("sub_block", "BLOCK", f"block_idx: {index}")


def var(more=""):
    return f'vars {{ name: "v" type {{ type: RAW }} {more} }}'


def tensor(dims):
    sizes = " ".join(f"dims: {size}" for size in dims)
    return f'vars {{ name: "t" type {{ type: LOD_TENSOR lod_tensor {{ tensor {{ data_type: FP32 {sizes} }} }} }} }}'


def nested(depth, runners=1, parent=lambda index: index - 1):
    return "".join(
        block(index, parent(index) if index else -1, runs(index + 1) * runners * (index < depth))
        for index in range(depth + 1)
    )


TOP = block(0, -1)
REFUSED = [
    (b"", "the file is empty"),
    (b"\xef\xbb\xbf \r\n", "the file is empty"),
    (b"\x22\x02\x08\x00", "it has no blocks"),
    ("version { version: 0 }", "it has no blocks"),
    (b"\x00" * 64, "not a Paddle program"),
    (TOP.encode("utf-16")[:-1], "cut off or damaged"),
    (b"\x0a\x10\x08\x00\x10\x00\x1a\x0a\x0a\x01a\x0a\x01b\x12\x02\x08\x0b", "a variable has no name, or two"),
    (b"\x0a\x0e\x08\x00\x10\x00\x22\x08\x1a\x01o\x0a\x03\x12\x01v", "a slot has no parameter"),
    (b"\x0a\x02\x08\x00", "a block has no parent_idx"),
    (pickle.dumps({"w": 1}), "a pickle"),
    ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ('{"base_code": {"magic": "pir"}}', "has the version None"),
    ('{"model_type": "llama"}', 'it is JSON, but has no "base_code"'),
    ("import paddle\n", "not a Paddle program"),
    ("\x1b[31m" + "x" * 5000, "not a Paddle program"),
    (TOP[:-3], "cut off"),
    (TOP + "blokcs {}", 'line 2: .* no field named "blokcs"'),
    ("blocks { idx: 0 }", r"lacks the required field blocks\[0\].parent_idx"),
    (block(1, 0) + TOP, "out of order"),
    (block(0, 1) + block(1, 0), "block 0 is the top block"),
    (TOP + block(1, 5), "block 5 as its parent, which does not exist"),
    (TOP + block(1, 0, "forward_block_idx: -2"), "block -2 as its forward block"),
    (TOP + block(1, 2) + block(2, 1), "form a cycle"),
    (TOP + block(1, 1), "form a cycle: 1 -> 1"),
    (TOP + block(1, 0, "forward_block_idx: 2") + block(2, 0, "forward_block_idx: 1"), "form a cycle"),
    (block(0, -1, runs(1)), "op 'custom' in block 0 runs block 1, which does not exist"),
    (block(0, -1, op("blocks", "BLOCKS", "blocks_idx: -1")), "runs block -1"),
    (block(0, -1, runs(1)) + block(1, 0, runs(0)), "sub-blocks form a cycle"),
    (TOP + "".join(block(index, index % 99 + 1) for index in range(1, 100)), r"form a cycle: .* -> \.\.\. ->"),
    (nested(2000), "parent and forward blocks are nested 2,000 deep, and the limit is 64"),
    (nested(65, parent=lambda index: 0), "sub-blocks are nested 65 deep"),
    (nested(40, runners=2), "several ops run the same blocks"),
    (TOP + "".join(block(index, 0) for index in range(1, 10_001)), "10,001 blocks"),
    (block(0, -1, tensor([1] * 33)), "variable 't': it has 33 dimensions"),
    (block(0, -1, tensor([2**32, -1, 0, 2**31])), "more elements than the limit"),
    (
        block(0, -1, 'ops { type: "o" inputs { parameter: "X" } inputs { parameter: "X" } }'),
        "op 'o': it has two inputs",
    ),
    (block(0, -1, op("body", "BLOCK", "block_idx: 1")) + block(1, 0), "op 'custom': attribute 'body' names a block"),
    (block(0, -1, var() + var("persistable: true")), "variable 'v' is declared twice"),
    (block(0, -1, op("op_role", "STRING")), "op 'custom': attribute 'op_role' is STRING, but must be INT"),
    (block(0, -1, op("op_role_var", "INTS", "ints: 1")), "must be STRINGS"),
    (block(0, -1, op("op_namescope", "INT")), "must be STRING"),
    (block(0, -1, op("sub_block", "INT")), "must be BLOCK"),
    (block(0, -1, var('attrs { name: "meshpass.mesh_shape" type: INT }')), "variable 'v': .* must be INTS"),
]


@pytest.mark.parametrize(("data", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refused_in_one_short_line(data, message):
    with pytest.raises(MeshpassError, match=message) as caught:
        read_program(data.encode() if isinstance(data, str) else data)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 250


@pytest.mark.parametrize(
    "text",
    [nested(64), nested(8, runners=2), block(0, -1, tensor([2**63 - 1] + [1] * 31))],
    ids=["deep", "shared", "big"],
)
def test_commands_work_up_to_the_limits(text):
    for command in (["show"], ["stats"], ["check"], ["diff", "example:mlp"], ["apply", "-p", "strip-callstacks"]):
        run(*command, "-", stdin=text)


def test_old_habits_are_tolerated():
    body = "forward_block_idx: 0 " + var() + var("persistable: false") + op("op_role_var", "INTS")
    program = read_program(block(0, 0, body).encode())
    assert (program.blocks[0].forward, list(program.vars)) == (None, ["v"])
    assert write_program(program) == to_binary(block(0, 0, body).encode())
    changed = program.ops[0].with_attrs({"op_role_var": ("w", "w@GRAD")})
    assert changed.attrs["op_role_var"].kind.name == "STRINGS"


def test_an_absent_tensor_or_scalar_has_its_default():
    body = 'vars { name: "v" type { type: LOD_TENSOR_ARRAY } }' + op("a", "SCALAR")
    program = read_program(block(0, -1, body).encode())
    assert (program.vars["v"].dtype, program.vars["v"].shape, program.ops[0].attr("a")) == (None, (), False)


def test_a_cut_off_file_is_refused(saved):
    blocks_end = len(saved) - len(read_program(saved).extra)
    for size in random.Random(0).sample(range(blocks_end), 100):
        with pytest.raises(MeshpassError):
            read_program(saved[:size])


@pytest.mark.parametrize("form", [write_program, write_text])
def test_damage_gives_a_program_or_a_message(form):
    slots = 'ops { type: "o" inputs { parameter: "X" arguments: "v" } outputs { parameter: "Out" } }'
    scalar = op("a", "SCALAR", "scalar { type: COMPLEX128 c { r: 1 i: 2 } }")
    body = var() + tensor([-1]) + slots + scalar + runs(1) + op("b", "FLOATS", "floats: 1")
    intact = form(read_program((block(0, -1, body) + block(1, 0)).encode()))
    rng, refused = random.Random(0), 0
    for _ in range(1000):
        damaged = bytearray(intact)
        damaged[rng.randrange(len(damaged))] = rng.randrange(rng.choice([40, 256]))
        try:
            form(read_program(bytes(damaged)))
        except MeshpassError:
            refused += 1
    assert 0 < refused < 1000
