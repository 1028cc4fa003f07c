"""Files and arguments as people save and type them give the result of the clean ones."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from meshpass.registry import parse_pass
from meshpass.syntax import parse_mesh
from support.commands import contents, report, rewrite, run
from support.inference import saved

RECIPE = '# 两个副本\nmesh = "dp=2"\n[[passes]]\nname = "data-parallel"\nbucket_mb = 0\n'
MAIN = sys.executable, "-c", "from meshpass.cli.main import main; main()"
ENCODINGS = "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"
SAVINGS = [*((encoding, "\r\n") for encoding in ENCODINGS), ("utf-8", "\r")]


def resave(path, text, encoding, newline):
    path.write_bytes(text.replace("\n", newline).encode(encoding))
    return path


@pytest.mark.parametrize(("encoding", "newline"), SAVINGS)
def test_a_text_program_a_recipe_and_a_manifest_in_any_encoding(model, tmp_path, encoding, newline):
    clean = rewrite(model("line"), "--mesh", "dp=2", "-p", "data-parallel:bucket_mb=0")
    recipe = resave(tmp_path / "recipe.toml", f"# a recipe\n{RECIPE}", encoding, newline)
    assert contents(rewrite(model("line"), "--recipe", recipe)) == contents(clean)

    job = shutil.copytree(clean, tmp_path / "job")
    resave(job / "meshpass.json", (clean / "meshpass.json").read_text(), encoding, newline)
    assert report("stats", job) == report("stats", clean)
    run("apply", model("line"), "--recipe", recipe, "-o", job, "--check")

    run("apply", model("line"), "-o", tmp_path / "clean.pbtxt")
    text = resave(tmp_path / "text.pbtxt", "# saved\n" + (tmp_path / "clean.pbtxt").read_text(), encoding, newline)
    assert report("show", text) == report("show", tmp_path / "clean.pbtxt")


def test_a_recipe_pasted_from_a_web_page(model, tmp_path):
    (tmp_path / "pasted.toml").write_text(RECIPE.replace(" ", "\xa0"), "utf-8")
    typed = rewrite(model("line"), "--mesh", "dp=2", "-p", "data-parallel:bucket_mb=0")
    assert contents(rewrite(model("line"), "--recipe", tmp_path / "pasted.toml")) == contents(typed)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("AMP: DType = BF16 , Level=O2,", "amp:dtype=bfloat16,level=o2"),
        ("Gradient_Merge:steps= 4,avg=FALSE", "gradient-merge:steps=4,avg=false"),
        ("cut:outputs= a + b ", "cut:outputs=a+b"),
        ("recompute:budget=40 gb", "recompute:budget=40000000000"),
        ("recompute:budget=1.5 GiB", "recompute:budget=1610612736"),
    ],
)
def test_spellings_of_a_pass(typed, clean):
    assert parse_pass(typed) == parse_pass(clean)


def test_spellings_of_a_mesh_an_example_and_a_size():
    assert parse_mesh(" DP = 2, mp=2, ") == parse_mesh("dp=2,mp=2")
    assert report("stats", "Example:MLP", "--batch", 1, "--max-memory", "40 GB") == report(
        "stats", "example:mlp", "--batch", 1, "--max-memory", "40GB"
    )


def renamed(folder, name):
    """The model, with five bytes for the name `tmp_0`."""
    path = shutil.copytree(saved("masked").parent, folder) / "model.pdmodel"
    assert len(name) == 5
    path.write_bytes(path.read_bytes().replace(b"\x05tmp_0", b"\x05" + name))
    return path


def test_names_that_are_not_utf8_pass_through_every_command(tmp_path):
    name = "层级_".encode("gbk")
    path, out = renamed(tmp_path / os.fsdecode(b"\xb2\xe3\xff"), name), tmp_path / "job"
    cut = "apply", path, "-p", "cut:outputs=" + name.decode("utf-8", "surrogateescape")
    run(*cut, "-o", out)
    assert (out / "main.pdmodel").read_bytes().count(name) >= 3
    run(*cut, "-o", out, "--check")
    for form in ("terminal", "json", "markdown", "html"):
        commands = [cut, ("diff", path, out)]
        commands += [("show", out, "--vars"), ("stats", out), ("check", out)] * (form in ("terminal", "json"))
        for command in commands:
            printed = run(*command, "--format", form).stdout_bytes.decode()
            assert json.loads(printed) if form == "json" else printed
    for suffix in ("md", "html", "json", "txt"):
        run(*cut, "--report", tmp_path / f"report.{suffix}")
        assert "udcb2" in (tmp_path / f"report.{suffix}").read_text("utf-8")
    run("apply", out, "-o", tmp_path / "text.pbtxt")
    assert report("show", tmp_path / "text.pbtxt")["main"] == report("show", out)["main"]


@pytest.mark.parametrize("utf8_mode", [{}, {"PYTHONUTF8": "0"}])
def test_names_and_paths_that_are_not_ascii_under_the_c_locale(tmp_path, utf8_mode):
    path, out = renamed(tmp_path / "模型", "层_0".encode()), tmp_path / "résultat"
    command = *MAIN, "apply", path, "-p", "cut:outputs=层_0", "-o", out, "--diff", "--report", tmp_path / "é.md"
    done = subprocess.run(command, env=os.environ | {"LANG": "C", "LC_ALL": "C"} | utf8_mode, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert contents(out, "main.*") == contents(rewrite(path, "-p", "cut:outputs=层_0"), "main.*")
