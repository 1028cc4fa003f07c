"""A file that is taken for a program is named for what it is, and so is one past a limit."""

import io
import os
import pickle
import shutil
import tarfile
import threading
from contextlib import suppress

import numpy as np
import pytest

from meshpass.errors import MeshpassError
from meshpass.files.locate import LARGEST_FILE, read_bytes
from meshpass.proto.schema import as_field
from support.commands import refusal, rewrite
from support.inference import saved

ONNX = b"\x08\x08" + as_field(2, b"pytorch") + as_field(6, b"note: x") + as_field(7, as_field(2, b"g" * 100_000))
VARIABLE_OF_2017 = as_field(1, b"x") + b"\x10\x01\x18\x00"  # its type is the number 1
BINARY_OF_2017 = as_field(1, b"\x08\x00\x10" + b"\xff" * 9 + b"\x01" + as_field(3, VARIABLE_OF_2017))


def tar():
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.pdmodel"))
    return stream.getvalue()


NEAR_MISSES = {
    "onnx": (ONNX, "ONNX", "X2Paddle"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "LFS pointer", "git lfs pull"),
    "2017": (BINARY_OF_2017, "schema of 2017", "export"),
    "2017 text": (b'blocks { idx: 0 parent_idx: -1 vars { name: "x" type: LOD_TENSOR } }', "of 2017", "export"),
    "printed": (b"{ // block 0\n    var x : LOD_TENSOR.shape(1,)\n}", "print(program)", "serialize_to_string"),
    "page": (b"\n<!DOCTYPE html>\n<html>", "web page", "raw file"),
    "tar": (tar(), "tar archive", "unpack"),
    **{
        f"pickle {protocol} of {size}": (pickle.dumps({"w": np.ones(size)}, protocol), "a pickle", ".pdmodel")
        for protocol in range(6)
        for size in (1, 100_000)
    },
}


@pytest.mark.parametrize("kind", NEAR_MISSES)
def test_the_message_says_what_it_is_and_what_to_do(tmp_path, kind):
    data, what, way_out = NEAR_MISSES[kind]
    (tmp_path / "file").write_bytes(data)
    message = refusal("show", tmp_path / "file")
    assert what in message
    assert way_out in message


def test_a_pickle_is_never_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "file").write_bytes(pickle.dumps(Maker(), 0))
    assert "a pickle" in refusal("show", tmp_path / "file")
    assert not (tmp_path / "made").exists()


def test_weights_are_named_whatever_their_size(tmp_path):
    path = shutil.copy(saved("loop").with_suffix(".pdiparams"), tmp_path)
    assert "Paddle's weights" in refusal("show", path)
    os.truncate(path, LARGEST_FILE + 1)
    assert "Paddle's weights" in refusal("show", path)


@pytest.mark.parametrize("command", ["apply", "show", "check", "verify"])
def test_the_startup_of_another_main(model, command):
    main, other = model("line") / "main.pdmodel", model("mlp") / "startup.pdmodel"
    job = [rewrite(model("line"))] if command == "verify" else []
    assert "is not the startup of" in refusal(command, main, *job, "--startup", other)
    assert "it is a main program" in refusal(command, main, *job, "--startup", saved("loop"))


@pytest.mark.parametrize(
    ("name", "arguments", "limit"),
    [
        ("main.pdmodel", ["."], "512 MiB"),
        ("meshpass.json", ["."], "512 MiB"),
        ("recipe.toml", ["example:mlp", "--recipe", "recipe.toml"], "1 MiB"),
    ],
)
def test_a_file_past_the_limit(tmp_path, monkeypatch, name, arguments, limit):
    monkeypatch.chdir(tmp_path)
    with open(name, "wb") as stream:
        stream.truncate(LARGEST_FILE + 1)
    assert f"limit of {limit}" in refusal("apply", *arguments)


def test_a_pipe_is_read_whole_up_to_the_limit_and_no_further(tmp_path):
    def read(megabytes):
        def write():
            with suppress(BrokenPipeError), open(tmp_path / "pipe", "wb") as stream:
                stream.writelines(bytes(2**20) for _ in range(megabytes))

        (writer := threading.Thread(target=write)).start()
        try:
            return read_bytes(tmp_path / "pipe", 3 * 2**20)
        finally:
            writer.join()

    os.mkfifo(tmp_path / "pipe")
    assert read(3) == bytes(3 * 2**20)
    with pytest.raises(MeshpassError, match="limit of 3 MiB"):
        read(2**60)


@pytest.mark.parametrize(
    ("mesh", "limit"), [("dp=256,mp=257", "65536 ranks"), (",".join(f"a{n}=1" for n in range(17)), "16 axes")]
)
def test_a_mesh_past_the_limit(mesh, limit):
    assert f"limit of {limit}" in refusal("apply", "example:mlp", "--mesh", mesh, "-p", "data-parallel")
