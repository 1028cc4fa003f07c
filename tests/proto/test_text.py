"""The text format and the schema behind it."""

import codecs
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, text_format

from meshpass import proto
from meshpass.errors import MeshpassError
from meshpass.ir import Attr, Block, Op, Program
from meshpass.proto import read_program, write_program, write_text
from meshpass.proto.schema import program_class

PADDLE3_TEXT = """\
blocks {
  idx: 0
  parent_idx: -1
  vars {
    name: "lod_tensor \\" dense_tensor"
    type {
      type: DENSE_TENSOR
      dense_tensor {
        tensor {
          data_type: FP8_E5M2
          dims: -1
        }
        legacy_lod_level: 1
      }
    }
  }
}
"""


def test_the_descriptor_set_matches_the_schema(tmp_path):
    folder, built = Path(proto.__file__).parent, tmp_path / "built"
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={built}", "program.proto"]
    subprocess.run(command, cwd=folder, check=True)
    parse = descriptor_pb2.FileDescriptorSet.FromString
    assert parse(built.read_bytes()) == parse((folder / "program.binpb").read_bytes())


def test_the_schema_has_all_of_paddles(paddle_pb):
    pairs = [(program_class().DESCRIPTOR, paddle_pb.ProgramDesc.DESCRIPTOR)]
    for ours, theirs in pairs:
        for field in theirs.fields:
            mine = ours.fields_by_name[field.name]
            assert mine.number == field.number
            assert mine.type == (field.TYPE_BYTES if field.type == field.TYPE_STRING else field.type)
            if field.message_type:
                pairs.append((mine.message_type, field.message_type))
            for value in field.enum_type.values if field.enum_type else ():
                assert mine.enum_type.values_by_name[value.name].number == value.number


def test_paddle_and_meshpass_read_each_others_text(paddle_pb, saved):
    text = write_text(read_program(saved))
    theirs = text_format.Parse(text, paddle_pb.ProgramDesc())
    assert theirs.SerializeToString() == saved
    assert write_program(read_program(text)) == saved
    assert write_program(read_program(str(theirs).encode())) == saved


def test_both_spellings():
    program = read_program(PADDLE3_TEXT.encode())
    (var,) = program.vars.values()
    assert (var.name, var.dtype, var.shape, var.lod_level) == ('lod_tensor " dense_tensor', 33, (-1,), 1)
    assert write_text(program, paddle3=True).decode() == PADDLE3_TEXT
    assert b"type: LOD_TENSOR\n      lod_tensor {" in write_text(program)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_text_as_editors_save_it(mark, encoding, newline):
    text = '\n# it\'s edited\nblocks {\n idx: 0 parent_idx: -1\n ops { type: "层" }\n}\n'
    text += 'op_compatible_map {\n  default_required_version: "1.5.0"\n}\n'
    assert read_program(mark + text.replace("\n", newline).encode(encoding)).ops[0].type == "层"


def test_a_kind_with_no_name_is_not_dropped():
    op = Op("o", {}, {}, {"a": Attr("a", 99, b"")})
    with pytest.raises(MeshpassError, match=r"ops\[0\].attrs\[0\].type; write the program as binary"):
        write_text(Program((Block(0, -1, {}, (op,)),)))


def test_bytes_that_are_not_utf8_survive_a_bom():
    text = codecs.BOM_UTF8 + b'blocks { idx: 0 parent_idx: -1 ops { type: "\xb2\xe3" } }'
    assert read_program(text).ops[0].type == "\udcb2\udce3"


def test_help_needs_no_protobuf():
    script = (
        "import sys; from meshpass.cli.main import cli;"
        "cli(['--help'], standalone_mode=False); sys.exit('google.protobuf' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
